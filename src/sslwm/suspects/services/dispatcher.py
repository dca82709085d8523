"""Send the inputs of one round concurrently, with batching, retries and health checks."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace

from sslwm.constants import Sample
from sslwm.suspects.protocol import Reply
from sslwm.suspects.services.circuit_breaker import CircuitBreaker
from sslwm.suspects.services.rate_limiter import RateLimiter, compute_backoff
from sslwm.suspects.services.request_errors import ErrorKind, RequestError
from sslwm.suspects.services.transport import HttpSession, HttpTransport, ServiceResponse

MAX_QUERIES_IN_FLIGHT = 64


@dataclass
class DispatcherState:
    """The state that persists between rounds. `batch_size` shrinks if the service rejects large batches."""

    transport: HttpTransport
    rate_limiter: RateLimiter
    circuit_breaker: CircuitBreaker
    concurrency: int
    batch_size: int


async def dispatch_inputs(
    state: DispatcherState, inputs: Sequence[Sample], record: Callable[[Reply], None]
) -> None:
    """Pass one reply for every input to `record`, or raise SslwmError."""
    # Stamping and encoding run in a thread, so that they do not count towards other requests' timeouts.
    executor = ThreadPoolExecutor(1)
    try:
        async with state.transport.open_session() as session:
            await _BatchDispatcher(state, session, executor, inputs, record).run()
    finally:
        executor.shutdown(cancel_futures=True)


class _BatchDispatcher:
    """Records are final, so a failure is recorded only if the service answers other requests meanwhile."""

    def __init__(
        self,
        state: DispatcherState,
        session: HttpSession,
        executor: Executor,
        inputs: Sequence[Sample],
        record: Callable[[Reply], None],
    ) -> None:
        self._state = state
        self._circuit_breaker = state.circuit_breaker
        self._session = session
        self._executor = executor
        self._inputs = inputs
        self._record = record
        # Inputs that failed before any request succeeded, by position.
        self._deferred_errors: dict[int, RequestError] = {}
        self._request_semaphore = asyncio.Semaphore(state.concurrency)
        self._rate_limiter_lock = asyncio.Lock()
        self._health_check_lock = asyncio.Lock()

    async def run(self) -> None:
        await self._run_workers(iter(range(len(self._inputs))))
        if self._deferred_errors:
            if not self._circuit_breaker.has_health_check:
                raise self._circuit_breaker.build_error(self._deferred_errors.popitem()[1])
            await self._run_workers(iter(self._deferred_errors))

    async def _run_workers(self, unsent_positions: Iterator[int]) -> None:
        # There are more workers than concurrent requests, so that one's backoff does not delay the others.
        worker_count = max(self._state.concurrency, MAX_QUERIES_IN_FLIGHT // self._state.batch_size)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(worker_count):
                    group.create_task(self._run_worker(unsent_positions))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run_worker(self, unsent_positions: Iterator[int]) -> None:
        while positions := list(itertools.islice(unsent_positions, self._state.batch_size)):
            samples = await self._run_in_thread(self._load_samples, positions)
            await self._send_with_retries(positions, samples)

    async def _send_with_retries(self, positions: list[int], samples: list[Sample]) -> bool:
        """Send one batch until its answers or its failure are final. Returns whether it was answered."""
        breaker = self._circuit_breaker
        failure_count, start_time = 0, time.monotonic()
        while True:
            async with self._request_semaphore:
                if breaker.is_open:
                    await self._wait_until_healthy(time.monotonic())
                attempt_time = time.monotonic()
                result = await self._send_within_rate_limit(samples, start_time)
                if isinstance(result, RequestError) and result.is_account_error:
                    # This stops the run, unless the message was an echo of the input.
                    await self._wait_until_healthy(time.monotonic())
            if isinstance(result, ServiceResponse):
                breaker.record_progress(failed_input_count=0)
                self._record(Reply(positions, result.answers, result.body))
                return True
            may_be_one_input = len(positions) > 1 and result.is_application_error
            if breaker.is_starting and not result.is_permanent and not may_be_one_input:
                # The circuit breaker limits this wait, which does not count as retries.
                continue
            failure_count, failure_time = failure_count + 1, time.monotonic()
            if len(positions) > 1 and (breaker.should_split_batch(result) or failure_count > 1):
                return await self._send_halves(positions, samples, result)
            retry_limit = breaker.get_retry_limit(result)
            if failure_count <= retry_limit:
                await asyncio.sleep(compute_backoff(failure_count))
            if failure_count > retry_limit and not breaker.has_health_check:
                self._deferred_errors |= dict.fromkeys(positions, result)
                return False
            # The service must be healthy both before and after the last attempt.
            if failure_count >= retry_limit:
                async with self._request_semaphore:
                    await self._wait_until_healthy(failure_time)
            if failure_count > retry_limit and not breaker.has_outage_since(attempt_time):
                breaker.record_progress(failed_input_count=len(positions))
                self._record(Reply(positions, [None] * len(positions), result.body, result.cause))
                return False

    async def _send_halves(self, positions: list[int], samples: list[Sample], error: RequestError) -> bool:
        """Split a failed batch, since it may be too large or hold one bad input."""
        half_size = (len(positions) + 1) // 2
        halves = (slice(half_size), slice(half_size, None))
        is_answered = all([await self._send_with_retries(positions[half], samples[half]) for half in halves])
        if is_answered and error.kind is ErrorKind.REJECTED:
            self._state.batch_size = min(self._state.batch_size, half_size)
        return is_answered

    async def _send_within_rate_limit(
        self, samples: list[Sample], start_time: float
    ) -> ServiceResponse | RequestError:
        """Resend a rate-limited request without releasing the semaphore, so that others cannot starve it."""
        while True:
            result = await self._send_once(samples)
            is_rate_limited = isinstance(result, RequestError) and result.kind is ErrorKind.RATE_LIMITED
            if not (is_rate_limited and self._circuit_breaker.should_wait_for_rate_limit(start_time)):
                return result

    async def _send_once(self, samples: list[Sample]) -> ServiceResponse | RequestError:
        breaker, rate_limiter = self._circuit_breaker, self._state.rate_limiter
        await self._session.load_model_metadata()
        request = await self._run_in_thread(self._state.transport.build_request, samples)
        async with self._rate_limiter_lock:
            await rate_limiter.acquire(len(samples))
        send_time = time.monotonic()
        try:
            response = await self._session.send(request, samples)
        except RequestError as caught:
            # The copy has no traceback, whose frames would keep the whole response in memory.
            error = replace(caught)
            breaker.record_failure(error, len(samples))
            if error.retry_after:
                rate_limiter.delay_requests(error.retry_after)
            if error.kind is ErrorKind.RATE_LIMITED or breaker.is_starting:
                rate_limiter.delay_requests(compute_backoff(breaker.consecutive_failures))
            return error
        breaker.record_success(samples[0], send_time)
        return response

    async def _wait_until_healthy(self, timestamp: float) -> None:
        """Send health checks until a request sent after `timestamp` succeeds, or raise SslwmError."""
        breaker = self._circuit_breaker
        async with self._health_check_lock:
            for attempt_count in itertools.count(1):
                if breaker.health_check_sample is None or breaker.has_success_since(timestamp):
                    return
                result = await self._send_once([breaker.health_check_sample])
                if isinstance(result, RequestError):
                    breaker.record_failed_health_check(result, attempt_count)
                    await asyncio.sleep(compute_backoff(attempt_count))

    def _load_samples(self, positions: list[int]) -> list[Sample]:
        return [self._inputs[position] for position in positions]

    async def _run_in_thread[Argument, Result](
        self, function: Callable[[Argument], Result], argument: Argument
    ) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, argument)
