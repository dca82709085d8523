import hashlib
import json
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import sslwm
from sslwm import SslwmError
from sslwm.cases import reader, recheck, schema, transcript
from sslwm.cases.writer import export_case, seal_case
from sslwm.suspects.function import FunctionSuspect
from sslwm.suspects.options import SuspectOptions
from tests.cases.server import serve_bytes
from tests.cases.simulated import (
    BUDGET,
    KEY,
    OTHER_KEY,
    TEXTS,
    make_images,
    predict_innocent,
    predict_marked_image,
    predict_marked_text,
    save_key,
)
from tests.keys.helpers import json_values


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")
    key = save_key(directory)
    key.ledger.reserve_index("Globex", "model", "text")
    sslwm.verify(predict_marked_text, key, TEXTS, BUDGET, directory / "text", seed=1)
    sslwm.verify(predict_marked_image, key, make_images(10), BUDGET, directory / "image", seed=1)
    sslwm.verify(predict_innocent, key, TEXTS, 30, directory / "small", seed=1)
    export_case(directory / "small", directory / "small.zip")
    return directory


@pytest.fixture
def case(originals, tmp_path):
    return shutil.copytree(originals / "text", tmp_path / "case")


def replace_bytes(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new, 1))


def forge_case(case, *, records=None, verdict=None, page=None, template=None):
    """Edit a case as its owner could, making every digest fit again."""
    case_reader = reader.open_case_directory(case)
    manifest = case_reader.read_manifest()
    old_page = case_reader.read_report(manifest)
    parsed = [json.loads(line) for line in (case / schema.TRANSCRIPT_FILE).read_bytes().splitlines()]
    if records:
        records(parsed)
    lines, head = [], hashlib.sha256((case / schema.SETTINGS_FILE).read_bytes()).hexdigest()
    for record in parsed:
        lines.append(json.dumps(record | {"previous": head}).encode() + b"\n")
        head = hashlib.sha256(lines[-1]).hexdigest()
    (case / schema.TRANSCRIPT_FILE).write_bytes(b"".join(lines))
    new_verdict = manifest.verdict.model_copy(update=verdict)
    seal_case(
        case,
        head,
        new_verdict,
        manifest.ledger_entries,
        old_page.replace(*page) if page else old_page,
        template or manifest.template,
    )


def test_an_arbiter_needs_only_the_key(case):
    assert KEY.path is None
    verdict = sslwm.recheck(case, KEY)
    assert (verdict.outcome, verdict.licensee) == ("detected", "Globex")


def test_a_ledger_that_names_someone_else_disputes_the_case(case, tmp_path):
    key = save_key(tmp_path)
    key.ledger.reserve_index("Initech", "model", "text")
    with pytest.raises(SslwmError, match="different licensees for copy 0"):
        sslwm.recheck(case, key)


def test_the_wrong_key_is_not_called_tampering(case):
    with pytest.raises(SslwmError, match="Give the key that the case was made with"):
        sslwm.recheck(case, OTHER_KEY)


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda lines: lines[:3] + lines[4:], id="missing"),
        pytest.param(lambda lines: lines[:-1], id="last missing"),
        pytest.param(lambda lines: [*lines, lines[-1]], id="added"),
        pytest.param(lambda lines: [*lines, b"{"], id="partial line"),
        pytest.param(lambda lines: [*lines[:3], lines[4], lines[3], *lines[5:]], id="reordered"),
        pytest.param(lambda lines: [*lines[:-1], lines[-1].replace(b'"label":"', b'"label":"x')], id="last"),
        pytest.param(lambda lines: [b"[" * 100_000 + b"\n"], id="nested"),
    ],
)
def test_edited_records_fail(case, edit):
    file = case / schema.TRANSCRIPT_FILE
    file.write_bytes(b"".join(edit(file.read_bytes().splitlines(keepends=True))))
    with pytest.raises(SslwmError, match="altered"):
        sslwm.recheck(case, KEY)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (schema.SETTINGS_FILE, b'"seed_chosen": true', b'"seed_chosen": false'),
        (schema.SETTINGS_FILE, b"marked_text", b"other_text"),
        (schema.TEXTS_FILE, b"film", b"play"),
        (schema.TEXTS_FILE, b"[", b'["one more",'),
        (schema.COMMITMENT_FILE, b"Acme", b"Acne"),
        (schema.MANIFEST_FILE, b"Globex", b"Initech"),
        (schema.MANIFEST_FILE, b'"detected"', b'"not detected"'),
        (schema.REPORT_FILE, b"Globex", b"Initech"),
    ],
)
def test_edited_files_fail(case, name, old, new):
    replace_bytes(case / name, old, new)
    with pytest.raises(SslwmError, match="altered"):
        sslwm.recheck(case, KEY)


