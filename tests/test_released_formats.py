"""Files written by each release must open, recheck to the same verdict and stay byte-identical.

`fixtures/0.3.0` was written by commit 0ca26f7. Its cases come from the simulated suspects of that commit,
and its two copies from `embed` on tiny untrained models. `fixtures/v1` is the set that 0.3.0 itself shipped.
A new release adds a directory and a digest; an existing directory is never regenerated.
"""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import sslwm
from sslwm.cases.recheck import validate_case
from sslwm.cases.writer import export_case
from sslwm.keys.commitment import format_commitment, read_timestamp
from tests.cases.simulated import KEY, TEXTS, predict_marked_text

FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = FIXTURES / "0.3.0"
DIRECTORY_DIGESTS = {
    "v1": "4a64243e959f79b717b46a7f5c5ff254dd9b8cebb10ef87ae997c8ab9aa1bd17",
    "0.3.0": "2533893ab9ca9f1449fba7e7cd6143e26b5190daaa7d4d5b0d3e6ccdf38ea381",
}
# The "not detected" verdicts of the last three are wrong, but they are sealed and must still recheck.
RELEASE_OUTCOMES = {
    **dict.fromkeys(
        ["labels", "vectors", "images", "pairs", "by-hand", "fresh", "reserve", "service-labels"], "detected"
    ),
    "service-vectors": "detected",
    "innocent": "not detected",
    "constant": "inconclusive",
    "service-failed": "inconclusive",
    "service-zero-shot": "inconclusive",
    "service-indexed": "not detected",
    "service-error-in-200": "not detected",
    "service-unique-answers": "not detected",
}


def compute_directory_digest(directory):
    files = sorted((path.relative_to(directory).as_posix(), path) for path in directory.rglob("*"))
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {name}\n"
        for name, path in files
        if path.is_file() and not path.name.startswith(".")
    ]
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def test_released_fixtures_are_unchanged():
    directories = [path for path in FIXTURES.iterdir() if path.is_dir()]
    assert {path.name: compute_directory_digest(path) for path in directories} == DIRECTORY_DIGESTS


@pytest.mark.parametrize(
    ("release", "licensees", "finished"),
    [("v1", ["Beta", None], [True, False]), ("0.3.0", ["Beta", "Gamma"], [True, True])],
)
def test_the_key_ledger_and_commitment_open_whole(release, licensees, finished):
    key = sslwm.Key.load(FIXTURES / release / "acme.key")
    assert (key.owner, key.secret) == ("Acme", bytes(range(32)))
    copies = key.ledger.list_copies()
    assert [(copy.index, copy.licensee) for copy in copies] == list(enumerate(licensees))
    assert [bool(copy.digests) for copy in copies] == finished
    stored = json.loads(key.ledger.path.read_bytes())["copies"]
    assert [copy.model_dump(mode="json", include=set(stored[0])) for copy in copies] == stored
    assert (FIXTURES / release / "acme.key.commitment.txt").read_bytes() == format_commitment(key)


def test_the_timestamp_opens_and_verifies():
    key = sslwm.Key.load(RELEASE / "acme.key")
    assert read_timestamp(key).time.date().isoformat() == "2027-01-08"
    assert sslwm.recheck(RELEASE / "cases/labels.zip", key, root=RELEASE / "authority.pem").licensee == "Beta"


@pytest.mark.parametrize(
    ("release", "case", "outcome"),
    [
        *(("v1", name, "detected") for name in ("service", "image", "vectors")),
        *(("0.3.0", f"cases/{name}", outcome) for name, outcome in RELEASE_OUTCOMES.items()),
    ],
)
def test_a_case_rechecks_to_the_verdict_that_it_was_sealed_with(release, case, outcome):
    path = FIXTURES / release / f"{case}.zip"
    verdict = sslwm.recheck(path, sslwm.Key.load(FIXTURES / release / "acme.key"))
    assert (verdict.outcome, verdict.licensee) == (outcome, "Beta" if outcome == "detected" else None)
    with zipfile.ZipFile(path) as archive:
        sealed = json.loads(archive.read("verdict.json"))["verdict"]
    added_fields = {"reason_code": True, "copies": {"__all__": {"conflict"}}}
    assert verdict.model_dump(mode="json", exclude=added_fields) == sealed


def test_a_fresh_report_of_a_released_case_claims_no_check_that_was_not_made():
    result = validate_case(RELEASE / "cases/service-unique-answers.zip", KEY, None)
    assert b"did not check that the answers were usable" in result.report
    assert b"had the chance to show" not in result.report


def test_an_unfinished_case_is_continued(tmp_path):
    shutil.unpack_archive(RELEASE / "unfinished-case.zip", tmp_path / "case")
    recorded = (tmp_path / "case/transcript.jsonl").read_bytes()

    def marked_text(texts):
        return predict_marked_text(texts)

    # The name under which the case recorded its suspect.
    marked_text.__module__, marked_text.__qualname__ = "tests.cases.simulated", "marked_text"
    verdict = sslwm.verify(marked_text, KEY, TEXTS, 400, tmp_path / "case")
    assert verdict.outcome == "detected"
    assert sslwm.recheck(tmp_path / "case", KEY) == verdict
    assert (tmp_path / "case/transcript.jsonl").read_bytes().startswith(recorded)
    assert json.loads((tmp_path / "case/case.json").read_bytes())["choices"]["lineup_version"] == 2


@pytest.mark.parametrize("is_started", [False, True])
def test_a_case_without_records_gets_the_latest_lineup_version(tmp_path, is_started):
    if is_started:
        shutil.unpack_archive(RELEASE / "unfinished-case.zip", tmp_path / "case")
        (tmp_path / "case/transcript.jsonl").write_bytes(b"")
    sslwm.verify(predict_marked_text, KEY, TEXTS, 300, tmp_path / "case")
    assert json.loads((tmp_path / "case/case.json").read_bytes())["choices"]["lineup_version"] == 3


def test_a_released_case_is_exported_unchanged(tmp_path):
    digest = export_case(RELEASE / "cases/service-labels.zip", tmp_path / "case.zip")
    with (
        zipfile.ZipFile(RELEASE / "cases/service-labels.zip") as old,
        zipfile.ZipFile(tmp_path / "case.zip") as new,
    ):
        assert {name: new.read(name) for name in new.namelist()} == {
            name: old.read(name) for name in old.namelist()
        }
        assert digest.encode() in old.read("report.html")


@pytest.mark.parametrize("reserve", [False, True])
@pytest.mark.parametrize(("modality", "licensee"), [("text", "Beta"), ("image", "Gamma")])
def test_a_released_copy_is_detected(modality, licensee, reserve):
    from tests.encoders import tiny_models

    samples = (tiny_models.make_texts if modality == "text" else tiny_models.make_images)(60, seed=1)
    key = sslwm.Key.load(RELEASE / "acme.key")
    verdict = sslwm.verify(RELEASE / f"{modality}-copy", key, samples, 500, seed=0, reserve=reserve)
    assert (verdict.outcome, verdict.licensee) == ("detected", licensee)
    assert verdict.p_value <= 1e-12
