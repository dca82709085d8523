"""`sslwm.recheck`: derive a case's queries and verdict again, from the case and the key alone."""

import fnmatch
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from sslwm.cases import schema
from sslwm.cases.ledger_entries import read_ledger_entries
from sslwm.cases.query_runner import LineupRun, QueryInputs, Recording, apply_diagnostics, run_lineup
from sslwm.cases.reader import CaseReader, open_case
from sslwm.cases.report import has_same_text, hash_report_template, render_report
from sslwm.cases.schema import CaseIntegrityError, CaseManifest, CaseSettings, Match, Verdict
from sslwm.cases.stored_samples import read_samples
from sslwm.cases.transcript import Transcript
from sslwm.cases.verdict import compute_verdict
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes
from sslwm.keys.commitment import format_commitment
from sslwm.keys.key import Key
from sslwm.keys.timestamp import verify_timestamp
from sslwm.keys.validation import MAX_NAME_LENGTH
from sslwm.triggers.pool import Pool

# The fields of a verdict that come from the owner's records or describe another field.
_UNCHECKED_FIELDS: dict[str, Any] = {
    "licensee": True,
    "reason": True,
    "reason_code": True,
    "copies": {"__all__": {"licensee", "conflict"}},
}


@dataclass(frozen=True)
class RecheckResult:
    """`report` is rendered anew from the evidence. The stored one is confirmed if it has the same text."""

    verdict: Verdict
    case_digest: str
    settings: CaseSettings
    timestamp_checked: bool
    report: bytes
    report_confirmed: bool
    stray_files: list[str]


def recheck(case: str | PathLike[str], key: Key, *, root: str | PathLike[str] | None = None) -> Verdict:
    """Return the verdict of a case directory or zip. Raises SslwmError if anything in it was altered.

    `root` is a PEM file with the timestamp authority's root. Without it, a timestamp is only a claim.
    """
    return validate_case(
        Path(case).expanduser(), key, None if root is None else Path(root).expanduser()
    ).verdict


def validate_case(case: Path, key: Key, root: Path | None) -> RecheckResult:
    with open_case(case) as reader:
        settings = reader.read_settings()
        manifest = reader.read_manifest()
        if manifest.version < settings.version:
            raise CaseIntegrityError(
                f"{schema.MANIFEST_FILE} has an earlier version than {schema.SETTINGS_FILE}"
            )
        _validate_key(reader, settings, key)
        _validate_timestamp(reader, settings, key, root)
        stray_files = sorted(reader.sizes.keys() - set(settings.list_files()))
        if added := fnmatch.filter(stray_files, f"{schema.IMAGES_DIRECTORY}/*.png"):
            raise CaseIntegrityError(f"{added[0]} was added")

        run, derived = _replay_case(reader, settings, manifest, key)
        if derived.model_dump(exclude=_UNCHECKED_FIELDS) != manifest.verdict.model_dump(
            exclude=_UNCHECKED_FIELDS
        ):
            raise CaseIntegrityError(f"{schema.MANIFEST_FILE} is not the verdict that the transcript gives")
        sealed = _replace_copies(derived, manifest.verdict.copies)
        copies = tuple(map(_reconcile_licensee, derived.copies, sealed.copies, strict=True))
        verdict = _replace_copies(derived, copies)

        report = render_report(settings, run, sealed, manifest.ledger_entries)
        report_confirmed = has_same_text(report, reader.read_report(manifest))
        if not report_confirmed and manifest.template == hash_report_template():
            raise CaseIntegrityError(f"{schema.REPORT_FILE} does not say what the evidence gives")
        ledger_entries = read_ledger_entries(key, verdict, manifest.ledger_entries)
        if verdict != sealed or any(entry not in ledger_entries for entry in manifest.ledger_entries):
            report_confirmed = False
        if not report_confirmed:
            report = render_report(settings, run, verdict, ledger_entries)
        digest = reader.compute_case_digest()
    report = report.replace(schema.DIGEST_PLACEHOLDER, digest.encode())
    return RecheckResult(verdict, digest, settings, root is not None, report, report_confirmed, stray_files)


def _replay_case(
    reader: CaseReader, settings: CaseSettings, manifest: CaseManifest, key: Key
) -> tuple[LineupRun, Verdict]:
    """Run the line-up on the transcript, under the rules of the manifest's format version."""
    options = settings.choices
    pool = Pool(
        key.derive_pool_seed(options.modality), options.modality, options.pool, options.lineup_version
    )
    inputs, schedule = QueryInputs(read_samples(reader, options), pool), options.build_schedule()
    with reader.open_file(schema.TRANSCRIPT_FILE) as file:
        transcript = Transcript(file, hash_bytes(reader.read_file(schema.SETTINGS_FILE)))
        recording = Recording(transcript, lambda record: record.matches_body(options, manifest.version))
        run = run_lineup(inputs, schedule, recording=recording)
    if transcript.head != manifest.transcript:
        raise transcript.build_error(f"is not the last line that {schema.MANIFEST_FILE} records")
    if manifest.version == 1:
        return run, compute_verdict(
            run.ranking, key, options.modality, options.pool, inconclusive_threshold=0
        )
    run = apply_diagnostics(run, schedule)
    return run, compute_verdict(
        run.ranking, key, options.modality, options.pool, bonferroni_factor=options.bonferroni_factor
    )


def _validate_key(reader: CaseReader, settings: CaseSettings, key: Key) -> None:
    if settings.choices.commitment != key.commitment:
        raise SslwmError(
            f"The case is for the key with commitment {settings.choices.commitment}, "
            f"and this key's is {key.commitment}. Give the key that the case was made with."
        )
    if settings.choices.owner != key.owner or reader.read_file(schema.COMMITMENT_FILE) != format_commitment(
        key
    ):
        raise CaseIntegrityError("the owner or the commitment is not the key's")


def _validate_timestamp(reader: CaseReader, settings: CaseSettings, key: Key, root: Path | None) -> None:
    if settings.timestamp is None:
        if root:
            raise SslwmError("The case holds no timestamp to check. Leave out --root.")
        return
    token = reader.read_file(schema.TIMESTAMP_FILE)
    if hash_bytes(token) != settings.timestamp.token:
        raise CaseIntegrityError(f"{schema.TIMESTAMP_FILE} is not the timestamp that the case started with")
    if root and verify_timestamp(token, format_commitment(key), root) != settings.timestamp.time:
        raise CaseIntegrityError("the date of the timestamp is not the one that the authority signed")


def _reconcile_licensee(in_ledger: Match, in_case: Match) -> Match:
    """Keep the case's licensee, unless the records beside the key now dispute it."""
    if in_ledger.conflict and in_case.licensee:
        return in_ledger
    if in_ledger.licensee and in_case.licensee and in_ledger.licensee != in_case.licensee:
        raise SslwmError(
            f"The case and the key's ledger name different licensees for copy {in_case.index}: "
            f"{in_case.licensee[:MAX_NAME_LENGTH]!r} and {in_ledger.licensee!r}. Settle which is right; "
            "to recheck the case by itself, use a copy of the key file in another directory."
        )
    return in_case


def _replace_copies(verdict: Verdict, copies: tuple[Match, ...]) -> Verdict:
    return verdict.model_copy(update={"copies": copies, "licensee": copies[0].licensee if copies else None})
