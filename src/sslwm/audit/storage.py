"""The audit directory: audit.json, report.html and the baseline checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from sslwm.audit.detectors.results import DetectorResult
from sslwm.audit.report import render_audit_report
from sslwm.audit.results import AttackResult, Audit, SkippedStep
from sslwm.audit.selection import ALL_DETECTORS
from sslwm.errors import SslwmError
from sslwm.files import read_record, write_atomically, write_record

RESULTS_FILE = "audit.json"
REPORT_FILE = "report.html"
CHECKPOINT_DIRECTORY = "models"
_LOCK_FILE = ".sslwm.lock"
_MAX_RESULTS_BYTES = 2**26
_NEW_DIRECTORY_REMEDY = "Give --out a new or empty directory."


@dataclass(frozen=True)
class AuditWriter:
    """Adds results to `audit`, and rewrites the files in `directory` after each one."""

    directory: Path
    audit: Audit

    def record_baseline(self, result: AttackResult) -> None:
        self.audit.baseline = result
        self.save()

    def record_attack(self, result: AttackResult) -> None:
        self.audit.attacks.append(result)
        self._clear_skip(result.name)
        self.save()

    def record_detector(self, result: DetectorResult) -> None:
        other_results = [detector for detector in self.audit.detectors if detector.name != result.name]
        self.audit.detectors = [*other_results, result]
        self._clear_skip(ALL_DETECTORS)
        self.save()

    def record_skip(self, name: str, reason: str) -> None:
        self._clear_skip(name)
        self.audit.skipped.append(SkippedStep(name=name, reason=reason))
        self.save()

    def save(self) -> None:
        write_record(self.directory / RESULTS_FILE, self.audit)
        if self.audit.baseline:
            write_atomically(self.directory / REPORT_FILE, render_audit_report(self.audit))

    def _clear_skip(self, name: str) -> None:
        self.audit.skipped = [step for step in self.audit.skipped if step.name != name]


def validate_output_directory(directory: Path, model_paths: Sequence[str | Path]) -> None:
    """Raise SslwmError unless `directory` is new, empty or an audit, and outside all `model_paths`."""
    if any(directory.resolve().is_relative_to(Path(path).expanduser().resolve()) for path in model_paths):
        raise SslwmError(
            f"{directory} is inside a model's directory, which is only read. {_NEW_DIRECTORY_REMEDY}"
        )
    # A crash before the first save leaves only hidden files.
    if directory.is_file() or (any(directory.glob("[!.]*")) and not (directory / RESULTS_FILE).exists()):
        raise SslwmError(f"{directory} already exists and is not an audit. {_NEW_DIRECTORY_REMEDY}")


@contextmanager
def open_audit(directory: Path, new_audit: Audit) -> Iterator[AuditWriter]:
    """Lock `directory`, and continue its audit or start `new_audit` in it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE, timeout=0).acquire()
    except Timeout:
        raise SslwmError(f"Another audit is running in {directory}. Let it finish first.") from None
    with lock:
        audit = _resume_audit(directory, new_audit) if (directory / RESULTS_FILE).exists() else new_audit
        writer = AuditWriter(directory, audit)
        writer.save()
        yield writer


def _resume_audit(directory: Path, new_audit: Audit) -> Audit:
    """Read the stored audit, and raise SslwmError unless it has the settings of `new_audit`."""
    audit = read_record(
        directory / RESULTS_FILE,
        Audit,
        description="finished or unfinished audit",
        remedy=_NEW_DIRECTORY_REMEDY,
        max_bytes=_MAX_RESULTS_BYTES,
    )
    release = audit.settings.release
    if (audit.version, release) != (new_audit.version, new_audit.settings.release):
        raise SslwmError(
            f"The audit in {directory} was started by sslwm {release} (audit format {audit.version}), whose "
            "attacks may differ from this installation's. Its results are unchanged. "
            f"Continue it with sslwm {release}, or give --out a new directory."
        )
    if differences := audit.settings.list_differences(new_audit.settings):
        raise SslwmError(
            f"The audit in {directory} was started with other settings: {'; '.join(differences)}. "
            "Repeat the original command, or give --out a new directory."
        )
    audit.settings.inputs.update(new_audit.settings.inputs)
    return audit
