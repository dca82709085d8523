"""Recognize error messages by their text, for services whose HTTP status does not give the cause.

Every pattern needs several words or a vendor's error code, so that a class named `error` or `timeout` is
not matched.
"""

import re


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    """Compile a case-insensitive pattern in which a space also matches an underscore or a hyphen."""
    return re.compile("|".join(patterns).replace(" ", "[ _-]"), re.IGNORECASE)


_CREDENTIAL = r"(api ?key|(access|api|auth\w{0,10}|bearer) token|credentials|authorization header)"
AUTHENTICATION_MESSAGE = _compile_alternatives(
    # TorchServe, with status 400.
    r"InvalidKeyException",
    rf"(missing|invalid|incorrect|expired|no) {_CREDENTIAL}",
    # Includes API_KEY_INVALID, which Google's APIs send with status 400.
    rf"{_CREDENTIAL} (is |has )?(missing|invalid|required|expired|not valid)",
    r"(missing|expired) token|token (is |has )?(missing|required|expired)|\"invalid token\.?\"",
    r"not authenticated|(authentication|authorization) (failed|required)|401 unauthorized",
    # FastAPI's validation error for a required header, with status 422.
    r'"header",\s?"(authorization|[\w-]{0,40}(key|token))"',
)
# "Exceeded your current quota" is not listed: Gemini sends it for a per-minute rate limit too.
QUOTA_MESSAGE = _compile_alternatives(
    # Includes insufficient_quota, which OpenAI sends with status 429.
    r"insufficient (quota|credits)",
    r"billing (hard limit|not active)|credit balance is too low|out of credits|payment required",
    r"exceeded (\w{1,10} ){0,2}monthly|monthly (\w{1,10} )?(quota|limit) (exceeded|reached)",
)
UNAVAILABLE_MESSAGE = _compile_alternatives(
    r"rate ?limit(ed| (has been |was )?(exceeded|reached|hit))|too many requests|slow down[.!]?$",
    r"(quota|limit) exceeded|exceeded (\w{1,10} ){0,2}(quota|rate ?limit)",
    r"(try again|retry) (later|in \d|after \d)|please (wait|retry|try again)",
    r"(service|server|model|temporarily) (is )?(currently |still |temporarily )?"
    r"(unavailable|busy|overloaded|loading|not ready|not loaded|starting)",
    r"warming up|under maintenance|bad gateway|gateway time ?out|request timed out",
)
SERVER_ERROR_MESSAGE = _compile_alternatives(r"internal (server )?error")
_GENERIC_ERROR_MESSAGE = _compile_alternatives(
    r"^\w{0,40}(error|exception): \S|^traceback \(|an error (has )?occurred|something went wrong",
    r"^\s{0,9}(<!doctype|<html)",
)


def is_error_message(text: str) -> bool:
    """Return whether `text`, which a suspect gave as a label without a score, is an error message."""
    patterns = (
        AUTHENTICATION_MESSAGE,
        QUOTA_MESSAGE,
        UNAVAILABLE_MESSAGE,
        SERVER_ERROR_MESSAGE,
        _GENERIC_ERROR_MESSAGE,
    )
    return any(pattern.search(text) for pattern in patterns)
