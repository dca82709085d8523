"""The files of a case, and the schemas of `case.json` and `verdict.json`."""

import json
from datetime import UTC, date, datetime
from typing import Annotated, Final, Literal

from pydantic import AwareDatetime, BaseModel, Field, JsonValue

from sslwm.cases.schedule import MAX_COVER, BudgetConfig, Schedule
from sslwm.constants import Modality, PoolName
from sslwm.errors import SslwmError
from sslwm.lineup.diagnostics import ReasonCode
from sslwm.lineup.plan import MAX_BUDGET, MIN_SAMPLES

# Version 2 parses responses more strictly than version 1, and applies `lineup.checks`.
CASE_VERSION: Final = 2
CaseVersion = Literal[1, 2]
Outcome = Literal["detected", "not detected", "inconclusive"]

SETTINGS_FILE = "case.json"
TEXTS_FILE = "samples.json"
IMAGES_DIRECTORY = "samples"
COMMITMENT_FILE = "commitment.txt"
TIMESTAMP_FILE = "commitment.tsr"
TRANSCRIPT_FILE = "transcript.jsonl"
REPORT_FILE = "report.html"
MANIFEST_FILE = "verdict.json"

# The report shows the case digest, which covers the report. A report is hashed with this in its position.
DIGEST_PLACEHOLDER = b"<!--case-digest-->"

UtcTime = Annotated[
    AwareDatetime, Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))
]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
# The options that determine which samples are drawn.
_SAMPLING_OPTIONS = ("budget", "cover", "fresh", "seed")
_MAX_QUOTED_LENGTH = 200
# The largest integer that a float holds exactly.
_MAX_BONFERRONI_FACTOR = 2**53


class CaseIntegrityError(SslwmError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"The case is altered or damaged: {finding}. Get an intact copy.")


class CaseRecord(BaseModel, frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64"):
    """The base of stored records. Unknown fields are rejected, so that nothing in a case goes unchecked."""


class Attempts(CaseRecord, frozen=True):
    """The number of earlier cases in the key's attempts file."""

    on_this_suspect: int
    on_any_suspect: int


class Timestamp(CaseRecord, frozen=True):
    token: Digest
    time: UtcTime


class CaseOptions(CaseRecord, frozen=True):
    """The verifier's options. A case continues only if all are unchanged."""

    owner: str
    commitment: Digest
    suspect: dict[str, JsonValue]
    modality: Modality
    pool: PoolName
    lineup_version: int
    budget: int = Field(ge=1, le=MAX_BUDGET)
    cover: float = Field(ge=0, le=MAX_COVER)
    fresh: bool
    seed: str = Field(pattern="^([0-9a-f]{2})+$")
    seed_chosen: bool
    picked_by: str | None
    bonferroni_factor: int = Field(default=1, ge=1, le=_MAX_BONFERRONI_FACTOR)
    samples: tuple[Digest, ...] = Field(min_length=MIN_SAMPLES, max_length=MAX_BUDGET, fail_fast=True)

    @property
    def suspect_name(self) -> str:
        """The suspect's URL or name, without the options that it was queried with."""
        name = self.suspect.get("url") or self.suspect.get("name")
        return name if isinstance(name, str) else json.dumps(self.suspect, sort_keys=True)

    def build_schedule(self) -> Schedule:
        config = BudgetConfig(self.budget, self.cover, self.fresh)
        return Schedule(config, len(self.samples), bytes.fromhex(self.seed))

    def describe_differences(self, requested: CaseOptions) -> list[str]:
        differences = []
        if requested.commitment != self.commitment:
            differences.append("the key is another one")
        same_sampling = all(getattr(requested, name) == getattr(self, name) for name in _SAMPLING_OPTIONS)
        if same_sampling and requested.samples != self.samples:
            differences.append("the samples are not the same")
        old, new = self._flatten_options(), requested._flatten_options()
        return differences + [
            f"{name} was {_format_value(old.get(name))} and is now {_format_value(new.get(name))}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]

    def _flatten_options(self) -> dict[str, JsonValue]:
        scalars = self.model_dump(exclude={"owner", "commitment", "suspect", "samples"})
        return scalars | {f"the suspect's {name}": value for name, value in self.suspect.items()}


class CaseSettings(CaseRecord, frozen=True):
    """`case.json`: everything that is fixed before the first query.

    `attempts` is None if the key's attempts file cannot be written. `credentials` is a keyed hash of what
    the suspect's settings hide, or None if they hide nothing.
    """

    format: Literal["sslwm-case"]
    version: CaseVersion
    started: UtcTime
    attempts: Attempts | None
    timestamp: Timestamp | None
    credentials: Digest | None = None
    choices: CaseOptions

    def list_files(self) -> list[str]:
        """Return the name of every file of the finished case, in the order in which they are written."""
        timestamp = [TIMESTAMP_FILE] if self.timestamp else []
        images = map(get_image_name, range(len(self.choices.samples)))
        samples = [TEXTS_FILE] if self.choices.modality == "text" else images
        return [
            SETTINGS_FILE,
            COMMITMENT_FILE,
            *timestamp,
            *samples,
            TRANSCRIPT_FILE,
            REPORT_FILE,
            MANIFEST_FILE,
        ]


class Match(BaseModel, frozen=True):
    """A detected copy. `ranks` are the 1-based ranks of its live triggers.

    If the owner's records disagree about who holds the copy, `licensee` is None and `conflict` says why.
    """

    index: int
    licensee: str | None
    conflict: str | None = None
    p_value: float
    ranks: tuple[int, ...]


class Verdict(BaseModel, frozen=True):
    """`p_value` bounds the probability that a model made without the key gives evidence this strong.

    `copies` lists every detected copy by ascending p-value, and `licensee` is that of the first.
    `reason` and `reason_code` give the cause of an inconclusive outcome. `pool` is the pool that was used.
    """

    outcome: Outcome
    p_value: float
    queries: int
    licensee: str | None
    pool: PoolName
    failures: int
    copies: tuple[Match, ...]
    reason: str | None
    reason_code: ReasonCode | None = None


class LedgerEntry(CaseRecord, frozen=True):
    """The owner's record of a detected copy.

    `issued` is the UTC date on which its index was reserved, or None if that is unknown. `digests` maps each
    weight file's name to its SHA-256, and is empty if the copy is unfinished.
    """

    index: int
    model: str
    issued: date | None
    digests: dict[str, str]


class CaseManifest(CaseRecord, frozen=True):
    """`verdict.json`, written last. Its digest is the case digest, which covers every other file.

    `version` selects the rules that gave `verdict`. `transcript` is the digest of the transcript's last
    line, and `template` that of the code that rendered the report.
    """

    format: Literal["sslwm-verdict"]
    version: CaseVersion
    transcript: Digest
    report: Digest
    template: Digest
    verdict: Verdict
    ledger_entries: tuple[LedgerEntry, ...] = ()


def get_image_name(index: int) -> str:
    return f"{IMAGES_DIRECTORY}/{index:05}.png"


def _format_value(value: JsonValue) -> str:
    return "not set" if value is None else json.dumps(value)[:_MAX_QUOTED_LENGTH]
