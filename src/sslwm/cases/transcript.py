"""`transcript.jsonl`: an append-only hash chain with one line for each reply."""

import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Annotated, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field

from sslwm.cases.reader import check_json_size
from sslwm.cases.schema import CaseIntegrityError, CaseOptions, CaseRecord, Digest, UtcTime
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes
from sslwm.lineup.queries import Answer, ItemList, Query, ScoredLabel, get_items
from sslwm.suspects.item_lists import escape_surrogates
from sslwm.suspects.services.responses import parse_recorded_response

MAX_LINE_BYTES = 2**25
_SYNC_INTERVAL_SECONDS = 1
_VECTOR_DTYPE = np.dtype("<f8")


def _validate_vector(content: bytes) -> bytes:
    if not content or not np.isfinite(np.frombuffer(content, _VECTOR_DTYPE)).all():
        raise ValueError("a vector must hold finite numbers")
    return content


class StoredAnswer(NamedTuple):
    """The fields of an Entry that hold its answer. A label with scores has both `label` and `items`."""

    label: str | None
    vector: bytes | None
    items: ItemList | None


class Entry(CaseRecord, frozen=True):
    """One query, at `position` in its round's sending order. Without an answer, it failed."""

    position: int = Field(ge=0)
    sample: int
    trigger: int | None = None
    # The stored name of `Query.placement_seed`.
    place: int = 0
    input: Digest
    label: str | None = None
    vector: Annotated[bytes, AfterValidator(_validate_vector)] | None = None
    items: ItemList | None = None

    @classmethod
    def from_query(cls, position: int, query: Query, input_digest: str, answer: Answer) -> Self:
        label, vector, items = serialize_answer(answer)
        return cls(
            position=position,
            sample=query.sample,
            trigger=query.trigger,
            place=query.placement_seed,
            input=input_digest,
            label=label,
            vector=vector,
            items=items,
        )

    @property
    def query(self) -> Query:
        return Query(self.sample, self.trigger, self.place)

    @property
    def answer(self) -> Answer:
        if self.vector is not None:
            return np.frombuffer(self.vector, _VECTOR_DTYPE)
        if self.label is not None and self.items is not None:
            return ScoredLabel.from_items(self.label, self.items)
        return self.items or self.label

    def holds_answer(self, answer: Answer, lineup_version: int) -> bool:
        """Return whether this entry stores `answer`. Line-up version 2 needs no scores beside a label."""
        if lineup_version == 2 and isinstance(answer, ScoredLabel) and self.items is None:
            answer = str(answer)
        return serialize_answer(answer) == (self.label, self.vector, self.items)


class Record(CaseRecord, frozen=True):
    """One reply. `previous` is the digest of the preceding line, or of `case.json` for the first."""

    previous: Digest
    time: UtcTime
    round: int
    queries: tuple[Entry, ...] = Field(min_length=1, fail_fast=True)
    body: str | None = None
    error: str | None = None

    def matches_body(self, options: CaseOptions, case_version: int) -> bool:
        """Return whether parsing a service's stored `body` gives the stored answers."""
        if options.suspect.get("kind") != "service":
            return True
        if all(entry.answer is None for entry in self.queries):
            return self.error is not None
        if self.body is None:
            return False
        try:
            answers = parse_recorded_response(
                options.suspect, self.body, len(self.queries), case_version=case_version
            )
        except SslwmError:
            return False
        return all(
            entry.holds_answer(answer, options.lineup_version)
            for entry, answer in zip(self.queries, answers, strict=True)
        )


def serialize_answer(answer: Answer) -> StoredAnswer:
    if isinstance(answer, np.ndarray):
        return StoredAnswer(None, answer.astype(_VECTOR_DTYPE).tobytes(), None)
    label = escape_surrogates(answer) if isinstance(answer, str) else None
    return StoredAnswer(label, None, get_items(answer))


class Transcript:
    """Read to the end, then append. `head` is the digest of the last line read or written."""

    def __init__(self, file: IO[bytes], settings_digest: str) -> None:
        self._file = file
        self.head = settings_digest
        self._line_number = 0
        self._has_partial_line = False
        self._last_sync_time = time.monotonic()

    def read_records(self) -> Iterator[Record]:
        while line := self._file.readline(MAX_LINE_BYTES + 1):
            self._line_number += 1
            if len(line) > MAX_LINE_BYTES:
                raise self.build_error(f"is over the limit of {MAX_LINE_BYTES:,} bytes")
            if not line.endswith(b"\n") and self._file.writable():
                # A crash truncated this line before its answers were used, so its queries are sent again.
                self._file.truncate(self._file.seek(-len(line), os.SEEK_CUR))
                return
            try:
                record = Record.model_validate_json(check_json_size(line))
            except ValueError:
                raise self.build_error("is not a record") from None
            if record.previous != self.head:
                raise self.build_error("does not follow from what precedes it")
            self.head = hash_bytes(line)
            yield record

    def build_error(self, finding: str) -> CaseIntegrityError:
        return CaseIntegrityError(f"line {self._line_number} of the transcript {finding}")

    def append_record(
        self, round_index: int, entries: tuple[Entry, ...], body: str | None, error: str | None
    ) -> Record:
        """Write and flush one line, so that it survives a kill. `sync` makes it survive a power failure."""
        record = Record(
            previous=self.head,
            time=datetime.now(UTC),
            round=round_index,
            queries=entries,
            body=body and escape_surrogates(body),
            error=error and escape_surrogates(error),
        )
        line = record.model_dump_json(exclude_defaults=True).encode() + b"\n"
        if len(line) > MAX_LINE_BYTES:
            raise SslwmError(f"One reply needs over {MAX_LINE_BYTES:,} bytes to record. Lower --batch-size.")
        try:
            check_json_size(line)
        except ValueError:
            raise SslwmError("One reply holds too many list items to record. Lower --batch-size.") from None
        # Requests in flight still report after a failed write, but only the last line may be partial.
        if self._has_partial_line:
            raise SslwmError("The transcript could not be written. Free some space and repeat the command.")
        self._has_partial_line = True
        self._file.write(line)
        self._file.flush()
        self._has_partial_line = False
        self.head = hash_bytes(line)
        if time.monotonic() - self._last_sync_time > _SYNC_INTERVAL_SECONDS:
            self.sync()
        return record

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._last_sync_time = time.monotonic()
