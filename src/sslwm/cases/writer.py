"""Writing a case: creating its directory, sealing it with a verdict, and exporting it as a zip."""

import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout

from sslwm.cases import schema
from sslwm.cases.attempts import AttemptLog
from sslwm.cases.reader import open_case, open_case_directory
from sslwm.cases.schema import CaseManifest, CaseOptions, CaseSettings, LedgerEntry, Timestamp, Verdict
from sslwm.cases.stored_samples import serialize_samples
from sslwm.constants import Sample
from sslwm.errors import SslwmError
from sslwm.files import (
    ensure_absent,
    hash_bytes,
    open_atomic,
    serialize_record,
    write_atomically,
    write_record,
)
from sslwm.keys.commitment import format_commitment, read_timestamp
from sslwm.keys.key import Key

_LOCK_FILE = ".sslwm.lock"
# Left by a crash while a case was being created, or by a file manager.
_IGNORED_PREFIXES = (_LOCK_FILE, f".{schema.SETTINGS_FILE}.", ".DS_Store")


def read_existing_settings(directory: Path) -> CaseSettings | None:
    """Return None if `directory` is absent or empty. One that holds anything but a case is refused."""
    if (directory / schema.SETTINGS_FILE).exists():
        return open_case_directory(directory).read_settings()
    if directory.is_file() or any(
        not path.name.startswith(_IGNORED_PREFIXES) for path in directory.glob("*")
    ):
        raise SslwmError(f"{directory} already exists and is not a case. Choose a new or empty directory.")
    return None


def has_records(directory: Path) -> bool:
    """Return whether the case in `directory` has recorded a reply or a verdict, which fixes its settings."""
    sizes = open_case_directory(directory).sizes
    return bool(sizes.get(schema.TRANSCRIPT_FILE)) or schema.MANIFEST_FILE in sizes


@contextmanager
def lock_case(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise SslwmError(
            f"Another process is working on the case in {directory}. Let it finish first."
        ) from None
    with lock:
        yield


def create_or_resume_case(
    directory: Path, key: Key, options: CaseOptions, credentials: str | None, samples: Sequence[Sample]
) -> CaseSettings:
    """Return the settings of the case in `directory`. A case that has recorded nothing is created anew."""
    if existing := read_existing_settings(directory):
        if has_records(directory):
            if differences := existing.choices.describe_differences(options):
                raise SslwmError(
                    f"The case in {directory} was started differently: {'; '.join(differences)}. "
                    "Repeat the original command, or choose a new directory."
                )
            return existing
        sizes = open_case_directory(directory).sizes
        for name in set(existing.list_files()).intersection(sizes) - {schema.SETTINGS_FILE}:
            (directory / name).unlink()

    timestamp = read_timestamp(key)
    settings = CaseSettings(
        format="sslwm-case",
        version=schema.CASE_VERSION,
        started=datetime.now(UTC).replace(microsecond=0),
        attempts=AttemptLog(key, options, directory).count_earlier_attempts(),
        timestamp=Timestamp(token=hash_bytes(timestamp.token), time=timestamp.time) if timestamp else None,
        credentials=credentials,
        choices=options,
    )
    # Written first, so that a crash at any later point leaves a directory that is recognized as a case.
    write_record(directory / schema.SETTINGS_FILE, settings)
    write_atomically(directory / schema.COMMITMENT_FILE, format_commitment(key))
    if timestamp:
        write_atomically(directory / schema.TIMESTAMP_FILE, timestamp.token)
    for name, content in serialize_samples(samples):
        write_atomically(directory / name, content)
    write_atomically(directory / schema.TRANSCRIPT_FILE, b"")
    return settings


def seal_case(
    directory: Path,
    transcript_head: str,
    verdict: Verdict,
    ledger_entries: tuple[LedgerEntry, ...],
    report: bytes,
    template: str,
) -> None:
    """Write the report, with the case digest in place of its placeholder, and then the manifest."""
    manifest = CaseManifest(
        format="sslwm-verdict",
        version=schema.CASE_VERSION,
        transcript=transcript_head,
        report=hash_bytes(report),
        template=template,
        verdict=verdict,
        ledger_entries=ledger_entries,
    )
    content = serialize_record(manifest)
    case_digest = hash_bytes(content).encode()
    write_atomically(directory / schema.REPORT_FILE, report.replace(schema.DIGEST_PLACEHOLDER, case_digest))
    write_atomically(directory / schema.MANIFEST_FILE, content)


def export_case(case: str | PathLike[str], out: str | PathLike[str]) -> str:
    """Zip the case's own files, never a key that was left among them. Returns the case digest."""
    ensure_absent(Path(out))
    with open_case(Path(case)) as reader:
        reader.ensure_finished()
        names = reader.read_settings().list_files()
        with open_atomic(Path(out)) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                with reader.open_file(name) as source, archive.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member)
        return reader.compute_case_digest()
