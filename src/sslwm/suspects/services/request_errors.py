"""The error of a failed request, and its classification from the HTTP response."""

import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

import httpx

from sslwm.suspects.predictions import ResponseParseError, get_reported_status
from sslwm.suspects.services.error_messages import (
    AUTHENTICATION_MESSAGE,
    QUOTA_MESSAGE,
    SERVER_ERROR_MESSAGE,
    UNAVAILABLE_MESSAGE,
)
from sslwm.suspects.services.responses import AmbiguousBatchError, parse_json

MAX_ERROR_BODY_LENGTH = 10_000
_MAX_QUOTED_LENGTH = 200
_MILLISECONDS_PER_SECOND = 1000


class ErrorKind(Enum):
    AUTHENTICATION = auto()
    QUOTA = auto()
    RATE_LIMITED = auto()
    # A status such as 502 or 503, a reset connection, or a message such as "the model is loading".
    UNAVAILABLE = auto()
    # The application received the request and failed. Both an outage and a malformed request can cause this.
    SERVER_ERROR = auto()
    TIMEOUT = auto()
    # No connection could be opened.
    UNREACHABLE = auto()
    REDIRECT = auto()
    NOT_FOUND = auto()
    UNSUPPORTED_FORMAT = auto()
    # The service refused this request, or its response to this request cannot be used.
    REJECTED = auto()
    UNPARSABLE = auto()


_KINDS_BY_STATUS: dict[int, ErrorKind] = {
    HTTPStatus.UNAUTHORIZED: ErrorKind.AUTHENTICATION,
    HTTPStatus.PAYMENT_REQUIRED: ErrorKind.QUOTA,
    HTTPStatus.FORBIDDEN: ErrorKind.AUTHENTICATION,
    HTTPStatus.NOT_FOUND: ErrorKind.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED: ErrorKind.NOT_FOUND,
    HTTPStatus.NOT_ACCEPTABLE: ErrorKind.UNSUPPORTED_FORMAT,
    HTTPStatus.REQUEST_TIMEOUT: ErrorKind.UNAVAILABLE,
    HTTPStatus.CONFLICT: ErrorKind.SERVER_ERROR,
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE: ErrorKind.UNSUPPORTED_FORMAT,
    # TEI's status for a backend error, such as a request to /rerank for an embedding model.
    HTTPStatus.FAILED_DEPENDENCY: ErrorKind.SERVER_ERROR,
    HTTPStatus.TOO_EARLY: ErrorKind.UNAVAILABLE,
    HTTPStatus.TOO_MANY_REQUESTS: ErrorKind.RATE_LIMITED,
    HTTPStatus.INTERNAL_SERVER_ERROR: ErrorKind.SERVER_ERROR,
    HTTPStatus.NOT_IMPLEMENTED: ErrorKind.NOT_FOUND,
}


@dataclass
class RequestError(Exception):
    """A request that returned no answers.

    `cause` is a clause for error messages. `status` is the HTTP status, if a response arrived.
    `retry_after` is the delay in seconds that the service asked for.
    """

    kind: ErrorKind
    cause: str
    body: str | None = None
    status: int | None = None
    retry_after: float | None = None

    @property
    def is_account_error(self) -> bool:
        return self.kind in (ErrorKind.AUTHENTICATION, ErrorKind.QUOTA)

    @property
    def is_application_error(self) -> bool:
        """Whether the application handled the request, so that one input of a batch may be the cause."""
        return self.kind is ErrorKind.SERVER_ERROR or self.status == HTTPStatus.OK

    @property
    def is_transient(self) -> bool:
        """Whether the error may come from a cold start or an overload, which ends without any action."""
        return self.kind in (
            ErrorKind.RATE_LIMITED,
            ErrorKind.UNAVAILABLE,
            ErrorKind.SERVER_ERROR,
            ErrorKind.TIMEOUT,
        )

    @property
    def is_permanent(self) -> bool:
        """Whether the same request is expected to fail again."""
        return not self.is_transient and self.kind not in (ErrorKind.UNREACHABLE, ErrorKind.UNPARSABLE)


def build_status_error(response: httpx.Response, body: str, location: str | None) -> RequestError:
    """Return the error for a status of 300 or more. `body` and `location` must be redacted."""
    status, body = response.status_code, body[:MAX_ERROR_BODY_LENGTH]
    kind = _classify_status(status)
    if response.is_client_error:
        kind = _classify_account_message(body) or kind
    retry_after = _parse_retry_after(response.headers, _parse_fields(body))
    cause = f"it answered HTTP {status} {(location or body)[:_MAX_QUOTED_LENGTH]!r}"
    return RequestError(_refine_server_error(kind, body, retry_after), cause, body, status, retry_after)


def build_parse_error(error: ResponseParseError, body: str, headers: httpx.Headers) -> RequestError:
    """Return the error for a success status with no usable answers. `body` must be redacted."""
    body = body[:MAX_ERROR_BODY_LENGTH]
    fields = _parse_fields(body)
    if isinstance(error, AmbiguousBatchError):
        kind = ErrorKind.REJECTED
    elif account_kind := _classify_account_message(body):
        kind = account_kind
    elif reported_status := get_reported_status(fields):
        kind = _classify_status(reported_status)
    elif UNAVAILABLE_MESSAGE.search(body):
        kind = ErrorKind.UNAVAILABLE
    else:
        kind = ErrorKind.SERVER_ERROR if SERVER_ERROR_MESSAGE.search(body) else ErrorKind.UNPARSABLE
    retry_after = _parse_retry_after(headers, fields)
    cause = f"its reply {body[:_MAX_QUOTED_LENGTH]!r} cannot be read: {error}"
    return RequestError(
        _refine_server_error(kind, body, retry_after), cause, body, HTTPStatus.OK, retry_after
    )


def _refine_server_error(kind: ErrorKind, body: str, retry_after: float | None) -> ErrorKind:
    """Return UNAVAILABLE for a SERVER_ERROR whose response says that it is temporary, and else `kind`."""
    is_temporary = retry_after is not None or UNAVAILABLE_MESSAGE.search(body)
    return ErrorKind.UNAVAILABLE if kind is ErrorKind.SERVER_ERROR and is_temporary else kind


def _classify_status(status: int) -> ErrorKind:
    if status in _KINDS_BY_STATUS:
        return _KINDS_BY_STATUS[status]
    if status < HTTPStatus.BAD_REQUEST:
        return ErrorKind.REDIRECT
    return ErrorKind.REJECTED if status < HTTPStatus.INTERNAL_SERVER_ERROR else ErrorKind.UNAVAILABLE


def _classify_account_message(body: str) -> ErrorKind | None:
    if QUOTA_MESSAGE.search(body):
        return ErrorKind.QUOTA
    return ErrorKind.AUTHENTICATION if AUTHENTICATION_MESSAGE.search(body) else None


def _parse_fields(body: str) -> dict[str, Any]:
    """Return the fields of a JSON error object, including those nested in its field `error`."""
    with suppress(ResponseParseError):
        if isinstance(fields := parse_json(body), dict):
            return fields | fields["error"] if isinstance(fields.get("error"), dict) else fields
    return {}


def _parse_retry_after(headers: httpx.Headers, fields: dict[str, Any]) -> float | None:
    """Return the delay in seconds that the headers, or else the body's fields, ask for."""
    value = headers.get("retry-after") or str(fields.get("retry_after", fields.get("retryAfter", "")))
    with suppress(ValueError):
        if "retry-after-ms" in headers:
            return float(headers["retry-after-ms"]) / _MILLISECONDS_PER_SECOND
        return float(value)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return None
