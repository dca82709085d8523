"""Index allocation and attribution after restores, merges and edits of a key's files."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from sslwm.cli.app import app
from sslwm.errors import SslwmError
from sslwm.keys.attribution import Attribution
from sslwm.keys.key import Key
from tests.keys.helpers import create_saved_key, get_licensees, update_json_fields

RELEASE = Path(__file__).parents[1] / "fixtures" / "0.3.0"


@pytest.fixture
def key(tmp_path):
    return create_saved_key(tmp_path / "keys")


@pytest.fixture
def released_key(tmp_path):
    """A key of release 0.3.0, which wrote no journal. Beta holds copy 0 and Gamma copy 1."""
    shutil.copytree(RELEASE / "acme.key.work", tmp_path / "released" / "acme.key.work")
    for name in ("acme.key", "acme.key.ledger.json"):
        shutil.copy(RELEASE / name, tmp_path / "released")
    return Key.load(tmp_path / "released" / "acme.key")


def add_copy(key, licensee, index=None, *, finished=True):
    copy = key.ledger.reserve_index(licensee, "model", "text", index)
    if finished:
        # As in `embed`, the weights depend on the index and not on the licensee.
        key.ledger.finish_copy(copy, {"model.safetensors": f"digest-{copy.index}"})
    return copy


def read_entries(key):
    return json.loads(key.ledger.path.read_bytes())["copies"]


def write_entries(key, entries):
    update_json_fields(key.ledger.path, copies=entries)


def update_entry(key, index, **fields):
    write_entries(key, [entry | fields if entry["index"] == index else entry for entry in read_entries(key)])


def read_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def clone_key(key, directory):
    """Return the key as copied to another machine."""
    return Key.load(shutil.copytree(key.path.parent, directory) / key.path.name)


def assert_conflict(key, index=0):
    attribution = key.get_attributions()[index]
    assert attribution.licensee is None
    assert f"index {index} to 2 different holders" in attribution.conflict
    assert not any(
        copy.licensee in attribution.conflict for copy in key.ledger.list_copies() if copy.licensee
    )


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("restored", ["ledger", "directory"])
def test_a_restore_loses_no_copy(key, tmp_path, restored, finished):
    add_copy(key, "Beta")
    backup = clone_key(key, tmp_path / "backup")
    add_copy(key, "Globex", finished=finished)
    expected = key.ledger.list_copies()
    if restored == "ledger":
        shutil.copy(backup.ledger.path, key.ledger.path)
    else:
        shutil.copytree(backup.path.parent, key.path.parent, dirs_exist_ok=True)
    assert key.ledger.list_copies() == expected
    with pytest.raises(SslwmError, match="at least 2"):
        add_copy(key, "Initech", index=1)
    assert add_copy(key, "Initech").index == 2
    assert [entry["licensee"] for entry in read_entries(key)] == ["Beta", "Globex", "Initech"]


def test_a_backup_taken_during_a_run_recovers_the_digests(key):
    copy = add_copy(key, "Globex", finished=False)
    backup = key.ledger.path.read_bytes()
    key.ledger.finish_copy(copy, {"weights": "ab"})
    key.ledger.path.write_bytes(backup)
    assert key.ledger.list_copies() == [copy.model_copy(update={"digests": {"weights": "ab"}})]


def test_a_restore_during_a_run_does_not_lose_its_entry(key):
    copy = add_copy(key, "Globex", finished=False)
    write_entries(key, [])
    shutil.rmtree(key.path.with_name("acme.key.journal"))
    key.ledger.finish_copy(copy, {"weights": "ab"})
    assert [(entry["licensee"], entry["digests"]) for entry in read_entries(key)] == [
        ("Globex", {"weights": "ab"})
    ]


def test_a_released_report_recovers_its_copy_and_outlives_the_work_directory(released_key):
    key, backup = released_key, read_entries(released_key)[:1]
    reports = read_directory(key.ledger.work_directory)
    write_entries(key, backup)
    assert get_licensees(key) == {0: "Beta", 1: "Gamma"}
    assert add_copy(key, "Initech").index == 2
    assert read_directory(key.ledger.work_directory) == reports
    shutil.rmtree(key.ledger.work_directory)
    write_entries(key, [])
    assert get_licensees(key) == {0: "Beta", 1: "Gamma", 2: "Initech"}
    assert key.ledger.get_next_index() == 3


def test_an_explicit_index_after_a_lost_ledger_must_exceed_every_record(released_key):
    released_key.ledger.path.unlink()
    for index in (None, 0, 1):
        with pytest.raises(SslwmError, match="at least 2"):
            add_copy(released_key, "Initech", index)
    add_copy(released_key, "Initech", 2)
    assert get_licensees(released_key) == {0: "Beta", 1: "Gamma", 2: "Initech"}


@pytest.mark.parametrize("name", ["acme.key.work/copy-7.json", "acme.key.journal/copy-7-0123.json"])
def test_a_corrupt_record_still_blocks_its_index(released_key, name):
    path = released_key.path.parent / name
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"ind')
    assert add_copy(released_key, "Initech").index == 8
    assert path.read_text() == '{"ind'


def test_the_report_path_is_never_an_existing_file(released_key):
    names = [released_key.ledger.get_report_path(index).name for index in (1, 2)]
    assert names == ["copy-1.2.json", "copy-2.json"]


@pytest.mark.parametrize(
    "digests", [{}, {"model.safetensors": "other"}, None], ids=["unfinished", "other", "equal"]
)
def test_a_released_ledger_that_disagrees_with_a_report_names_nobody(released_key, digests):
    update_entry(released_key, 1, licensee="Initech", **({} if digests is None else {"digests": digests}))
    assert_conflict(released_key, 1)
    add_copy(released_key, "Hooli")
    shutil.rmtree(released_key.ledger.work_directory)
    assert_conflict(released_key, 1)
    assert get_licensees(released_key) == {0: "Beta", 1: None, 2: "Hooli"}


@pytest.mark.parametrize(
    "fields",
    [
        {"licensee": "Initech"},
        {"licensee": None},
        {"licensee": "Initech", "digests": {}, "started": "2027-01-01T00:00:00Z"},
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_duplicate_entry_names_nobody(key, fields, order):
    add_copy(key, "Globex")
    [entry] = read_entries(key)
    write_entries(key, [entry, entry | fields][::order])
    assert_conflict(key)
    add_copy(key, "Hooli")
    write_entries(key, [entry])
    assert_conflict(key)


def test_duplicates_with_one_licensee_are_unambiguous(key):
    add_copy(key, "Globex")
    [entry] = read_entries(key)
    write_entries(key, [entry, entry, entry | {"started": "2027-01-01T00:00:00Z"}])
    assert key.get_attributions() == {0: Attribution("Globex")}
    assert len(key.ledger.list_copies()) == 2


@pytest.mark.parametrize(
    "name",
    [
        "acme.key.ledger.json",
        "acme.key.ledger (conflicted copy 2027-01-08).json",
        "acme.key.ledger.sync-conflict-20270108-120000-ABCDEFG.json",
        "acme.key.ledger.json.bak",
    ],
)
def test_another_machines_ledger_reveals_a_shared_index(key, tmp_path, name):
    remote = clone_key(key, tmp_path / "remote")
    add_copy(key, "Globex")
    add_copy(remote, "Initech")
    add_copy(remote, "Hooli")
    shutil.copy(remote.ledger.path, key.path.with_name(name))
    assert_conflict(key)
    assert get_licensees(key) == {0: None, 1: "Hooli"}
    assert key.ledger.get_next_index() == 2


def test_merging_two_machines_directories_keeps_both_reservations(key, tmp_path):
    remote = clone_key(key, tmp_path / "remote")
    copy = add_copy(key, "Globex", finished=False)
    add_copy(remote, "Initech", finished=False)
    shutil.copytree(remote.path.parent, key.path.parent, dirs_exist_ok=True)
    key.ledger.finish_copy(copy, {"weights": "ab"})
    assert_conflict(key)
    assert {copy.licensee: copy.digests for copy in key.ledger.list_copies()} == {
        "Globex": {"weights": "ab"},
        "Initech": {},
    }


def test_a_conflicted_copy_of_a_report_names_nobody(released_key):
    report = released_key.ledger.work_directory / "copy-0.json"
    update_json_fields(
        shutil.copy(report, report.with_name("copy-0 (conflicted copy).json")), licensee="Initech"
    )
    assert_conflict(released_key)


def test_a_corrected_name_replaces_the_recorded_one(released_key):
    key = released_key
    copy = add_copy(key, "Globx", finished=False)
    shutil.copy(key.ledger.path, key.path.with_name("acme.key.ledger.json~"))
    update_entry(key, 0, licensee="Beta Ltd")
    update_entry(key, 2, licensee="Globex")
    assert get_licensees(key) == {0: "Beta Ltd", 1: "Gamma", 2: "Globex"}
    key.ledger.finish_copy(copy, {"weights": "ab"})
    update_entry(key, 2, licensee="Globex Inc")
    add_copy(key, None)
    expected = ["Beta Ltd", "Gamma", "Globex Inc", None]
    assert [entry["licensee"] for entry in read_entries(key)] == expected
    write_entries(key, [])
    assert [copy.licensee for copy in key.ledger.list_copies()] == expected


def test_a_restore_that_undoes_a_recorded_correction_names_nobody(key):
    add_copy(key, "Globex")
    backup = key.ledger.path.read_bytes()
    update_entry(key, 0, licensee="Initech")
    add_copy(key, "Hooli")
    key.ledger.path.write_bytes(backup)
    assert_conflict(key)
    add_copy(key, "Hooli")
    assert_conflict(key)


def test_another_name_with_other_weights_is_not_a_correction(key):
    add_copy(key, "Globex")
    update_entry(key, 0, licensee="Initech", digests={"model.safetensors": "other"})
    assert_conflict(key)


def test_copies_lists_the_files_whose_correction_resolves_a_conflict(released_key):
    update_entry(released_key, 0, licensee="Beta Ltd")
    add_copy(released_key, "Hooli")
    result = CliRunner().invoke(app, ["copies", "--key", str(released_key.path)])
    assert "Verdicts name no licensee for copy 0" in result.stderr
    for line in result.stderr.splitlines():
        if line.startswith("  Beta: "):
            path = Path(line.removeprefix("  Beta: "))
            path.write_text(path.read_text().replace('"Beta"', '"Beta Ltd"'))
    assert released_key.get_attributions()[0] == Attribution("Beta Ltd")


def test_keys_saved_from_one_another_share_their_indices(key, tmp_path):
    before = read_directory(key.path.parent)
    key.save(tmp_path / "second" / "acme.key")
    assert read_directory(key.path.parent) == before
    second = Key.load(tmp_path / "second" / "acme.key")
    second.save(tmp_path / "third" / "acme.key")
    third = Key.load(tmp_path / "third" / "acme.key")
    keys = [key, second, key, third, second, third, key]
    assert [add_copy(current, f"Holder {index}").index for index, current in enumerate(keys)] == list(
        range(7)
    )
    assert get_licensees(key) == get_licensees(second) == get_licensees(third)
    assert list(get_licensees(key).values()) == [f"Holder {index}" for index in range(7)]


def test_a_saved_key_keeps_recovered_copies_after_its_origin_is_replaced(released_key, tmp_path):
    write_entries(released_key, [])
    released_key.save(tmp_path / "backup" / "acme.key")
    shutil.rmtree(released_key.path.parent)
    other = Key.generate("Other")
    other.save(released_key.path)
    before = read_directory(other.path.parent)
    backup = Key.load(tmp_path / "backup" / "acme.key")
    add_copy(backup, "Initech")
    assert get_licensees(backup) == {0: "Beta", 1: "Gamma", 2: "Initech"}
    assert read_directory(other.path.parent) == before


def test_one_secret_saved_independently_in_two_directories_shares_nothing(key, tmp_path):
    add_copy(key, "Globex")
    assert add_copy(create_saved_key(tmp_path / "other"), "Initech").index == 0
    assert get_licensees(key) == {0: "Globex"}


def test_a_new_key_inherits_no_records_of_an_earlier_one(released_key):
    add_copy(released_key, "Globex")
    released_key.path.unlink()
    released_key.ledger.path.unlink()
    key = Key.generate("Other")
    with pytest.raises(SslwmError, match="reports of an earlier key"):
        key.save(released_key.path)
    shutil.rmtree(released_key.ledger.work_directory)
    key.save(released_key.path)
    assert (key.get_attributions(), key.ledger.get_next_index()) == ({}, 0)


@pytest.mark.parametrize("ledger_state", ["restored", "lost"])
def test_reading_recovered_copies_writes_nothing(released_key, ledger_state):
    if ledger_state == "lost":
        released_key.ledger.path.unlink()
    else:
        write_entries(released_key, [])
    directory = released_key.path.parent
    before = read_directory(directory), directory.stat().st_mtime_ns
    assert get_licensees(released_key) == {0: "Beta", 1: "Gamma"}
    assert released_key.ledger.get_next_index(2) == 2
    table, listing = (
        CliRunner().invoke(app, ["copies", "--key", str(released_key.path), *options])
        for options in ([], ["--json"])
    )
    assert table.stdout.splitlines()[2].split() == ["1", "Gamma", "-", "finished", "tiny-resnet"]
    assert [copy["licensee"] for copy in json.loads(listing.stdout)["copies"]] == ["Beta", "Gamma"]
    assert ("is missing" in table.stderr) == (ledger_state == "lost")
    assert (read_directory(directory), directory.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("digests", "is_copy"),
    [
        (["marked", "unchanged"], True),
        (["marked", "unchanged", "added"], True),
        (["marked"], True),
        (["original", "unchanged"], False),
        ([], False),
    ],
)
def test_a_recorded_copy_is_rejected_as_a_source_model(key, digests, is_copy):
    add_copy(key, "Failed Ltd", finished=False)
    copy = add_copy(key, "Globex", finished=False)
    key.ledger.finish_copy(copy, {"shard-1": "marked", "shard-2": "unchanged"})
    write_entries(key, [])
    if is_copy:
        with pytest.raises(SslwmError, match=r"copy 1 \(licensee 'Globex'\)"):
            key.ledger.reject_marked_model(digests)
    else:
        key.ledger.reject_marked_model(digests)
        assert key.ledger.find_copy(digests) is None


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["embed", "fail", "back up", "restore", "restore ledger"]), max_size=10))
def test_no_sequence_of_backups_and_restores_reuses_an_index(tmp_path_factory, operations):
    directory = tmp_path_factory.mktemp("restores")
    key = create_saved_key(directory / "keys")
    backup = clone_key(key, directory / "backup")
    expected = {}
    for step, operation in enumerate(operations):
        match operation:
            case "embed" | "fail":
                copy = add_copy(key, f"Holder {step}", finished=operation == "embed")
                assert copy.index not in expected
                expected[copy.index] = Attribution(copy.licensee)
            case "back up":
                backup = clone_key(key, directory / f"backup-{step}")
            case "restore":
                shutil.copytree(backup.path.parent, key.path.parent, dirs_exist_ok=True)
            case "restore ledger":
                shutil.copy(backup.ledger.path, key.ledger.path)
        assert key.get_attributions() == expected
