"""The p-value of a live set's ranks, under the null hypothesis that the ranking is independent of it."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import comb

from sslwm.constants import POOL_SIZE

# The significance level of a detection.
THRESHOLD = 1e-6


def compute_rank_bound(ranks: Iterable[int], pool_size: int = POOL_SIZE) -> float:
    """Return q: a union bound, over j, on the probability that a random set has j members in the top r_j.

    `ranks` are the live triggers' 1-based ranks, and r_j is the j-th smallest.
    """
    ordered = sorted(ranks)
    live_size = len(ordered)
    return live_size * min(
        _compute_hypergeometric_tail(pool_size, live_size, rank, hit_count)
        for hit_count, rank in enumerate(ordered, start=1)
    )


def compute_copy_p_value(order: Sequence[int], live_set: Iterable[int], index: int) -> float:
    """Return the p-value of copy `index`, with the weighted Bonferroni factor (index + 1)(index + 2).

    The factors' reciprocals sum to under 1, so the minimum over all copies is also a valid p-value.
    """
    q = compute_rank_bound((order.index(trigger) + 1 for trigger in live_set), len(order))
    return min(1.0, (index + 1) * (index + 2) * q)


@cache
def _compute_hypergeometric_tail(pool_size: int, live_size: int, top_k: int, min_hits: int) -> float:
    subset_count = sum(
        comb(top_k, hits) * comb(pool_size - top_k, live_size - hits)
        for hits in range(min_hits, live_size + 1)
    )
    return subset_count / comb(pool_size, live_size)
