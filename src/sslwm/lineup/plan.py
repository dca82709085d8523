"""The allocation of a query budget to clean queries and rounds of stamped queries."""

from dataclasses import dataclass
from math import isqrt
from typing import NamedTuple

from sslwm.constants import POOL_SIZE
from sslwm.errors import SslwmError

DEFAULT_BUDGET = 2100
MAX_BUDGET = 100_000
# Bounds the size of case.json, which lists every sample's digest.
MAX_FRESH_SAMPLES = 10_000
MIN_SAMPLES = 8
# A single probe cannot reveal a trigger that forces the label which the probe already has.
MIN_PROBES = 2


class Round(NamedTuple):
    """The `trigger_count` best-ranked triggers are each stamped on `probe_count` samples."""

    trigger_count: int
    probe_count: int

    @property
    def query_count(self) -> int:
        return self.trigger_count * self.probe_count


# The rounds of a budget of about 500. Other budgets scale the probe counts.
_REFERENCE_ROUNDS = (Round(POOL_SIZE, 1), Round(POOL_SIZE, 1), Round(64, 1), Round(48, 1), Round(32, 3))


@dataclass(frozen=True)
class Plan:
    """`clean_count` clean queries, then `rounds`. If `fresh`, each stamped query uses an unused sample."""

    clean_count: int
    rounds: tuple[Round, ...]
    fresh: bool = False

    @property
    def query_count(self) -> int:
        return self.clean_count + sum(round.query_count for round in self.rounds)

    @property
    def sample_count(self) -> int:
        return self.query_count if self.fresh else self.clean_count

    @property
    def min_probe_count(self) -> int:
        """The number of probes that every trigger gets, whatever its rank."""
        return sum(round.probe_count for round in self.rounds if round.trigger_count == POOL_SIZE)

    @property
    def covers_pool(self) -> bool:
        return self.min_probe_count >= MIN_PROBES


def validate_budget(budget: int) -> None:
    if not 1 <= budget <= MAX_BUDGET:
        raise SslwmError(f"The budget must be 1 to {MAX_BUDGET:,} queries, not {budget}.")


def get_sample_count(budget: int, fresh: bool = False) -> int:
    """Return the number of samples to draw for `budget` queries."""
    validate_budget(budget)
    return max(MIN_SAMPLES, min(budget, MAX_FRESH_SAMPLES) if fresh else isqrt(4 * budget))


def plan_queries(budget: int, sample_count: int, fresh: bool = False) -> Plan:
    """Return a plan of at most `budget` queries on at most `sample_count` samples."""
    if sample_count < MIN_SAMPLES:
        raise SslwmError(
            f"Verifying needs at least {MIN_SAMPLES} different samples and got {sample_count}. "
            "Give 200 or more if you can."
        )
    sample_count = min(sample_count, get_sample_count(budget, fresh))
    if fresh:
        budget = min(budget, sample_count)
    clean_count = min(get_sample_count(budget), sample_count, budget)
    remaining = budget - clean_count
    rounds: list[Round] = []
    for index, reference in enumerate(_REFERENCE_ROUNDS):
        scale = remaining / sum(later.query_count for later in _REFERENCE_ROUNDS[index:])
        probe_count = min(sample_count, max(1, round(scale * reference.probe_count)))
        if trigger_count := min(reference.trigger_count, remaining // probe_count):
            rounds.append(Round(trigger_count, probe_count))
            remaining -= trigger_count * probe_count
    return Plan(clean_count, tuple(rounds), fresh)
