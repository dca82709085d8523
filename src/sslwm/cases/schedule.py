"""The allocation of a case's budget between the line-up's queries and clean cover traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from sslwm.constants import Sample
from sslwm.errors import SslwmError
from sslwm.lineup.plan import DEFAULT_BUDGET, get_sample_count, plan_queries, validate_budget
from sslwm.lineup.queries import Query
from sslwm.prng import HmacPrng

if TYPE_CHECKING:
    from sslwm.samples.source import Samples

MAX_COVER = 0.9
# Further cover queries repeat samples, which keeps a case of images small.
_MAX_COVER_SAMPLES = 500
# The short side of images, in pixels, when each query has its own sample and all are stored.
_FRESH_IMAGE_SIZE = 256
# `cover` is rounded to this denominator, so that no count depends on floating-point rounding.
_COVER_RESOLUTION = 1000


@dataclass(frozen=True)
class BudgetConfig:
    """`budget` caps all queries, and `cover` is the fraction of each stamped round that is clean."""

    budget: int = DEFAULT_BUDGET
    cover: float = 0.0
    fresh: bool = False

    def __post_init__(self) -> None:
        validate_budget(self.budget)
        if not 0 <= self.cover <= MAX_COVER:
            raise SslwmError(f"Cover is a fraction of the queries, from 0 to {MAX_COVER}, not {self.cover}.")

    @property
    def cover_fraction(self) -> Fraction:
        return Fraction(round(self.cover * _COVER_RESOLUTION), _COVER_RESOLUTION)

    @property
    def lineup_budget(self) -> int:
        return max(1, int(self.budget * (1 - self.cover_fraction)))


def draw_samples(source: Samples, config: BudgetConfig, seed: bytes) -> list[Sample]:
    cover_count = min(config.budget - config.lineup_budget, _MAX_COVER_SAMPLES)
    sample_count = get_sample_count(config.lineup_budget, config.fresh) + cover_count
    if config.fresh:
        return source.draw(sample_count, seed, max_side=_FRESH_IMAGE_SIZE)
    return source.draw(sample_count, seed)


class Schedule:
    """The line-up's plan and the cover queries of each round. Round 0 holds the clean queries."""

    def __init__(self, config: BudgetConfig, sample_count: int, seed: bytes) -> None:
        self.plan = plan_queries(config.lineup_budget, sample_count, config.fresh)
        self.seed = seed
        # Excludes the line-up's fresh samples, whose clean answers a cache would then return again.
        self._cover_samples = [*range(self.plan.sample_count, sample_count), *range(self.plan.clean_count)]
        cover_ratio = config.cover_fraction / (1 - config.cover_fraction)
        self._cover_counts = [0, *(int(round.query_count * cover_ratio) for round in self.plan.rounds)]
        self.query_count = self.plan.query_count + sum(self._cover_counts)

    def add_cover(self, round_index: int, queries: Sequence[Query]) -> list[Query]:
        """Return the round in sending order. Cover starts with the samples that the line-up does not use."""
        if not self._cover_counts[round_index]:
            return list(queries)
        start, samples = sum(self._cover_counts[:round_index]), self._cover_samples
        indices = range(start, start + self._cover_counts[round_index])
        cover = (Query(samples[index % len(samples)]) for index in indices)
        return HmacPrng(self.seed, f"cover/{round_index}").shuffle_items([*queries, *cover])
