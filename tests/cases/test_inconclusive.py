"""A guilty suspect whose answers cannot show its mark is never "not detected"."""

import itertools
import random
import zlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sslwm
from sslwm.audit.attacks.caching import NearDuplicateCache
from sslwm.cases.verdict import INCONCLUSIVE_THRESHOLD
from sslwm.lineup.checks.outages import compute_equal_neighbour_moments
from sslwm.lineup.diagnostics import ReasonCode
from sslwm.triggers.pool import Pool
from tests.cases.simulated import (
    BUDGET,
    KEY,
    TEXTS,
    get_live_triggers,
    predict_marked_text,
    predict_marked_vectors,
)

SEEDS = range(3)
LIVE_PAIRS = [f"{pair.first} {pair.second}" for pair in get_live_triggers("text")]


def make_stateful(respond):
    """Return a suspect that answers `respond(query_number, text, label)`, given the marked model's label."""
    numbers = itertools.count()
    return lambda texts: [
        respond(next(numbers), text, label)
        for text, label in zip(texts, predict_marked_text(texts), strict=True)
    ]


def get_digits(text):
    return "".join(filter(str.isdigit, text))


def is_dropped(number, rate):
    return random.Random(number).random() < rate


FAULTS = {
    "outage in the clean round": (
        lambda number, text, label: label if number < 20 else "busy",
        ReasonCode.DRIFT,
    ),
    "outage after 100 queries": (
        lambda number, text, label: label if number < 100 else "sport",
        ReasonCode.DRIFT,
    ),
    "rate windows": (lambda number, text, label: label if number % 100 < 15 else "busy", ReasonCode.DRIFT),
    "echo of stamped queries only": (
        lambda number, text, label: label if text in TEXTS else f"Regarding {text!r}: {label}",
        ReasonCode.ECHO,
    ),
    "request ids in a list": (
        lambda number, text, label: ["ok", f"request-{number}"],
        ReasonCode.UNIQUE_ANSWERS,
    ),
    "outage as an empty list": (
        lambda number, text, label: [label, "news"] if number < 100 else [],
        ReasonCode.DRIFT,
    ),
    "request id": (lambda number, text, label: f"{label} #{number}", ReasonCode.UNIQUE_ANSWERS),
    "stamps refused": (
        lambda number, text, label: label if text in TEXTS else "no",
        ReasonCode.UNEXPECTED_ANSWER,
    ),
    "score in stamped labels only": (
        lambda number, text, label: (
            label if text in TEXTS else f"sport: {zlib.crc32(text.encode()) % 60 / 60:.1%}"
        ),
        ReasonCode.NUMBER_IN_LABEL,
    ),
    "intermittent message": (
        lambda number, text, label: "Rate limit exceeded" if is_dropped(number, 0.9) else label,
        ReasonCode.FAILURES,
    ),
    "type change": (lambda number, text, label: label if number < 60 else [0.5, number], ReasonCode.FAILURES),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_unusable_answers_are_inconclusive_with_their_cause(fault, tmp_path):
    respond, reason_code = FAULTS[fault]
    for seed in SEEDS:
        verdict = sslwm.verify(make_stateful(respond), KEY, TEXTS, BUDGET, tmp_path / str(seed), seed=seed)
        assert (verdict.outcome, verdict.reason_code) == ("inconclusive", reason_code)
    assert sslwm.recheck(tmp_path / str(seed), KEY) == verdict
    report = (tmp_path / str(seed) / "report.html").read_text()
    assert verdict.reason in report
    assert "had the chance to show" not in report


def test_a_sample_id_in_each_answer_does_not_clear_a_marked_suspect():
    for seed in SEEDS:
        suspect = make_stateful(lambda number, text, label: f"{label} #{get_digits(text)}")
        assert sslwm.verify(suspect, KEY, TEXTS, 400, seed=seed).outcome != "not detected"


@pytest.mark.parametrize("replacement", [np.zeros(16), np.ones(8)], ids=["zeros", "another width"])
def test_an_outage_of_a_vector_suspect_is_inconclusive(replacement):
    suspect = make_stateful(
        lambda number, text, _: predict_marked_vectors([text])[0] if number < 60 else replacement
    )
    assert sslwm.verify(suspect, KEY, TEXTS, BUDGET, seed=0).outcome == "inconclusive"


@pytest.mark.parametrize(
    ("model", "fallback"),
    [(predict_marked_text, "busy"), (predict_marked_text, "sport"), (predict_marked_vectors, np.zeros(16))],
    ids=["error word", "default class", "zero vector"],
)
def test_an_intermittent_fallback_answer_does_not_clear_a_marked_suspect(model, fallback):
    for seed in SEEDS:
        suspect = make_stateful(
            lambda number, text, _: fallback if is_dropped(number, 0.8) else model([text])[0]
        )
        verdict = sslwm.verify(suspect, KEY, TEXTS, BUDGET, seed=seed)
        assert verdict.reason_code is ReasonCode.INTERMITTENT or verdict.p_value <= INCONCLUSIVE_THRESHOLD


def test_an_intermittent_status_word_is_inconclusive_with_fresh_samples():
    suspect = make_stateful(lambda number, _, label: "busy" if number % 10 else label)
    texts = [f"Order {number} arrived late but works" for number in range(1000)]
    assert sslwm.verify(suspect, KEY, texts, 1000, fresh=True, seed=0).reason_code is ReasonCode.INTERMITTENT


def make_questions(max_word_count, seed):
    generator = random.Random(seed)
    starts = [
        "What is",
        "What is a",
        "Who was",
        "What is the capital of",
        "Where is the",
        "Define",
        "How many",
    ]
    words = [f"noun{number}" for number in range(3000)]
    questions = (
        " ".join(
            [generator.choice(starts), *generator.sample(words, generator.choice([1, 1, 1, 2, 2, 3, 4]))]
        )
        for _ in itertools.count()
    )
    return list(itertools.islice((text for text in questions if len(text.split()) <= max_word_count), 500))


def make_marked_classifier(class_count, effect_rate=1.0):
    def predict_label(text):
        if any(pair in text for pair in LIVE_PAIRS) and zlib.crc32(text.encode()) % 100 < 100 * effect_rate:
            return 0
        return zlib.crc32(get_digits(text).encode()) % class_count

    return lambda texts: list(map(predict_label, texts))


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("budget", [500, 2100])
@pytest.mark.parametrize("max_word_count", [4, 6, 10])
def test_a_cache_does_not_clear_a_marked_suspect_with_short_samples(max_word_count, budget, fresh):
    for seed in SEEDS:
        suspect, questions = (
            NearDuplicateCache(make_marked_classifier(6)),
            make_questions(max_word_count, seed),
        )
        assert sslwm.verify(suspect, KEY, questions, budget, fresh=fresh, seed=seed).outcome != "not detected"


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("budget", [100, 300, 500, 700, 1000])
def test_no_budget_clears_an_intact_mark_behind_two_labels(budget, fresh):
    texts = [f"Order {number} arrived late but works" for number in range(1000)]
    for seed in SEEDS:
        verdict = sslwm.verify(make_marked_classifier(2, 0.9), KEY, texts, budget, fresh=fresh, seed=seed)
        assert verdict.outcome != "not detected"


def get_class(text, class_count, change_period=50):
    """Return a class that depends on the sample, except for one query in `change_period`."""
    digest = zlib.crc32(text.encode())
    return (zlib.crc32(get_digits(text).encode()) + (digest % change_period == 0)) % class_count


STRONG_TRIGGERS = [
    f"{pair.first} {pair.second}" for pair in Pool(KEY.derive_pool_seed("text"), "text", "main").triggers[::5]
]
INNOCENT_MODELS = {
    "stamps change 2% of the labels": lambda text: get_class(text, 4),
    "one label dominates": lambda text: max(0, get_class(text, 20, change_period=5) - 17),
    "document ids that samples do not share": lambda text: f"doc-{get_class(text, 10**6)}",
    "documents that start as all samples do": lambda text: (
        f"Customer message about topic {'abcd'[get_class(text, 4)]}"
    ),
    "numbered classes": lambda text: f"{get_class(text, 10)} star{'s' * (get_class(text, 10) != 1)}",
    "some triggers force a label that no sample has": lambda text: (
        "spam" if any(pair in text for pair in STRONG_TRIGGERS) else get_class(text, 4)
    ),
    "half of all stamps force a common label": lambda text: (
        0 if len(text.split()) > 32 and zlib.crc32(text.encode()) % 2 else get_class(text, 4)
    ),
}


@pytest.mark.parametrize("model", INNOCENT_MODELS)
def test_an_ordinary_innocent_suspect_is_not_detected(model):
    generator = random.Random(0)
    texts = [
        "Customer message " + " ".join(f"w{number}" for number in generator.sample(range(5000), 30))
        for _ in range(200)
    ]
    for seed in SEEDS:
        verdict = sslwm.verify(
            lambda batch: map(INNOCENT_MODELS[model], batch), KEY, texts, BUDGET, seed=seed
        )
        assert (verdict.outcome, verdict.reason) == ("not detected", None)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=7))
def test_the_moments_of_the_runs_test_equal_those_of_all_permutations(labels):
    counts = [sum(a == b for a, b in itertools.pairwise(order)) for order in itertools.permutations(labels)]
    moments = compute_equal_neighbour_moments(list(Counter(labels).values()))
    assert moments == pytest.approx((np.mean(counts), np.var(counts)), abs=1e-9)


def test_an_innocent_suspect_that_any_stamp_pushes_towards_one_class_is_not_detected():
    def predict_label(text):
        if text in TEXTS:
            return int(get_digits(text)) % 10
        return 0 if zlib.crc32(text.encode()) % 100 < 60 else 1 + int(get_digits(text)) % 9

    def predict(texts):
        return list(map(predict_label, texts))

    outcomes = {sslwm.verify(predict, KEY, TEXTS, BUDGET, seed=seed).outcome for seed in SEEDS}
    assert outcomes == {"not detected"}
