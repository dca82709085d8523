"""Exceptions whose messages are shown to the user."""

import shlex

_MAX_QUOTED_LENGTH = 300


class SslwmError(Exception):
    """A failure that the user can fix. The message is one line: the cause, then the remedy."""

    @property
    def cause(self) -> str:
        """The message without its last sentence, for a caller that has another remedy."""
        return str(self).rpartition(". ")[0] or str(self).removesuffix(".")


class MissingExtraError(SslwmError):
    """`feature` needs the optional dependencies of `extra`.

    The message also lists them, since `pip install ".[extra]"` works only inside a clone.
    """

    def __init__(self, feature: str, extra: str) -> None:
        from importlib.metadata import requires

        requirements = (line.partition(";") for line in requires("sslwm") or ())
        libraries = [library for library, _, marker in requirements if extra in shlex.split(marker)]
        super().__init__(
            f'{feature} needs an extra. Install it: pip install ".[{extra}]" in a clone, '
            f"or else pip install {shlex.join(libraries)}"
        )


def describe_error(error: BaseException) -> str:
    """Return the type and the truncated message of `error` on one line, to quote in an SslwmError."""
    message = " ".join(str(error).split())[:_MAX_QUOTED_LENGTH]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
