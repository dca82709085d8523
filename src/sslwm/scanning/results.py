"""The results of a scan, which `results.json` stores."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from sslwm.cases.schema import Outcome, Verdict

RESULTS_FILE = "results.json"

type ScanOutcome = Outcome | Literal["failed"]


class ModelResult(BaseModel, frozen=True):
    """A model's verdict and case, or the `error` that kept it from being tested.

    Attributes:
        model: A path as it was first given, or "REPOSITORY@COMMIT".
        verdict: The case's own verdict. Its p-values include the scan's Bonferroni factor.
        base: The base model of a LoRA adapter. The verdict is about the two together.
        is_outdated: Whether the local files have changed since this test.
    """

    model: str
    verdict: Verdict | None = None
    case: Path | None = None
    base: str | None = None
    is_outdated: bool = False
    error: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> ScanOutcome:
        return self.verdict.outcome if self.verdict else "failed"


class ScanResult(BaseModel, frozen=True):
    """Every model that has a verdict in the scan's directory, and those that failed in this run."""

    models: tuple[ModelResult, ...]

    @property
    def detected(self) -> list[ModelResult]:
        return [result for result in self.models if result.outcome == "detected"]
