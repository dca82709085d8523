from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

from sslwm.constants import LIVE_SIZE, MAX_COPIES, POOL_SIZE
from sslwm.lineup.pvalue import compute_copy_p_value, compute_rank_bound

live_ranks = st.sets(st.integers(1, POOL_SIZE), min_size=LIVE_SIZE, max_size=LIVE_SIZE)


def test_fixed_vectors():
    assert compute_rank_bound(range(1, 17)) == pytest.approx(1.71e-19, rel=3e-3, abs=0)
    ranks = [*range(1, 9), *range(200, 1000, 100)]
    assert compute_rank_bound(ranks, 1024) == pytest.approx(7.058683968113274e-15, rel=1e-12, abs=0)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(5, 14), st.integers(1, 5))
def test_no_value_of_q_is_likelier_than_it_claims(pool_size, live_size):
    """Exact: every live set of a small pool is equally likely, so count them."""
    bounds = sorted(
        compute_rank_bound(live, pool_size) for live in combinations(range(1, pool_size + 1), live_size)
    )
    for count, bound in enumerate(bounds, start=1):
        assert count / len(bounds) <= bound * (1 + 1e-12)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(live_ranks)
def test_q_agrees_with_scipys_hypergeometric_tail(ranks):
    tails = hypergeom.sf(range(LIVE_SIZE), POOL_SIZE, LIVE_SIZE, sorted(ranks))
    assert compute_rank_bound(ranks) == pytest.approx(LIVE_SIZE * tails.min(), rel=1e-9, abs=0)


@settings(derandomize=True, deadline=None)
@given(live_ranks, st.integers(1, POOL_SIZE))
def test_a_better_rank_never_raises_q(ranks, other):
    improved = sorted(ranks | {other})[:LIVE_SIZE]
    assert compute_rank_bound(improved) <= compute_rank_bound(ranks)


def test_all_copies_together_stay_within_one_bound():
    order = list(reversed(range(POOL_SIZE)))
    best = compute_rank_bound(range(1, LIVE_SIZE + 1))
    weights = [best / compute_copy_p_value(order, order[:LIVE_SIZE], index) for index in range(MAX_COPIES)]
    assert weights[:2] == pytest.approx([1 / 2, 1 / 6])
    assert sum(weights) < 1
    assert compute_copy_p_value(order, order[-LIVE_SIZE:], 0) == 1
