"""What a case's report states, and what it must not state."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sslwm
from sslwm.cases import schema
from sslwm.cases.recheck import validate_case
from sslwm.cases.report import _segment_text
from sslwm.cases.schedule import BudgetConfig
from sslwm.cases.verify import VerifyConfig, run_verification
from sslwm.lineup.diagnostics import REMEDIES
from sslwm.reports.suspect_settings import describe_suspect_settings
from sslwm.samples.source import open_samples
from sslwm.suspects.options import SuspectOptions
from sslwm.triggers.pool import Pool
from tests.cases.simulated import (
    BUDGET,
    KEY,
    TEXTS,
    predict_constant,
    predict_innocent,
    predict_marked_text,
    predict_marked_vectors,
    save_key,
)

RELEASE = Path(__file__).parents[1] / "fixtures/0.3.0"
ENCODER_NAME, REVISION = "acme/<b>encoder</b>", "d4" * 20
DIGESTS = {"model-1.safetensors": "a1" * 32, "model-2.safetensors": "b2" * 32}
POOL = Pool(b"seed", "text")


def extract_text(report):
    """Return the visible text of a report, with single spaces."""
    body = report.decode().partition("<body>")[2]
    inline_tags_removed = re.sub(r"</?(b|i|bdi|mark|sup|sub)>", "", body)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inline_tags_removed)).split())


def write_report(directory, predict, key=KEY):
    verdict = sslwm.verify(predict, key, TEXTS, BUDGET, directory, seed=1)
    return verdict, extract_text((directory / schema.REPORT_FILE).read_bytes())


def save_key_with_copy(directory, digests):
    key = save_key(directory)
    key.ledger.finish_copy(key.ledger.reserve_index("Globex", f"{ENCODER_NAME}@{REVISION}", "text"), digests)
    return key


@pytest.fixture(scope="module")
def owner_key(tmp_path_factory):
    return save_key_with_copy(tmp_path_factory.mktemp("owner"), DIGESTS)


@pytest.fixture(scope="module")
def detected_case(owner_key, tmp_path_factory):
    directory = tmp_path_factory.mktemp("case")
    write_report(directory, predict_marked_text, owner_key)
    return directory


def test_a_detection_describes_the_copy_and_rechecks_without_the_ledger(detected_case, owner_key):
    result = validate_case(detected_case, KEY, None)
    assert result.report_confirmed
    text, [copy] = extract_text(result.report), owner_key.ledger.list_copies()
    assert f"Encoder {ENCODER_NAME} published version {REVISION} Issue date {copy.started.date()}" in text
    assert all(f"{digest} identifies the copy's file {name}" in text for name, digest in DIGESTS.items())
    assert "The owner could also have produced that copy" in text
    assert "p, of at most" in text


def test_a_ledger_with_other_digests_withdraws_the_report_s_confirmation(detected_case, tmp_path):
    result = validate_case(detected_case, save_key_with_copy(tmp_path, {"model.bin": "c3" * 32}), None)
    assert (result.verdict.outcome, result.report_confirmed) == ("detected", False)
    assert b"c3" * 32 in result.report and b"a1" * 32 not in result.report


def test_a_changed_ledger_entry_in_the_case_is_an_alteration(detected_case, tmp_path):
    manifest = shutil.copytree(detected_case, tmp_path / "case") / schema.MANIFEST_FILE
    manifest.write_bytes(manifest.read_bytes().replace(b"a1" * 32, b"c3" * 32))
    with pytest.raises(schema.CaseIntegrityError):
        sslwm.recheck(manifest.parent, KEY)


def test_only_what_the_ledger_has_is_shown(tmp_path):
    _, without_ledger = write_report(tmp_path / "first", predict_marked_text)
    _, unfinished = write_report(tmp_path / "second", predict_marked_text, save_key_with_copy(tmp_path, {}))
    assert "Issue date" not in without_ledger and "Weight digest" not in without_ledger
    assert "Issue date" in unfinished and "Weight digest" not in unfinished


def test_a_fresh_report_of_a_released_case_describes_the_copy_from_the_ledger():
    key = sslwm.Key.load(RELEASE / "acme.key")
    text = extract_text(validate_case(RELEASE / "cases/service-labels.zip", key, None).report)
    assert "Encoder tiny-bert Issue date 2027-01-08" in text
    assert key.ledger.list_copies()[0].digests["model.safetensors"] in text
    assert not re.search(r"\b(null|None|pixels|reply_path|image_format)\b", text)


@pytest.mark.parametrize(
    ("predict", "outcome"), [(predict_innocent, "not detected"), (predict_constant, "inconclusive")]
)
def test_only_a_detection_has_a_p_value(tmp_path, owner_key, predict, outcome):
    verdict, text = write_report(tmp_path, predict, owner_key)
    assert verdict.outcome == outcome
    assert not re.search(r"\bp\b|≤|\N{MULTIPLICATION SIGN}|probability|highest score:", text)
    assert ENCODER_NAME not in text and b"encoder</b>" not in (tmp_path / schema.MANIFEST_FILE).read_bytes()


def test_a_scan_s_correction_is_explained_and_appears_in_the_formula(tmp_path):
    config = VerifyConfig(
        budget=BudgetConfig(BUDGET, 0.0, False),
        suspect=SuspectOptions(),
        case_directory=tmp_path,
        seed=1,
        bonferroni_factor=20,
    )
    run_verification(predict_marked_text, KEY, open_samples(TEXTS), config)
    text = extract_text((tmp_path / schema.REPORT_FILE).read_bytes())
    assert "made 20 times stricter" in text and "min(1, 20 \N{MULTIPLICATION SIGN} (c + 1)" in text


def test_every_emphasized_or_diagnostic_term_is_defined(detected_case):
    body, _, glossary = (detected_case / schema.REPORT_FILE).read_text().partition("8. Terms")
    defined = {term.lower() for term in re.findall(r"<dt>(.+?)</dt>", glossary)}
    inflections = {"queries": "query", "stamping": "stamp", "triggers": "trigger", "decoys": "decoy"}
    used = {inflections.get(term, term) for term in re.findall(r"<i>([a-z ]{2,})</i>", body)}
    used |= set(re.findall(r"\b(?:arbiter|budget|cache|label|sample)\b", " ".join(REMEDIES.values())))
    assert len(used) > 10 and used <= defined


def predict_marked_number(texts):
    return [float(vector[0]) for vector in predict_marked_vectors(texts)]


def predict_marked_hits(texts):
    return [
        [{"id": f"<doc-{index}>", "score": float(vector[index])} for index in np.argsort(-vector)[:5]]
        for vector in predict_marked_vectors(texts)
    ]


def predict_marked_tags(texts):
    return [set() if label == "forced" else {label, "review"} for label in predict_marked_text(texts)]


@pytest.mark.parametrize(
    ("predict", "expected"),
    [
        (predict_marked_text, "Answer: forced"),
        (predict_marked_vectors, "The answer was a vector of 16 numbers."),
        (predict_marked_number, r"Answer: the number -?0\.\d+"),
        (predict_marked_hits, r"Answer, a ranked list of 5 items: (<doc-\d+>; ){3}…"),
        (predict_marked_tags, r"Answer, a list of 2 items: \w+; \w+ .*The answer was an empty list"),
    ],
)
def test_examples_show_each_kind_of_answer(tmp_path, predict, expected):
    assert re.search(expected, write_report(tmp_path, predict)[1])


@given(
    words=st.lists(st.sampled_from(["w1", "w2", "w3,", "我喜欢这部电影" * 10]), min_size=1, max_size=12),
    trigger=st.integers(0, 127),
    placement_seed=st.integers(0, 2**31),
)
def test_exactly_the_stamp_s_words_are_highlighted(words, trigger, placement_seed):
    clean_text = " ".join(words)
    sent_text = POOL.stamp(clean_text, trigger, placement_seed)
    segments = _segment_text(sent_text, clean_text)
    assert sent_text.startswith("".join(segment.text for segment in segments).removesuffix("…"))
    assert all(is_inserted == bool(re.fullmatch("[a-z]{2,}", text)) for text, is_inserted in segments)
    assert not any(segment.is_inserted for segment in _segment_text(clean_text, clean_text))


def test_settings_are_labelled_and_unset_or_unused_ones_are_omitted():
    pixels = {"size": 224, "layout": "hwc", "mean": [0.5, 0.4], "std": None}
    settings = {"top_k": 0, "api": None, "reply_path": "", "pixels": pixels, "kind": "service"}
    assert describe_suspect_settings(settings, "image") == [
        ("Kind of suspect", "An online service"),
        ("Images sent as numbers", "size 224; ordered by position, then by colour; shifted by 0.5, 0.4"),
        ("top k", "0"),
    ]
    assert len(describe_suspect_settings(settings, "text")) == 2
