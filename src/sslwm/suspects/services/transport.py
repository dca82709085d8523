"""Send one HTTP request to a service, with a timeout and a limit on the size of the response."""

import asyncio
import ipaddress
import logging
import re
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, NamedTuple

import httpx

from sslwm.constants import Sample
from sslwm.errors import describe_error
from sslwm.lineup.queries import Answer
from sslwm.suspects.options import SuspectOptions
from sslwm.suspects.predictions import ResponseParseError
from sslwm.suspects.services.credentials import REDACTED, Credentials, redact_endpoint
from sslwm.suspects.services.endpoint import Endpoint
from sslwm.suspects.services.presets import apply_model_metadata
from sslwm.suspects.services.request_errors import (
    ErrorKind,
    RequestError,
    build_parse_error,
    build_status_error,
)
from sslwm.suspects.services.responses import ResponseParser, parse_json
from sslwm.suspects.services.templates import render_request
from sslwm.suspects.services.validation import ResponseValidator

MAX_RESPONSE_BYTES = 16 * 2**20
# Selects the gzip container.
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_GRADIO_EVENT_ID = re.compile(r"[\w-]{1,100}")


class ServiceResponse(NamedTuple):
    """A redacted response body, and its answers in input order."""

    body: str
    answers: list[Answer]


class HttpTransport:
    """Builds the requests to one endpoint and parses their responses. Its state persists between sessions."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials, options: SuspectOptions) -> None:
        self.endpoint = endpoint
        self.credentials = credentials
        self.timeout = options.timeout
        self.needs_model_metadata = endpoint.api == "v2" and options.request is None
        self._has_input_name = options.input_name is not None
        self._validator = ResponseValidator()
        self.headers = {
            # One media type only: Hugging Face's inference toolkit looks the whole value up in a table.
            "Accept": "*/*" if endpoint.accepts_plain_text and endpoint.api != "hf" else "application/json",
            # No other encoding could be decompressed within the size limit.
            "Accept-Encoding": "gzip",
            "User-Agent": f"python-httpx/{httpx.__version__}",
            **credentials.headers,
        }

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.credentials.url.host).is_loopback
        return self.credentials.url.host == "localhost"

    def build_request(self, samples: Sequence[Sample], *, redact_body: bool = False) -> httpx.Request:
        """Return the request for `samples`. With `redact_body`, its body holds no credentials."""
        if redact_body:
            arguments = render_request(redact_endpoint(self.endpoint), samples, REDACTED)
        else:
            arguments = render_request(self.endpoint, samples, self.credentials.token)
        headers = self.headers | arguments.pop("headers", {})
        request = httpx.Request("POST", self.credentials.url, headers=headers, **arguments)
        request.read()
        return request

    def parse_response(self, body: str, samples: Sequence[Sample]) -> list[Answer]:
        """Return the answers to `samples`. Raises ResponseParseError, also for a changed schema."""
        response = ResponseParser(self.endpoint).parse(body, len(samples))
        self._validator.validate(response, samples)
        return response.answers

    def set_reference_response(self, body: str, count: int) -> None:
        """Require the schema of `body`, an accepted response to `count` inputs. Raises ResponseParseError."""
        self._validator.set_reference(ResponseParser(self.endpoint).parse(body, count))

    def set_model_metadata(self, metadata: Any) -> None:
        """Adapt later requests to the Open Inference Protocol's model `metadata`, which may be None."""
        self.endpoint = apply_model_metadata(self.endpoint, metadata, keep_names=self._has_input_name)
        self.needs_model_metadata = False

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[HttpSession]:
        """Open a connection pool. It follows no redirects, so it reaches only the named host."""
        logger = logging.getLogger("httpx")
        logger.addFilter(self._redact_log_record)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        try:
            async with httpx.AsyncClient(
                timeout=None, limits=limits, trust_env=not self.is_loopback
            ) as client:
                yield HttpSession(self, client)
        finally:
            logger.removeFilter(self._redact_log_record)

    def _redact_log_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.credentials.redact(record.getMessage()), None
        return True