@pytest.mark.parametrize(
    "name",
    [
        schema.TEXTS_FILE,
        schema.COMMITMENT_FILE,
        schema.TRANSCRIPT_FILE,
        schema.REPORT_FILE,
        schema.MANIFEST_FILE,
    ],
)
def test_missing_files_fail(case, name):
    (case / name).unlink()
    with pytest.raises(SslwmError, match=name):
        sslwm.recheck(case, KEY)


def test_a_report_from_another_case_fails(case, originals):
    shutil.copy(originals / "small" / schema.REPORT_FILE, case)
    with pytest.raises(SslwmError, match="do not belong together"):
        sslwm.recheck(case, KEY)


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("00003.png", Image.new("RGB", (40, 32)), "sample 3 is not"),
        ("00003.png", Image.new("RGB", (2000, 2000)), "at most 1,048,576 pixels"),
        ("00010.png", Image.new("RGB", (40, 32)), "was added"),
    ],
)
def test_other_images_fail(originals, tmp_path, name, image, message):
    case = shutil.copytree(originals / "image", tmp_path / "case")
    image.save(case / schema.IMAGES_DIRECTORY / name)
    with pytest.raises(SslwmError, match=message):
        sslwm.recheck(case, KEY)


@pytest.mark.parametrize(
    ("forgery", "message"),
    [
        ({"records": lambda records: records[3]["queries"][0].update(input="0" * 64)}, "do not give"),
        ({"records": lambda records: records[3]["queries"][0].update(sample=10**9)}, "do not give"),
        ({"records": lambda records: records.insert(3, records[3])}, "out of order"),
        ({"records": lambda records: records.append(records[-1])}, "after the last query"),
        ({"records": lambda records: records.pop()}, "unanswered"),
        ({"records": lambda records: records[0].update(time="0001-01-01T00:00:00+05:00")}, "not a record"),
        ({"verdict": {"p_value": 1e-30}}, "not the verdict"),
        ({"page": (b"Globex", b"Initech")}, "does not say what the evidence gives"),
    ],
)
def test_forgeries_with_valid_digests_fail(case, forgery, message):
    forge_case(case, **forgery)
    with pytest.raises(SslwmError, match=message):
        sslwm.recheck(case, KEY)


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["queries"][0].update(label="other"),
        lambda record: record["queries"][0].pop("label"),
        lambda record: record["queries"][0].pop("items"),
        lambda record: record["queries"][0]["items"].update(scores=[0.5]),
        lambda record: record.update(body="{"),
        lambda record: record.pop("body"),
    ],
)
def test_answers_must_be_those_in_the_verbatim_reply(tmp_path, edit):
    reply = '[ {"label": "café",  "score": 1.0} ]\n'
    with serve_bytes(lambda _: reply.encode()) as url:
        verdict = sslwm.verify(url, KEY, TEXTS, 10, tmp_path, api="hf")
    assert json.loads((tmp_path / schema.TRANSCRIPT_FILE).read_bytes().splitlines()[0])["body"] == reply
    assert sslwm.recheck(tmp_path, KEY) == verdict
    forge_case(tmp_path, records=lambda records: edit(records[-1]))
    with pytest.raises(SslwmError, match="not those in the suspect's reply"):
        sslwm.recheck(tmp_path, KEY)


