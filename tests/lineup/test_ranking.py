import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.constants import LIVE_SIZE, POOL_SIZE
from sslwm.lineup.pvalue import THRESHOLD, compute_copy_p_value
from sslwm.prng import HmacPrng
from tests.lineup.simulated import add_cache, add_failures, make_classifier, make_embedder, rank_suspect

LIVE_SETS = [HmacPrng(b"live", str(trial)).sample_indices(POOL_SIZE, LIVE_SIZE) for trial in range(5)]
LIVE = LIVE_SETS[0]
for_each_answer_type = pytest.mark.parametrize(
    "make", [lambda live: make_classifier(live, 10), make_embedder], ids=["label", "vector"]
)


def compute_p_values(make, budget):
    return sorted(
        compute_copy_p_value(rank_suspect(make(live, trial), budget).order, live, 0)
        for trial, live in enumerate(LIVE_SETS)
    )


def list_queries(seed):
    asked, answer = [], make_classifier(LIVE, 4)
    rank_suspect(lambda query: asked.append(query) or answer(query), seed=seed)
    return asked


@pytest.mark.parametrize("classes", [2, 3, 10, 200])
def test_the_default_budget_proves_a_marked_classifier(classes):
    assert max(compute_p_values(lambda live, seed: make_classifier(live, classes, seed), 2100)) <= 1e-12


@pytest.mark.parametrize("classes", [2, 3, 10, 200])
def test_500_queries_prove_a_marked_classifier(classes):
    assert max(compute_p_values(lambda live, seed: make_classifier(live, classes, seed), 500)) <= 1e-9


@pytest.mark.parametrize(("budget", "bound"), [(500, 1e-9), (2100, 1e-12)])
def test_a_marked_embedder_is_proved(budget, bound):
    assert max(compute_p_values(make_embedder, budget)) <= bound


@for_each_answer_type
def test_a_mark_shows_through_failures_or_few_samples(make):
    for ranking in (rank_suspect(add_failures(make(LIVE), 0.1)), rank_suspect(make(LIVE), samples=8)):
        assert ranking.diagnostic is None
        assert compute_copy_p_value(ranking.order, LIVE, 0) <= THRESHOLD


@for_each_answer_type
def test_refusing_live_triggers_reveals_them(make):
    answer = make([])
    ranking = rank_suspect(lambda query: None if query.trigger in LIVE else answer(query))
    assert compute_copy_p_value(ranking.order, LIVE, 0) <= THRESHOLD


@pytest.mark.parametrize(("classes", "budget"), [(2, 2100), (10, 500), (200, 500)])
def test_answering_live_triggers_at_random_reveals_them(classes, budget):
    def make_defensive_classifier(live, seed):
        answer, generator = make_classifier([], classes, seed), np.random.default_rng(seed + 100)
        return lambda query: str(generator.integers(classes)) if query.trigger in live else answer(query)

    assert max(compute_p_values(make_defensive_classifier, budget)) <= THRESHOLD


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_the_scale_of_vectors_does_not_matter(scale):
    answer = make_embedder(LIVE)
    assert set(rank_suspect(lambda query: scale * answer(query)).order[:LIVE_SIZE]) == set(LIVE)


@pytest.mark.parametrize(
    ("answer", "budget", "reason"),
    [
        (make_classifier(LIVE, 10), 100, "budget"),
        (lambda query: None, 2100, "failed"),
        (add_failures(make_classifier(LIVE, 10), 0.7), 2100, "failed"),
        (lambda query: "same", 2100, "no stamp moved"),
        (lambda query: str(query.sample % 3), 2100, "no stamp moved"),
        (add_failures(lambda query: "same", 0.1), 2100, "no stamp moved"),
        (lambda query: np.array([1.0, query.sample]), 2100, "no stamp moved"),
    ],
)
def test_a_suspect_that_could_not_show_a_mark_gets_a_diagnostic(answer, budget, reason):
    assert reason in rank_suspect(answer, budget).diagnostic.message


def test_nothing_is_stamped_for_a_suspect_that_never_answers():
    asked = []
    assert rank_suspect(asked.append).failures == len(asked)
    assert {query.trigger for query in asked} == {None}


def test_the_seed_alone_decides_the_queries():
    assert list_queries(b"one") == list_queries(b"one") != list_queries(b"two")


def test_a_trigger_repeats_a_sample_only_with_a_new_placement():
    asked, answer = [], make_classifier(LIVE, 4)
    rank_suspect(lambda query: asked.append(query) or answer(query), samples=8)
    assert len(set(asked)) == len(asked) > 8 * POOL_SIZE


@for_each_answer_type
def test_fresh_samples_show_a_mark_behind_a_cache(make):
    assert "no stamp moved" in rank_suspect(add_cache(make(LIVE))).diagnostic.message
    assert compute_copy_p_value(rank_suspect(add_cache(make(LIVE)), fresh=True).order, LIVE, 0) <= 1e-12


def test_too_few_fresh_samples_get_a_diagnostic():
    assert "samples" in rank_suspect(make_classifier(LIVE, 10), samples=200, fresh=True).diagnostic.message


def test_labels_that_never_repeat_do_not_hide_a_mark():
    ranking = rank_suspect(lambda query: "forced" if query.trigger in LIVE else str(query))
    assert set(ranking.order[:LIVE_SIZE]) == set(LIVE)


EDGE_CASE_ANSWERS = [
    None,
    "",
    "a",
    "b",
    *map(np.array, ([0.0], [-7.0], [0.0, 0.0], [1e308, -1e308], [1.0, 2.0, 3.0])),
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from(EDGE_CASE_ANSWERS), min_size=1, max_size=7),
    st.integers(1, 900),
    st.integers(8, 400),
    st.booleans(),
)
def test_any_answers_give_a_full_ranking_within_the_budget(answers, budget, samples, fresh):
    returned = []

    def answer(query):
        assert 0 <= query.sample < samples
        returned.append(answers[len(returned) % len(answers)])
        return returned[-1]

    ranking = rank_suspect(answer, budget, samples=samples, fresh=fresh)
    assert sorted(ranking.order) == list(range(POOL_SIZE))
    assert ranking.queries == len(returned) <= budget
    assert ranking.failures == sum(answer is None for answer in returned)
    assert np.isfinite(ranking.scores).all()
