"""Decide from a service's failures whether to retry, to wait or to stop the run."""

import logging
import math
import time
from http import HTTPStatus

from sslwm.constants import Sample
from sslwm.errors import SslwmError
from sslwm.suspects.path_proposals import UnparsableOutputError
from sslwm.suspects.services.request_errors import ErrorKind, RequestError

# Consecutive failures that stop the run if no request has succeeded and no failure was transient.
_MAX_INITIAL_FAILURES = 32
_MAX_INITIAL_FAILURES_BY_KIND = {ErrorKind.UNREACHABLE: 3, ErrorKind.AUTHENTICATION: 8, ErrorKind.QUOTA: 8}
# Consecutive failures after which requests pause for a health check.
_OPEN_THRESHOLD = 16
# Consecutive inputs recorded as failed, after which each further input gets one retry only.
_FAILED_INPUT_THRESHOLD = 16
# The run does not stop before this many consecutive attempts have failed, whatever `max_wait` is.
_MIN_ATTEMPTS = 5
# Limits `max_wait` while no request has succeeded and single inputs get only server errors, which a
# malformed request causes far more often than a cold start does.
MAX_INITIAL_SERVER_ERROR_SECONDS = 10.0
_LOG_INTERVAL_SECONDS = 30

_ACCOUNT_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN)
_CONFIGURATION_ERROR_KINDS = (ErrorKind.REDIRECT, ErrorKind.NOT_FOUND, ErrorKind.UNSUPPORTED_FORMAT)
_RESUME_ADVICE = "repeat the command to continue"
_logger = logging.getLogger(__name__)


