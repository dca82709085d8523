import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.errors import SslwmError
from sslwm.keys.key import Key
from tests.keys.helpers import create_saved_key, get_licensees, json_values, replace_bytes, update_json_fields

# Waits for a line on stdin, so that both processes start together.
WORKER_SCRIPT = """
import sys
from sslwm.keys.key import Key
ledger = Key.load(sys.argv[1]).ledger
print("ready", flush=True)
input()
for _ in range(40):
    copy = ledger.reserve_index(sys.argv[2], "model", "text")
    ledger.finish_copy(copy, {"weights": sys.argv[2]})
    print(copy.index, flush=True)
"""


@pytest.fixture
def key(tmp_path):
    return create_saved_key(tmp_path)


def reserve_copy(key, licensee=None, index=None):
    return key.ledger.reserve_index(licensee, "model", "text", index)


def start_workers(key, *licensees):
    command = [sys.executable, "-c", WORKER_SCRIPT, key.path]
    processes = [
        subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        for name in licensees
    ]
    for process in processes:
        assert process.stdout.readline() == b"ready\n"
    for process in processes:
        process.stdin.write(b"\n")
    return processes


def test_an_index_stays_used_even_if_its_copy_is_never_finished(key):
    reserve_copy(key, "Failed Ltd")
    key.ledger.finish_copy(reserve_copy(key, " Beta "), {"model.safetensors": "ab"})
    assert [copy.digests for copy in key.ledger.list_copies()] == [{}, {"model.safetensors": "ab"}]
    assert reserve_copy(Key.load(key.path)).index == 2
    assert get_licensees(key) == {0: "Failed Ltd", 1: "Beta", 2: None}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"index": 1023}, "has been used"),
        ({"index": -1}, "0 to 1023"),
        ({"index": 1024}, "0 to 1023"),
        ({}, "Make a new key"),
        ({"index": 5, "licensee": "two\nlines"}, "licensee's name"),
    ],
)
def test_a_rejected_reservation_changes_nothing(key, arguments, cause):
    last = reserve_copy(key, index=1023)
    with pytest.raises(SslwmError, match=cause):
        reserve_copy(key, **arguments)
    assert key.ledger.list_copies() == [last]


def test_two_processes_never_share_an_index_or_lose_an_entry(key):
    names = ("first", "second")
    outputs = [process.communicate(timeout=60)[0] for process in start_workers(key, *names)]
    reported = {
        int(index): name for name, output in zip(names, outputs, strict=True) for index in output.split()
    }
    assert sorted(reported) == list(range(80))
    assert get_licensees(key) == reported
    assert all(copy.digests == {"weights": copy.licensee} for copy in key.ledger.list_copies())


def test_a_killed_process_loses_no_entry_and_leaves_no_lock(key):
    [process] = start_workers(key, "killed")
    reported = [int(process.stdout.readline()) for _ in range(3)]
    process.kill()
    reported += map(int, process.communicate()[0].split())
    assert reserve_copy(key).index > max(reported)
    assert set(reported) <= set(get_licensees(key))


def test_a_lost_ledger_requires_an_explicit_index(key):
    reserve_copy(key, "Beta")
    key.ledger.path.unlink()
    key = Key.load(key.path)
    assert get_licensees(key) == {0: "Beta"}
    shutil.rmtree(key.path.with_name("acme.key.journal"))
    assert get_licensees(key) == {}
    with pytest.raises(SslwmError, match="--index"):
        reserve_copy(key)
    assert [reserve_copy(key, index=10).index, reserve_copy(key).index] == [10, 11]


def test_a_backup_or_a_link_does_not_reuse_indices(key, tmp_path):
    reserve_copy(key)
    key.save(tmp_path / "backup.key")
    (tmp_path / "link.key").symlink_to(key.path)
    assert reserve_copy(Key.load(tmp_path / "backup.key")).index == 1
    assert Key.load(tmp_path / "link.key").ledger.path == key.ledger.path


def test_a_backup_made_without_the_ledger_does_not_start_from_zero(key, tmp_path):
    key.ledger.path.unlink()
    key.save(tmp_path / "backup.key")
    with pytest.raises(SslwmError, match="--index"):
        reserve_copy(Key.load(tmp_path / "backup.key"))


def test_another_keys_ledger_is_rejected(key):
    update_json_fields(key.ledger.path, commitment=Key.generate("Other").commitment)
    with pytest.raises(SslwmError, match="another key"):
        reserve_copy(key)


def assert_extended_or_unchanged(key):
    before = key.ledger.path.read_bytes()
    try:
        known = get_licensees(key)
        copy = reserve_copy(key)
    except SslwmError as error:
        assert "\n" not in str(error)
        assert key.ledger.path.read_bytes() == before
    else:
        assert copy.index not in known
        assert get_licensees(key) == known | {copy.index: None}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 999), st.integers(0, 8), st.binary(max_size=3))
def test_a_ledger_with_corrupt_bytes_is_extended_or_unchanged(tmp_path_factory, offset, length, replacement):
    key = create_saved_key(tmp_path_factory.mktemp("ledger"))
    reserve_copy(key, "Beta")
    replace_bytes(key.ledger.path, offset, length, replacement)
    assert_extended_or_unchanged(key)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(["index", "licensee", "modality", "started", "digests"]), json_values)
def test_a_ledger_with_a_changed_field_is_extended_or_unchanged(tmp_path_factory, field, value):
    key = create_saved_key(tmp_path_factory.mktemp("ledger"))
    update_json_fields(key.ledger.path, copies=[reserve_copy(key).model_dump(mode="json") | {field: value}])
    assert_extended_or_unchanged(key)


def test_finishing_after_the_ledger_was_lost_does_not_forget_other_indices(key):
    first, _ = reserve_copy(key), reserve_copy(key)
    key.ledger.path.unlink()
    key.ledger.finish_copy(first, {"model.safetensors": "00"})
    with pytest.raises(SslwmError, match="used indices are unknown"):
        reserve_copy(key)


def test_indices_below_a_restarted_ledger_stay_unused(key):
    key.ledger.path.unlink()
    reserve_copy(key, index=7)
    with pytest.raises(SslwmError, match="passed over"):
        reserve_copy(key, index=3)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(
        st.tuples(st.none() | st.text(max_size=4), st.none() | st.integers(-1, 1024), st.booleans()),
        max_size=5,
    )
)
def test_a_ledger_holds_exactly_the_accepted_requests_in_ascending_order(tmp_path_factory, requests):
    key, accepted = create_saved_key(tmp_path_factory.mktemp("ledger")), []
    for licensee, index, is_finished in requests:
        with suppress(SslwmError):
            copy = reserve_copy(key, licensee, index)
            assert index in (None, copy.index)
            digests = {"weights": str(copy.index)} if is_finished else {}
            key.ledger.finish_copy(copy, digests)
            accepted.append((copy.index, licensee and licensee.strip(), digests))
    assert [(copy.index, copy.licensee, copy.digests) for copy in key.ledger.list_copies()] == accepted
    assert all(earlier[0] < later[0] for earlier, later in pairwise(accepted))
