"""The interface between a case and a suspect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from pydantic import JsonValue

from sslwm.constants import Sample
from sslwm.lineup.queries import Answer


@dataclass(frozen=True)
class Reply:
    """The final result of one call: one answer for each of the inputs at `positions`.

    `body` is a remote suspect's verbatim response. If every retry failed, the answers are None and `error`
    gives the cause.
    """

    positions: Sequence[int]
    answers: Sequence[Answer]
    body: str | None = None
    error: str | None = None


@runtime_checkable
class Suspect(Protocol):
    def settings(self) -> dict[str, JsonValue]:
        """Return everything that identifies the suspect and determines its answers, without credentials.

        A case stores the result, and continues only with a suspect whose settings are equal.
        """

    def ask(self, inputs: Sequence[Sample], record: Callable[[Reply], None]) -> None:
        """Answer every input once, and pass each reply to `record` as it arrives, never concurrently.

        `inputs` are in sending order and are stamped when indexed, so keep only those in flight.
        Raise SslwmError for a fault that a retry cannot fix; replies recorded until then are kept.
        """
