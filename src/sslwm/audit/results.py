"""The schema of audit.json."""

from typing import Final, Literal

from pydantic import BaseModel, FiniteFloat, computed_field

from sslwm.audit.detectors.results import DetectorResult
from sslwm.audit.settings import AuditSettings
from sslwm.cases.schema import Outcome
from sslwm.constants import Modality

# Version 1 has the same fields, but its model digests omit the options with which a checkpoint was loaded.
FORMAT_VERSION: Final = 2


class DetectedCopy(BaseModel):
    index: int
    licensee: str | None
    p_value: FiniteFloat


class Evidence(BaseModel):
    """The stored fields of a Verdict. `copies` are the detected copies, smallest p-value first."""

    outcome: Outcome
    p_value: FiniteFloat
    queries: int
    copies: list[DetectedCopy]
    reason: str | None


class Dispute(BaseModel):
    """The verdicts under the thief's key, after an attack that embeds a second watermark."""

    on_thief_model: Evidence
    on_owner_model: Evidence


class AttackResult(Evidence):
    """An attack's test accuracy, and the verdict on it under the owner's key.

    `accuracy_drop` is the baseline's accuracy minus `accuracy`, and `drop_error` is its paired standard error
    over the test inputs. All three are fractions.
    """

    name: str
    summary: str
    detail: str
    accuracy: FiniteFloat
    accuracy_drop: FiniteFloat
    drop_error: FiniteFloat
    cpu_seconds: FiniteFloat
    dispute: Dispute | None = None


class SkippedStep(BaseModel):
    name: str
    reason: str


class TaskSummary(BaseModel):
    """`classes`, `train` and `test` are counts."""

    name: str
    modality: Modality
    classes: int
    train: int
    test: int


class Audit(BaseModel):
    """The results so far. `baseline` is the most accurate classifier that no attack has modified."""

    format: Literal["sslwm-audit"] = "sslwm-audit"
    version: Literal[1, 2] = FORMAT_VERSION
    model: str
    task: TaskSummary
    settings: AuditSettings
    baseline: AttackResult | None = None
    attacks: list[AttackResult] = []
    skipped: list[SkippedStep] = []
    detectors: list[DetectorResult] = []

    @property
    def removals(self) -> list[AttackResult]:
        """The attacks that leave the owner without proof, smallest accuracy drop first.

        An inconclusive verdict proves nothing, so it counts.
        """
        removals = [attack for attack in self.attacks if attack.outcome != "detected"]
        return sorted(removals, key=lambda attack: attack.accuracy_drop)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cheapest_removal(self) -> str | None:
        """The removal with the smallest accuracy drop. The baseline counts even if it was not selected."""
        results = [*self.attacks, *filter(None, [self.baseline])]
        removals = [result for result in results if result.outcome != "detected"]
        return min(removals, key=lambda result: result.accuracy_drop).name if removals else None