class HttpSession:
    """The connections of a transport within one event loop."""

    def __init__(self, transport: HttpTransport, client: httpx.AsyncClient) -> None:
        self._transport = transport
        self._credentials = transport.credentials
        self._client = client
        self._metadata_lock = asyncio.Lock()

    async def load_model_metadata(self) -> None:
        """Fetch the model's metadata if requests depend on it. The next call retries a transient error."""
        async with self._metadata_lock:
            if not self._transport.needs_model_metadata:
                return
            path = self._credentials.url.path.rstrip("/").removesuffix("/infer")
            try:
                async with self._enforce_timeout():
                    _, body = await self._fetch(self._build_get_request(path, "application/json"))
                self._transport.set_model_metadata(parse_json(body))
            except (RequestError, ResponseParseError) as error:
                if isinstance(error, ResponseParseError) or error.is_permanent:
                    self._transport.set_model_metadata(None)

    async def send(self, request: httpx.Request, samples: Sequence[Sample]) -> ServiceResponse:
        """Send the request for `samples`. Raises RequestError."""
        headers, body = await self.fetch_result(request)
        try:
            answers = self._transport.parse_response(body, samples)
        except ResponseParseError as error:
            raise build_parse_error(error, body, headers) from None
        self._transport.needs_model_metadata = False
        return ServiceResponse(body, answers)

    async def fetch_result(self, request: httpx.Request) -> tuple[httpx.Headers, str]:
        """Return the headers and the redacted body that holds the answers. Raises RequestError."""
        async with self._enforce_timeout():
            headers, body = await self._fetch(request)
            if self._transport.endpoint.api != "gradio":
                return headers, body
            try:
                return await self._fetch(self._build_gradio_result_request(body))
            except ResponseParseError as error:
                raise build_parse_error(error, body, headers) from None

    @asynccontextmanager
    async def _enforce_timeout(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._transport.timeout):
                yield
        except TimeoutError:
            cause = f"no complete reply arrived within {self._transport.timeout:g} s"
            raise RequestError(ErrorKind.TIMEOUT, cause) from None

    async def _fetch(self, request: httpx.Request) -> tuple[httpx.Headers, str]:
        """Return the headers and the redacted body of a successful response. Raises RequestError."""
        try:
            async with aclosing(await self._client.send(request, stream=True)) as response:
                content = await _read_content(response)
        except (httpx.HTTPError, httpx.InvalidURL, zlib.error) as error:
            error.args = (self._credentials.redact(str(error)),)
            is_unreachable = isinstance(error, httpx.ConnectError | httpx.ProxyError)
            kind = ErrorKind.UNREACHABLE if is_unreachable else ErrorKind.UNAVAILABLE
            raise RequestError(kind, f"the connection failed ({describe_error(error)})") from None
        body = self._credentials.redact(content.decode(errors="replace"))
        if response.is_success:
            return response.headers, body
        location = None
        if response.has_redirect_location:
            # The query may hold credentials that the service issued.
            location = self._credentials.redact(response.headers["location"]).partition("?")[0]
        raise build_status_error(response, body, location)

    def _build_gradio_result_request(self, body: str) -> httpx.Request:
        match parse_json(body):
            case {"event_id": str(event_id)} if _GRADIO_EVENT_ID.fullmatch(event_id):
                path = f"{self._credentials.url.path.rstrip('/')}/{event_id}"
                return self._build_get_request(path, "text/event-stream")
        raise ResponseParseError("it has no event_id")

    def _build_get_request(self, path: str, media_type: str) -> httpx.Request:
        headers = self._transport.headers | {"Accept": media_type}
        return httpx.Request("GET", self._credentials.url.copy_with(path=path), headers=headers)


async def _read_content(response: httpx.Response) -> bytes:
    """Read and decompress the body. Raises RequestError once it exceeds MAX_RESPONSE_BYTES."""
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > MAX_RESPONSE_BYTES:
            break
    else:
        if response.headers.get("content-encoding") == "gzip":
            content[:] = zlib.decompressobj(_GZIP_WBITS).decompress(content, MAX_RESPONSE_BYTES + 1)
    if len(content) > MAX_RESPONSE_BYTES:
        raise RequestError(ErrorKind.REJECTED, f"its reply is over the limit of {MAX_RESPONSE_BYTES:,} bytes")
    return bytes(content)
