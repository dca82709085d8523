"""The timing of requests: rate limit, random pauses and exponential backoff."""

import asyncio
import random
import time

INITIAL_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 2.0
# Keeps the power of 2 from overflowing.
_MAX_BACKOFF_EXPONENT = 32
# A sleep ends slightly late. The next request may start this much earlier, which keeps the mean rate.
_MAX_CATCH_UP_SECONDS = 0.005


def compute_backoff(failure_count: int) -> float:
    """Return the delay in seconds after `failure_count` consecutive failures."""
    exponent = min(failure_count - 1, _MAX_BACKOFF_EXPONENT)
    return min(INITIAL_BACKOFF_SECONDS * 2.0**exponent, MAX_BACKOFF_SECONDS)


class RateLimiter:
    """Limits requests to `rate` queries per second, plus a uniform random pause of mean `pause` seconds."""

    def __init__(self, rate: float, pause: float) -> None:
        self._rate = rate
        self._pause = pause
        self._next_request_time = 0.0
        self._random = random.SystemRandom()

    def estimate_min_seconds(self, query_count: int, request_count: int) -> float:
        return query_count / self._rate + request_count * self._pause

    def delay_requests(self, seconds: float) -> None:
        """Let no request start within the next `seconds`."""
        self._next_request_time = max(self._next_request_time, time.monotonic() + seconds)

    async def acquire(self, query_count: int) -> None:
        """Wait until a request with `query_count` queries may start. Call from one task at a time."""
        while (delay := self._next_request_time - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        interval = query_count / self._rate + self._random.uniform(0, 2 * self._pause)
        start_time = max(self._next_request_time, time.monotonic() - _MAX_CATCH_UP_SECONDS)
        self._next_request_time = start_time + interval
