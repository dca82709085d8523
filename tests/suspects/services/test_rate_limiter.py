import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from sslwm.suspects.services import rate_limiter


@pytest.fixture
def get_start_times(monkeypatch):
    """Return the start times of 200 requests, on a fake clock that advances only during sleep."""
    clock = SimpleNamespace(now=1000.0)

    async def sleep(seconds):
        clock.now += seconds + 0.001

    monkeypatch.setattr(rate_limiter, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(rate_limiter, "asyncio", SimpleNamespace(sleep=sleep))

    async def acquire_all(limiter, query_count):
        return [await limiter.acquire(query_count) or clock.now - 1000 for _ in range(200)]

    return lambda limiter, query_count=1: asyncio.run(acquire_all(limiter, query_count))


def test_the_rate_counts_queries_and_survives_late_wakeups(get_start_times):
    assert get_start_times(rate_limiter.RateLimiter(400, 0), query_count=4)[-1] == pytest.approx(
        1.99, abs=0.01
    )


def test_a_delay_is_not_followed_by_a_burst(get_start_times):
    limiter = rate_limiter.RateLimiter(10, 0)
    limiter.delay_requests(7)
    assert get_start_times(limiter)[:3] == pytest.approx([7, 7.1, 7.2], abs=0.01)


def test_pauses_vary_around_their_mean(get_start_times):
    intervals = [
        after - before for before, after in pairwise(get_start_times(rate_limiter.RateLimiter(1e9, 2)))
    ]
    assert min(intervals) < 1 and max(intervals) > 3
    assert sum(intervals) / len(intervals) == pytest.approx(2, abs=0.5)
