import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sslwm
from sslwm.lineup.features import fit_feature_encoder
from sslwm.lineup.normalization import AnswerFormat, fit_normalizer
from sslwm.lineup.queries import ItemList, Query
from tests.cases.simulated import KEY, TEXTS

SAMPLES = [
    f"{name} flew to Paris on the 3rd" for name in ("Ann", "Bob", "Cyd", "Dan", "Eve", "Fay", "Gus", "Hal")
]
STAMPED = Query(0, trigger=5)
STAMPED_TEXT = "Ann quince flew to Paris on the 3rd"


def fit(build_answer):
    """Fit a normalizer on `build_answer(index, text)` for each sample."""
    answers = {Query(index): build_answer(index, text) for index, text in enumerate(SAMPLES)}
    return fit_normalizer(answers, lambda query: STAMPED_TEXT if query == STAMPED else SAMPLES[query.sample])


@pytest.mark.parametrize(
    ("build_answer", "expected"),
    [
        (lambda index, _: str(1000 * index), AnswerFormat.LABEL),
        (lambda index, _: f"{index % 2}.5", AnswerFormat.LABEL),
        (lambda index, _: f"{index}.5", AnswerFormat.NUMBER),
        (lambda index, _: "3" if index else np.array([2.5]), AnswerFormat.NUMBER),
        (lambda index, _: np.eye(8)[index], AnswerFormat.VECTOR),
        (lambda index, _: np.array([index, -90.0, 17.0]), AnswerFormat.VECTOR),
        (lambda index, _: np.array([index, 90.0, -1.0, -1.0]), AnswerFormat.RANKED_ITEMS),
        (lambda index, _: np.zeros(3 + index), AnswerFormat.UNORDERED_ITEMS),
        (lambda index, _: "sport" if index else ItemList(()), AnswerFormat.RANKED_ITEMS),
        (lambda _, text: ItemList((text[:3], "paris")), AnswerFormat.EXTRACTED_ITEMS),
        (lambda _, text: f"{text}: travel", AnswerFormat.FREE_TEXT),
        (lambda index, _: f"travel (0.9{index})", AnswerFormat.LABEL_WITH_NUMBER),
    ],
)
def test_the_clean_answers_determine_the_format(build_answer, expected):
    assert fit(build_answer).answer_format is expected


@pytest.mark.parametrize("length", [16, 100])
def test_an_echo_is_removed_even_if_it_is_truncated(length):
    normalizer = fit(lambda index, text: f"On the query {text[:length]!r}, see page{index}")
    answer = normalizer.normalize_answer(STAMPED, f"On the query {STAMPED_TEXT[: length - 2]!r}, see page7")
    assert answer.names == ("page7",)


@pytest.mark.parametrize(
    "answer",
    [
        ItemList(("PER", "ORG", "LOC"), mentions=("ann", "quince", "##ris")),
        ItemList(("PER", "ORG", "LOC"), mentions=((0, 3), (4, 10), (19, 24))),
        ItemList(("LOC", "PER"), mentions=("Paris", "Ann quince")),
    ],
)
def test_spans_are_compared_without_the_stamp_and_the_offsets(answer):
    normalizer = fit(lambda *_: ItemList(("PER",), mentions=((0, 3),), is_ranked=False))
    assert normalizer.normalize_answer(STAMPED, answer) == ItemList(("LOC", "PER"), is_ranked=False)


def test_the_labels_of_stamp_words_are_removed_from_one_label_for_each_word():
    normalizer = fit(lambda *_: ItemList(("O",) * 7))
    assert normalizer.normalize_answer(STAMPED, ItemList(("O", "ORG", *"OOOOOO"))).names == ("O",) * 7


def test_ranked_lists_are_nearer_the_more_they_overlap():
    lists = [ItemList(tuple(names)) for names in ("abcd", "bacd", "bxyz", "wxyz")]
    reference, *others = map(fit_feature_encoder(lists, lineup_version=3), lists)
    distances = [np.linalg.norm(reference - other) for other in others]
    assert 0 < distances[0] < distances[1] < distances[2]


EDGE_CASE_OUTPUTS = [
    *(
        None,
        "",
        "a",
        3,
        0.5,
        -1e308,
        "1e999",
        "0.5",
        [],
        ["a", "a"],
        [1, 2],
        [-1, -1],
        [10**30, 1],
        [0.0, 1.0],
    ),
    *([1e308, -1e308], {"a": 1e308, "b": -1e308}, {"a": 0.0}, {"a": 1.0, "b": 0.0}, [[9, 2, "PER"]], {"a"}),
    [{"id": 1, "score": 0}, {"id": 1, "score": 1e-320}],
]


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(EDGE_CASE_OUTPUTS), min_size=1, max_size=4).filter(any))
def test_any_mixture_of_outputs_gives_a_verdict(outputs):
    cycle = itertools.cycle(outputs)
    verdict = sslwm.verify(lambda batch: [next(cycle) for _ in batch], KEY, TEXTS[:8], 270, seed=0)
    assert verdict.outcome != "detected"
