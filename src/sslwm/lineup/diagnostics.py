"""The reasons for an inconclusive verdict, and their remedies. `lineup.checks` finds the reasons."""

from enum import StrEnum
from typing import NamedTuple


class ReasonCode(StrEnum):
    """The cause of an inconclusive verdict."""

    BUDGET = "budget"
    FAILURES = "failures"
    ECHO = "echo"
    UNIQUE_ANSWERS = "unique_answers"
    NUMBER_IN_LABEL = "number_in_label"
    QUANTITY = "quantity"
    DRIFT = "drift"
    # Only `probe` repeats a query.
    INCONSISTENT = "inconsistent"
    INTERMITTENT = "intermittent"
    UNEXPECTED_ANSWER = "unexpected_answer"
    INSENSITIVE = "insensitive"
    DOMINANT_ANSWER = "dominant_answer"
    WEAK_EVIDENCE = "weak_evidence"


_SELECT_ANSWER = "Point --reply-path at a field that holds only the prediction, such as a label or an id"
_AVOID_OUTAGE = "Lower --rate, or wait until the service is stable"
REMEDIES = {
    ReasonCode.BUDGET: "Raise --budget, lower --cover, or give more samples",
    ReasonCode.FAILURES: "Check the suspect with `sslwm probe`, and --answer if its answers are numbers",
    ReasonCode.ECHO: _SELECT_ANSWER,
    ReasonCode.UNIQUE_ANSWERS: _SELECT_ANSWER,
    ReasonCode.QUANTITY: "Use --answer vector, which compares numbers by their distance",
    ReasonCode.NUMBER_IN_LABEL: f"{_SELECT_ANSWER}, or verify a function that removes the number",
    ReasonCode.INCONSISTENT: f"{_SELECT_ANSWER}; if batches come back in another order, use --batch-size 1",
    ReasonCode.DRIFT: _AVOID_OUTAGE,
    ReasonCode.INTERMITTENT: _AVOID_OUTAGE,
    ReasonCode.UNEXPECTED_ANSWER: "If the suspect blocks known triggers, have an arbiter use --reserve",
    ReasonCode.INSENSITIVE: "Use --fresh with samples that the suspect has not seen, which rules out a cache",
    ReasonCode.DOMINANT_ANSWER: "Give samples to which the suspect gives different answers",
    ReasonCode.WEAK_EVIDENCE: "Raise --budget",
}


class Diagnostic(NamedTuple):
    """`message` is a clause that completes "The test is inconclusive because"."""

    code: ReasonCode
    message: str
