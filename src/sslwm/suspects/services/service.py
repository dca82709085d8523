"""A suspect that is an HTTP service."""

import asyncio
import math
import re
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
from pydantic import JsonValue

from sslwm.constants import Modality, Sample
from sslwm.errors import SslwmError
from sslwm.lineup.queries import Answer
from sslwm.suspects.options import LOOPBACK_RATE, REMOTE_RATE, SuspectOptions
from sslwm.suspects.path_proposals import PathProposal, find_reply_paths
from sslwm.suspects.predictions import ResponseParseError
from sslwm.suspects.protocol import Reply
from sslwm.suspects.services.circuit_breaker import CircuitBreaker
from sslwm.suspects.services.credentials import REDACTED, load_credentials, redact_endpoint
from sslwm.suspects.services.dispatcher import MAX_QUERIES_IN_FLIGHT, DispatcherState, dispatch_inputs
from sslwm.suspects.services.endpoint_factory import build_endpoint
from sslwm.suspects.services.rate_limiter import RateLimiter
from sslwm.suspects.services.request_errors import RequestError
from sslwm.suspects.services.responses import ResponseParser
from sslwm.suspects.services.templates import REPEAT_MARKER, supports_batches
from sslwm.suspects.services.transport import HttpTransport

_DEFAULT_BATCH_SIZE = 8
_DEFAULT_CONCURRENCY = 8
_MAX_PORT = 65_535


class Exchange(NamedTuple):
    """One request and its response, with credentials redacted. Either `answer` or `error` is set."""

    request_head: list[str]
    request_body: str
    reply: str | None
    answer: Answer
    error: SslwmError | None


class ServiceSuspect:
    """The service at the URL `address`. Constructing it sends no request.

    `samples` are the source of a reranker's default documents.
    """

    def __init__(
        self, address: str, modality: Modality, options: SuspectOptions, samples: Sequence[Sample]
    ) -> None:
        self._endpoint = build_endpoint(_parse_url(address), modality, options, samples)
        self._credentials = load_credentials(self._endpoint, options)
        self._transport = HttpTransport(self._endpoint, self._credentials, options)
        is_batched = supports_batches(self._endpoint.request)
        batch_size = options.batch_size or (_DEFAULT_BATCH_SIZE if is_batched else 1)
        if batch_size > 1 and not is_batched:
            raise SslwmError(
                f"--batch-size is {batch_size}, but a request holds one input. "
                f'Drop --batch-size, or put "{REPEAT_MARKER}" in a list of --request.'
            )
        default_rate = LOOPBACK_RATE if self._transport.is_loopback else REMOTE_RATE
        default_concurrency = max(1, min(_DEFAULT_CONCURRENCY, MAX_QUERIES_IN_FLIGHT // batch_size))
        self._state = DispatcherState(
            transport=self._transport,
            rate_limiter=RateLimiter(options.rate or default_rate, options.pause),
            circuit_breaker=CircuitBreaker(self._credentials.public_url, options.retries, options.max_wait),
            concurrency=options.concurrency or default_concurrency,
            batch_size=batch_size,
        )

    def settings(self) -> dict[str, JsonValue]:
        return redact_endpoint(self._endpoint, self._credentials.token).model_dump(mode="json")

    def get_credentials(self) -> bytes:
        """Return a canonical serialization of the values that `settings` omits, or `b""` if there is none."""
        return self._credentials.serialized

    def set_reference_response(self, body: str, count: int, sample: Sample | None = None) -> None:
        """Require later responses to have the schema of `body`, a recorded response to `count` inputs.

        `sample` is one of those inputs. It serves as the health check until another request succeeds.
        """
        try:
            self._transport.set_reference_response(body, count)
        except ResponseParseError as error:
            raise SslwmError(f"A recorded reply cannot be read: {error}. Start a new case.") from None
        if sample is not None:
            self._state.circuit_breaker.health_check_sample = sample

    def ask(self, inputs: Sequence[Sample], record: Callable[[Reply], None]) -> None:
        _run_coroutine(dispatch_inputs(self._state, inputs, record))

    def estimate_min_seconds(self, query_count: int) -> float:
        """Return the time that the rate limit and the pauses require for `query_count` queries."""
        request_count = math.ceil(query_count / self._state.batch_size)
        return self._state.rate_limiter.estimate_min_seconds(query_count, request_count)

    def probe(self, sample: Sample) -> Exchange:
        """Send one input once, with no retry. The response must have the schema of earlier responses."""
        return _run_coroutine(self._send_probe(sample))

    def propose_reply_paths(self, samples: Sequence[Sample]) -> list[PathProposal]:
        def fetch_document(sample: Sample) -> Any:
            return ResponseParser(self._endpoint).decode_document(_run_coroutine(self._fetch_body(sample)), 1)

        def parse_document(document: Any, reply_path: str) -> Answer:
            endpoint = self._endpoint.model_copy(update={"reply_path": reply_path})
            return ResponseParser(endpoint).parse_document(document, 1).answers[0]

        is_batch = supports_batches(self._endpoint.request)
        try:
            return find_reply_paths(samples, fetch_document, parse_document, is_batch=is_batch)
        except RequestError, ResponseParseError:
            # No path helps with a failed request, or with a body that is not JSON.
            return []

    async def _fetch_body(self, sample: Sample) -> str:
        async with self._transport.open_session() as session:
            _, body = await session.fetch_result(self._transport.build_request([sample]))
        return body

    async def _send_probe(self, sample: Sample) -> Exchange:
        async with self._transport.open_session() as session:
            await session.load_model_metadata()
            request = self._transport.build_request([sample])
            head, body = self._format_request_head(request), self._format_request_body(sample)
            try:
                response = await session.send(request, [sample])
            except RequestError as error:
                return Exchange(head, body, error.body, None, self._state.circuit_breaker.build_error(error))
        return Exchange(head, body, response.body, response.answers[0], None)

    def _format_request_head(self, request: httpx.Request) -> list[str]:
        headers = dict(request.headers) | {name.lower(): REDACTED for name in self._credentials.headers}
        return [f"POST {self._credentials.public_url}", *(f"{name}: {headers[name]}" for name in headers)]

    def _format_request_body(self, sample: Sample) -> str:
        content = self._transport.build_request([sample], redact_body=True).content
        try:
            return self._credentials.redact(content.decode())
        except UnicodeDecodeError:
            return f"({len(content):,} bytes that hold the image)"


def _parse_url(address: str) -> httpx.URL:
    # The address is not quoted, since it may hold a password.
    error = SslwmError("The suspect's URL is not valid. Give one like https://host/path.")
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        raise error from None
    is_valid_host = re.fullmatch(r"[\w.:-]+", url.host) and 0 <= (url.port or 0) <= _MAX_PORT
    if url.scheme not in ("http", "https") or not is_valid_host:
        raise error
    return url


def _run_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run `coroutine` in another thread, since this one may have an event loop. Ctrl-C cancels it."""
    task_future: Future[asyncio.Task[Result]] = Future()

    async def run_task() -> Result:
        task_future.set_result(task := asyncio.create_task(coroutine))
        return await task

    with ThreadPoolExecutor(1) as executor:
        result_future = executor.submit(asyncio.run, run_task())
        try:
            return result_future.result()
        finally:
            task = task_future.result()
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
