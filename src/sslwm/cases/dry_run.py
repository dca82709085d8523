"""The cost of a verification, estimated without sending or writing anything."""

from typing import NamedTuple

from sslwm.cases.schedule import BudgetConfig, Schedule, draw_samples
from sslwm.samples.source import Samples
from sslwm.suspects.protocol import Suspect
from sslwm.suspects.services.service import ServiceSuspect

_SEED = b"dry run"
_COST_DECIMALS = 10


class CostEstimate(NamedTuple):
    """`seconds` is a lower bound, or None if no rate limit applies. Retries are not counted."""

    queries: int
    cover_queries: int
    samples: int
    tries_every_trigger: bool
    seconds: float | None
    cost: float | None


def estimate_cost(
    suspect: Suspect, source: Samples, config: BudgetConfig, price: float | None
) -> CostEstimate:
    sample_count = len(draw_samples(source, config, _SEED))
    schedule = Schedule(config, sample_count, _SEED)
    query_count = schedule.query_count
    return CostEstimate(
        queries=query_count,
        cover_queries=query_count - schedule.plan.query_count,
        samples=sample_count,
        tries_every_trigger=schedule.plan.covers_pool,
        seconds=suspect.estimate_min_seconds(query_count) if isinstance(suspect, ServiceSuspect) else None,
        cost=None if price is None else round(price * query_count, _COST_DECIMALS),
    )
