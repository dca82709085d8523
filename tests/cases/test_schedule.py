from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.cases.schedule import MAX_COVER, BudgetConfig, Schedule
from sslwm.lineup.plan import MAX_BUDGET


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, MAX_BUDGET), st.floats(0, MAX_COVER), st.integers(8, 10_000), st.booleans())
def test_cover_never_takes_a_case_over_its_budget(budget, cover, samples, fresh):
    schedule = Schedule(BudgetConfig(budget, cover, fresh), samples, b"seed")
    assert schedule.plan.query_count <= schedule.query_count <= budget


def test_cover_never_shows_a_fresh_sample_clean():
    schedule = Schedule(BudgetConfig(2000, 0.5, fresh=True), 1010, b"seed")
    covered = {query.sample for query in schedule.add_cover(1, [])}
    assert covered
    assert covered.isdisjoint(range(schedule.plan.clean_count, schedule.plan.sample_count))
