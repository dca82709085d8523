import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.constants import POOL_SIZE
from sslwm.errors import SslwmError
from sslwm.lineup.plan import DEFAULT_BUDGET, MAX_BUDGET, MIN_SAMPLES, get_sample_count, plan_queries


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.integers(1, 3000) | st.integers(1, MAX_BUDGET), st.integers(MIN_SAMPLES, 20_000), st.booleans())
def test_a_plan_keeps_to_its_budget_and_its_samples(budget, samples, fresh):
    plan = plan_queries(budget, samples, fresh)
    assert 1 <= plan.query_count <= budget
    assert plan.clean_count <= plan.sample_count <= min(samples, get_sample_count(budget, fresh))
    assert all(1 <= round.probe_count <= plan.sample_count for round in plan.rounds)
    assert all(1 <= round.trigger_count <= POOL_SIZE for round in plan.rounds)


@pytest.mark.parametrize("budget", [500, DEFAULT_BUDGET, 20_000])
def test_a_sufficient_budget_covers_the_pool_and_is_mostly_spent(budget):
    plan = plan_queries(budget, get_sample_count(budget))
    assert plan.covers_pool
    assert plan.query_count > 0.9 * budget


@pytest.mark.parametrize("budget", [0, -1, MAX_BUDGET + 1])
def test_a_budget_out_of_range_is_refused(budget):
    with pytest.raises(SslwmError, match="budget must be"):
        plan_queries(budget, 100)


def test_too_few_samples_are_refused():
    with pytest.raises(SslwmError, match=f"at least {MIN_SAMPLES} different samples"):
        plan_queries(DEFAULT_BUDGET, MIN_SAMPLES - 1)