def test_a_report_from_another_template_is_flagged_and_the_case_still_holds(case):
    assert recheck.validate_case(case, KEY, None).report_confirmed
    forge_case(case, page=(b"Watermark detected", b"Found"), template="0" * 64)
    result = recheck.validate_case(case, KEY, None)
    assert (result.verdict.outcome, result.report_confirmed) == ("detected", False)
    assert b"Watermark detected" in result.report
    assert schema.DIGEST_PLACEHOLDER not in result.report


@pytest.mark.parametrize(("version", "remedy"), [(1, "0.2.0 or earlier"), (4, "Upgrade sslwm")])
def test_a_case_of_another_lineup_version_is_not_called_damaged(case, tmp_path, version, remedy):
    settings = json.loads((case / schema.SETTINGS_FILE).read_bytes())
    del settings["choices"]["fresh"]
    settings["choices"]["lineup_version"] = version
    (case / schema.SETTINGS_FILE).write_text(json.dumps(settings))
    for command in (lambda: sslwm.recheck(case, KEY), lambda: export_case(case, tmp_path / "case.zip")):
        with pytest.raises(SslwmError, match=f"line-up version {version}.*{remedy}") as raised:
            command()
        assert not re.search("altered|damaged", str(raised.value))


def test_a_case_cannot_be_downgraded_to_the_rules_of_version_1(case):
    replace_bytes(case / schema.MANIFEST_FILE, b'"version": 2', b'"version": 1')
    with pytest.raises(SslwmError, match="earlier version"):
        sslwm.recheck(case, KEY)


def test_a_later_format_asks_for_an_upgrade(case):
    replace_bytes(case / schema.SETTINGS_FILE, b'"version": 2', b'"version": 3')
    with pytest.raises(SslwmError, match="Upgrade"):
        sslwm.recheck(case, KEY)


@pytest.mark.parametrize("modality", ["text", "image"])
def test_an_export_rechecks_alike_and_leaves_stray_files_out(originals, tmp_path, modality):
    case = shutil.copytree(originals / modality, tmp_path / "case")
    save_key(case)
    digest = export_case(case, tmp_path / "case.zip")
    directory, archive = (recheck.validate_case(path, KEY, None) for path in (case, tmp_path / "case.zip"))
    assert archive.verdict == directory.verdict
    assert archive.case_digest == directory.case_digest == digest
    assert digest in (case / schema.REPORT_FILE).read_text()
    assert (directory.stray_files, archive.stray_files) == (["acme.key", "acme.key.ledger.json"], [])
    with pytest.raises(SslwmError, match="never overwritten"):
        export_case(case, tmp_path / "case.zip")


def test_an_export_follows_no_link(case, tmp_path):
    (case / schema.TEXTS_FILE).unlink()
    (case / schema.TEXTS_FILE).symlink_to(save_key(tmp_path).path)
    with pytest.raises(SslwmError, match="missing"):
        export_case(case, tmp_path / "case.zip")
    assert not (tmp_path / "case.zip").exists()


def add_zip_member(originals, tmp_path, name, **options):
    archive = shutil.copy(originals / "small.zip", tmp_path / "case.zip")
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr(name, "content", **options)
    return archive


def test_a_case_may_be_browsed_and_zipped_with_a_file_manager(originals, tmp_path):
    case = shutil.copytree(originals / "image", tmp_path / "sent" / "the case")
    for junk_file in ("samples/Thumbs.db", ".DS_Store", "../__MACOSX/the case/._case.json", "../report.html"):
        (case / junk_file).parent.mkdir(parents=True, exist_ok=True)
        (case / junk_file).write_text("junk_file")
    result = recheck.validate_case(
        Path(shutil.make_archive(tmp_path / "case", "zip", case.parent)), KEY, None
    )
    assert result.verdict == sslwm.recheck(case, KEY)
    assert result.stray_files == ["../report.html", "samples/Thumbs.db"]


