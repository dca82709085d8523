"""Schemas and locations of the files that record which copy indices a key has used.

Three kinds of file hold such records. The ledger is replaced on every change, so a restore from backup can
lose entries. The journal has one write-once file per state of a copy, named by its content, so copying a
backup or another machine's journal over it only adds records. Fidelity reports are the only other trace of
copies that were made before the journal existed.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from sslwm.constants import MAX_COPIES, Modality
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes, read_record, serialize_record, write_atomically, write_record

MAX_RECORD_BYTES = 2**25
_FILE_NAME_DIGEST_LENGTH = 16
# Matches a prefix only, since sync tools append to the name of a conflicted copy.
_INDEXED_FILE_NAME = re.compile(r"copy-([0-9]+)")
_LEDGER_REMEDY = "Restore it from a backup, or move it away: verification needs it only for licensees' names."


class Copy(BaseModel):
    """One marked encoder. It is unfinished until it has `digests`, the SHA-256 of each weight file.

    `started` is the time of the reservation, and distinguishes two reservations of one index. `modality` and
    `started` are None if the copy is known only from a fidelity report, which stores neither.
    """

    index: int = Field(ge=0, lt=MAX_COPIES)
    licensee: str | None
    model: str
    modality: Modality | None = None
    started: datetime | None = None
    digests: dict[str, str] = {}


@dataclass(frozen=True)
class CopyRecord:
    """What the file at `path` states about a copy.

    `source` is "ledger" only for the key's own ledger. `former_licensees` are names of this same reservation
    that the owner has since corrected.
    """

    copy: Copy
    source: Literal["ledger", "other_ledger", "journal", "report"]
    path: Path
    former_licensees: tuple[str | None, ...] = ()


class _LedgerEntry(Copy):
    modality: Modality
    started: datetime


class _LedgerFile(BaseModel):
    format: Literal["sslwm-ledger"]
    version: Literal[1]
    commitment: str
    copies: list[_LedgerEntry]


class _JournalFile(BaseModel):
    format: Literal["sslwm-journal"]
    version: Literal[1]
    commitment: str
    entry: Copy
    former_licensees: tuple[str | None, ...]


class _OriginFile(BaseModel):
    format: Literal["sslwm-origin"]
    version: Literal[1]
    commitment: str
    key_uri: str = Field(pattern="^file://.*[^/]$")


@dataclass(frozen=True)
class RecordStore:
    """The record files beside the key file `key_path`. Files with another `commitment` are ignored."""

    key_path: Path
    commitment: str

    @property
    def ledger_path(self) -> Path:
        return self.key_path.with_name(f"{self.key_path.name}.ledger.json")

    @property
    def lock_path(self) -> Path:
        return self.ledger_path.with_suffix(".lock")

    @property
    def journal_directory(self) -> Path:
        return self.key_path.with_name(f"{self.key_path.name}.journal")

    @property
    def work_directory(self) -> Path:
        return self.key_path.with_name(f"{self.key_path.name}.work")

    def read_ledger(self) -> list[CopyRecord]:
        """Return the ledger's entries, or none if it is missing. Raise SslwmError if it is invalid."""
        if not self.ledger_path.exists():
            return []
        ledger = read_record(
            self.ledger_path,
            _LedgerFile,
            description="ledger",
            remedy=_LEDGER_REMEDY,
            max_bytes=MAX_RECORD_BYTES,
        )
        if ledger.commitment != self.commitment:
            raise SslwmError(f"The ledger {self.ledger_path} belongs to another key. {_LEDGER_REMEDY}")
        return [CopyRecord(Copy(**dict(entry)), "ledger", self.ledger_path) for entry in ledger.copies]

    def has_valid_ledger(self) -> bool:
        return any(self._parse_owned_files([self.ledger_path], _LedgerFile))

    def read_other_ledgers(self, excluded_path: Path) -> Iterator[CopyRecord]:
        """Yield the entries of this key's ledgers in the directory, such as backups and conflicted copies."""
        paths = (path for path in self.key_path.parent.glob("*ledger*") if path != excluded_path)
        for path, ledger in self._parse_owned_files(paths, _LedgerFile):
            yield from (CopyRecord(Copy(**dict(entry)), "other_ledger", path) for entry in ledger.copies)

    def read_journal(self) -> Iterator[CopyRecord]:
        for path, stored in self._parse_owned_files(self.journal_directory.glob("copy-*"), _JournalFile):
            yield CopyRecord(stored.entry, "journal", path, stored.former_licensees)

    def read_reports(self) -> Iterator[CopyRecord]:
        for path in sorted(self.work_directory.glob("copy-*")):
            if copy := _parse_if_valid(path, Copy):
                yield CopyRecord(copy, "report", path)

    def read_origins(self) -> list[Path]:
        """Return the key files from which `Key.save` made this one, directly or through another copy."""
        key_paths = set()
        for _, origin in self._parse_owned_files(self.journal_directory.glob("origin-*"), _OriginFile):
            # A URI written on another operating system may have no local path.
            with suppress(ValueError):
                key_paths.add(Path.from_uri(origin.key_uri))
        return sorted(key_paths - {self.key_path})

    def find_damaged_indices(self, parsed_paths: set[Path]) -> Iterator[int]:
        """Yield the index in the name of each report or journal file whose content cannot be parsed."""
        paths = {*self.work_directory.glob("copy-*"), *self.journal_directory.glob("copy-*")}
        for path in paths - parsed_paths:
            match = _INDEXED_FILE_NAME.match(path.name)
            if match and int(match[1]) < MAX_COPIES and _parse_if_valid(path, _JournalFile) is None:
                yield int(match[1])

    def write_ledger(self, copies: Iterable[Copy], *, overwrite: bool = True) -> None:
        """Write the ledger. A copy without `modality` or `started` does not fit its format and is omitted."""
        entries = [_LedgerEntry(**dict(copy)) for copy in copies if copy.modality and copy.started]
        ledger = _LedgerFile(format="sslwm-ledger", version=1, commitment=self.commitment, copies=entries)
        write_record(self.ledger_path, ledger, overwrite=overwrite)

    def append_to_journal(self, records: Iterable[CopyRecord]) -> None:
        """Write each record that the journal does not hold yet."""
        for record in records:
            stored = _JournalFile(
                format="sslwm-journal",
                version=1,
                commitment=self.commitment,
                entry=record.copy,
                former_licensees=record.former_licensees,
            )
            self._write_journal_file(f"copy-{record.copy.index}", stored)

    def add_origin(self, key_path: Path) -> None:
        origin = _OriginFile(
            format="sslwm-origin", version=1, commitment=self.commitment, key_uri=key_path.as_uri()
        )
        self._write_journal_file("origin", origin)

    def _write_journal_file(self, prefix: str, stored: BaseModel) -> None:
        content = serialize_record(stored)
        path = self.journal_directory / f"{prefix}-{hash_bytes(content)[:_FILE_NAME_DIGEST_LENGTH]}.json"
        if not path.exists():
            self.journal_directory.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, content, overwrite=False)

    def _parse_owned_files[Schema: (_LedgerFile, _JournalFile, _OriginFile)](
        self, paths: Iterable[Path], schema: type[Schema]
    ) -> Iterator[tuple[Path, Schema]]:
        for path in sorted(paths):
            stored = _parse_if_valid(path, schema)
            if stored is not None and stored.commitment == self.commitment:
                yield path, stored


def _parse_if_valid[Schema: BaseModel](path: Path, schema: type[Schema]) -> Schema | None:
    if not path.is_file():
        return None
    try:
        return read_record(path, schema, description="record", remedy="", max_bytes=MAX_RECORD_BYTES)
    except SslwmError:
        return None