class CircuitBreaker:
    """Tracks failures across all requests to the service at `url`, which must be redacted.

    `health_check_sample` is an input that the service has answered. It is resent to distinguish an outage
    from a failure of particular inputs. All times are values of `time.monotonic`.
    """

    def __init__(self, url: str, retries: int, max_wait: float) -> None:
        self._url = url
        self._retries = retries
        self._max_retry_after = max_wait
        self._max_wait = max_wait if retries else 0.0
        self.health_check_sample: Sample | None = None
        self.consecutive_failures = 0
        self._consecutive_failed_inputs = 0
        self._last_success_time = self._last_outage_time = self._last_log_time = -math.inf
        self._stall_start_time: float | None = None
        self._initial_transient_error: RequestError | None = None
        self._server_error_deadline = math.inf

    @property
    def has_health_check(self) -> bool:
        return self.health_check_sample is not None

    @property
    def is_open(self) -> bool:
        """Whether requests must pause until a health check succeeds."""
        return self.has_health_check and self.consecutive_failures >= _OPEN_THRESHOLD

    @property
    def is_starting(self) -> bool:
        """Whether the service has answered nothing yet, and has failed as it would in a cold start."""
        return not self.has_health_check and self._initial_transient_error is not None

    def has_success_since(self, timestamp: float) -> bool:
        """Return whether a request sent at or after `timestamp` has succeeded."""
        return self._last_success_time >= timestamp

    def has_outage_since(self, timestamp: float) -> bool:
        """Return whether the service as a whole has been seen to fail at or after `timestamp`."""
        return self._last_outage_time >= timestamp

    def get_retry_limit(self, error: RequestError) -> int:
        is_unlikely_to_help = error.is_permanent or self._consecutive_failed_inputs >= _FAILED_INPUT_THRESHOLD
        return min(self._retries, 1) if is_unlikely_to_help else self._retries

    def should_split_batch(self, error: RequestError) -> bool:
        """Return whether a batch that failed with `error` is split at once, as opposed to being resent."""
        return error.is_permanent or (error.kind is ErrorKind.SERVER_ERROR and not self.has_health_check)

    def should_wait_for_rate_limit(self, start_time: float) -> bool:
        """Return whether a request first sent at `start_time` is resent without counting as a retry."""
        is_input_specific = self._consecutive_failed_inputs >= _FAILED_INPUT_THRESHOLD
        return not is_input_specific and time.monotonic() - start_time < self._max_wait

    def record_success(self, sample: Sample, send_time: float) -> None:
        self.health_check_sample = sample
        self.consecutive_failures = 0
        self._server_error_deadline = math.inf
        self._last_success_time = max(self._last_success_time, send_time)

    def record_progress(self, failed_input_count: int) -> None:
        """Register a recorded reply, which restarts the wait of `max_wait`."""
        self._stall_start_time = None
        self._consecutive_failed_inputs = (
            self._consecutive_failed_inputs + failed_input_count if failed_input_count else 0
        )

    def record_failure(self, error: RequestError, batch_size: int) -> None:
        """Register a failed request. Raises SslwmError if the run must stop."""
        if error.status in _ACCOUNT_STATUSES or (error.retry_after or 0) > self._max_retry_after:
            raise self.build_error(error)
        # With a success status, the apparent error may be a class name, so it has to repeat.
        is_fatal = error.is_account_error or error.kind in _CONFIGURATION_ERROR_KINDS
        if is_fatal and not self.has_health_check and error.status != HTTPStatus.OK:
            raise self.build_error(error)
        if batch_size > 1 and self.should_split_batch(error):
            # The batch may only be too large, or hold one bad input.
            return
        self.consecutive_failures += 1
        if self._stall_start_time is None:
            self._stall_start_time = time.monotonic()
        if not self.has_health_check:
            self._record_initial_failure(error)
        elif error.kind is ErrorKind.RATE_LIMITED:
            self._log_waiting(error)

    def record_failed_health_check(self, error: RequestError, attempt_count: int) -> None:
        """Register the `attempt_count`-th failure of one health check. Raises SslwmError to stop the run."""
        self._last_outage_time = time.monotonic()
        if error.is_account_error:
            raise self.build_error(error)
        self._ensure_wait_remains(error, attempt_count)

    def build_error(self, error: RequestError) -> SslwmError:
        """Return the error that stops the run, with the remedy for `error`."""
        error_type = UnparsableOutputError if error.kind is ErrorKind.UNPARSABLE else SslwmError
        return error_type(f"Cannot use {self._url}: {error.cause}. {self._get_remedy(error)}.")

    def _record_initial_failure(self, error: RequestError) -> None:
        self._last_outage_time = time.monotonic()
        if error.kind is not ErrorKind.SERVER_ERROR:
            self._server_error_deadline = math.inf
        else:
            deadline = time.monotonic() + MAX_INITIAL_SERVER_ERROR_SECONDS
            self._server_error_deadline = min(self._server_error_deadline, deadline)
        if error.is_transient:
            self._initial_transient_error = error
        elif error.kind is not ErrorKind.UNREACHABLE and self._initial_transient_error:
            # The service has started, and now fails for another reason.
            self._initial_transient_error = None
            self.consecutive_failures = 1
        if self._initial_transient_error:
            self._ensure_wait_remains(self._initial_transient_error, self.consecutive_failures)
        elif self.consecutive_failures >= _MAX_INITIAL_FAILURES_BY_KIND.get(
            error.kind, _MAX_INITIAL_FAILURES
        ):
            raise self.build_error(error)

    def _get_remaining_wait(self) -> float:
        now = time.monotonic()
        return min((self._stall_start_time or now) + self._max_wait, self._server_error_deadline) - now

    def _ensure_wait_remains(self, error: RequestError, attempt_count: int) -> None:
        if attempt_count >= _MIN_ATTEMPTS and self._get_remaining_wait() <= 0:
            raise self.build_error(error)
        self._log_waiting(error)

    def _log_waiting(self, error: RequestError) -> None:
        remaining_wait = self._get_remaining_wait()
        is_due = time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS
        is_stalled = self.consecutive_failures >= _MIN_ATTEMPTS or error.retry_after
        if is_due and is_stalled and remaining_wait > 0:
            self._last_log_time = time.monotonic()
            _logger.warning(
                "Waiting for %s, up to %.0f s more (--max-wait): %s.", self._url, remaining_wait, error.cause
            )

    def _get_remedy(self, error: RequestError) -> str:
        match error.kind:
            case ErrorKind.AUTHENTICATION:
                return "Check the account, and the token: --token-env or --token-file, and --token-header"
            case ErrorKind.QUOTA:
                return f"Add credit to the account or raise its quota, then {_RESUME_ADVICE}"
            case _ if (error.retry_after or 0) > self._max_retry_after:
                return (
                    f"It asks for a wait of {error.retry_after:,.0f} s, over --max-wait "
                    f"{self._max_retry_after:g}; after that, {_RESUME_ADVICE}"
                )
            case ErrorKind.RATE_LIMITED:
                return f"Check the quota, lower --rate or raise --max-wait, then {_RESUME_ADVICE}"
            case _ if self.has_health_check:
                return f"It answered earlier; when it answers as before, {_RESUME_ADVICE}"
            case ErrorKind.REDIRECT:
                return "Redirects are not followed; if you trust that address, give it as the URL"
            case ErrorKind.TIMEOUT:
                return "Check that the service is up, and that --timeout and --max-wait are long enough"
            case ErrorKind.UNAVAILABLE:
                return f"Check the URL and --api, or raise --max-wait; when it is up, {_RESUME_ADVICE}"
            case ErrorKind.SERVER_ERROR:
                return (
                    "Check --api or --request, since a malformed request can cause this; `sslwm probe` shows "
                    f"one exchange. If the service was only starting, {_RESUME_ADVICE}"
                )
            case ErrorKind.UNREACHABLE | ErrorKind.NOT_FOUND:
                return "Check the URL, and that the service is up"
        return (
            "Check --api, or --request and --reply-path; `sslwm probe` shows one exchange and proposes a path"
        )