@pytest.mark.parametrize(
    "suspect", [{"name": "planted:run"}, {"url": "planted:run", "request": "@planted.py"}]
)
def test_a_suspect_named_in_a_case_is_never_opened(tmp_path, monkeypatch, suspect):
    class Named(FunctionSuspect):
        def settings(self):
            return {"kind": "function", **suspect}

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('ran', 'w')")
    sslwm.verify(Named(predict_innocent, {}, SuspectOptions()), KEY, TEXTS, 10, "case")
    with suppress(SslwmError):
        sslwm.recheck("case", KEY)
    assert not Path("ran").exists()


def test_a_zip_is_never_unpacked(originals, tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    result = recheck.validate_case(add_zip_member(originals, tmp_path, "../escaped"), KEY, None)
    assert result.stray_files == ["../escaped"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["case.zip", "inner"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "method"), [(schema.REPORT_FILE, zipfile.ZIP_STORED), ("x", zipfile.ZIP_BZIP2)]
)
def test_ambiguous_or_unbounded_zips_are_refused(originals, tmp_path, name, method):
    with pytest.raises(SslwmError, match="not an exported case"):
        sslwm.recheck(add_zip_member(originals, tmp_path, name, compress_type=method), KEY)


@pytest.mark.parametrize(("module", "limit"), [(reader, "MAX_CASE_BYTES"), (transcript, "MAX_LINE_BYTES")])
def test_size_limits(originals, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 500)
    with pytest.raises(SslwmError, match="500 bytes"):
        sslwm.recheck(originals / "small.zip", KEY)


def flip_byte(content, data):
    offset = data.draw(st.integers(0, len(content) - 1))
    return (
        content[:offset] + bytes([content[offset] ^ data.draw(st.integers(1, 255))]) + content[offset + 1 :]
    )


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.sampled_from([schema.SETTINGS_FILE, schema.TRANSCRIPT_FILE, schema.MANIFEST_FILE, schema.REPORT_FILE]),
    st.data(),
)
def test_any_changed_byte_is_noticed(originals, name, data):
    file = originals / "small" / name
    intact = file.read_bytes()
    try:
        file.write_bytes(flip_byte(intact, data))
        with pytest.raises(SslwmError):
            sslwm.recheck(file.parent, KEY)
    finally:
        file.write_bytes(intact)


def list_fields(node):
    """Each container inside `node`, with one of its keys."""
    if isinstance(node, dict | list):
        for name in node if isinstance(node, dict) else range(min(len(node), 1)):
            yield node, name
            yield from list_fields(node[name])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 999), json_values)
def test_any_field_forged_with_valid_digests_gives_the_verdict_or_a_clear_error(originals, index, value):
    case = shutil.copytree(originals / "small", originals / "forged", dirs_exist_ok=True)

    def edit(records):
        stored = json.loads((case / schema.SETTINGS_FILE).read_bytes())
        choices = [*list_fields(stored), *list_fields(records[-1])]
        node, name = choices[index % len(choices)]
        node[name] = value
        (case / schema.SETTINGS_FILE).write_text(json.dumps(stored))

    forge_case(case, records=edit, template="0" * 64)
    try:
        assert sslwm.recheck(case, KEY).queries == 30
    except SslwmError as error:
        assert "\n" not in str(error)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.data())
def test_a_damaged_zip_gives_the_right_verdict_or_a_clear_error(originals, data):
    damaged = originals / "damaged.zip"
    damaged.write_bytes(flip_byte((originals / "small.zip").read_bytes(), data))
    try:
        assert sslwm.recheck(damaged, KEY).queries == 30
    except SslwmError as error:
        assert "\n" not in str(error)
