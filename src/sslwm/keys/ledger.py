"""Allocation of copy indices, and the list of copies made with a key."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from sslwm.constants import MAX_COPIES, Modality
from sslwm.errors import SslwmError
from sslwm.keys.attribution import (
    Attribution,
    add_digests,
    compute_attribution,
    is_same_reservation,
    reconcile_records,
)
from sslwm.keys.records import Copy, CopyRecord, RecordStore
from sslwm.keys.validation import validate_name


class Ledger:
    """The copies of a key, reconciled from every surviving record (see `sslwm.keys.records`).

    Reading writes nothing. A change takes a file lock, so processes can share a ledger, and writes recovered
    entries back. A key file made by `Key.save` from another one also reads the records of that origin and
    appends to its journal, while the origin is accessible.
    """

    def __init__(self, key_path: Path, commitment: str) -> None:
        self.key_path = key_path
        self._store = RecordStore(key_path, commitment)
        self.path = self._store.ledger_path
        self.work_directory = self._store.work_directory

    def create(self, copies: Iterable[Copy] = ()) -> None:
        """Write a new ledger file with `copies`. Raise FileExistsError if there is one."""
        self._store.write_ledger(copies, overwrite=False)

    def replicate_to(self, destination: Ledger) -> None:
        """Write all records beside another file of the same key, and register this one as its origin.

        If this ledger file is lost, none is written: it would hide that used indices may be unknown.
        """
        records = _reconcile_all(self.read_records())
        destination._store.append_to_journal(records)
        for origin in (self.key_path, *self._store.read_origins()):
            destination._store.add_origin(origin)
        if self.path.exists():
            destination.create(record.copy for record in records)

    def read_records(self) -> list[CopyRecord]:
        """Return every surviving record, unreconciled, with the ledger file's entries first."""
        records = self._store.read_ledger()
        for store in (self._store, *self._get_origins()):
            records += store.read_journal()
            records += store.read_other_ledgers(self.path)
            # A report has no commitment, and another key may have replaced the origin.
            if store is self._store or store.has_valid_ledger():
                records += store.read_reports()
        return records

    def list_copies(self) -> list[Copy]:
        """Return all recorded copies by index. An index that was used twice appears twice."""
        return [record.copy for record in _reconcile_all(self.read_records())]

    def get_attributions(self) -> dict[int, Attribution]:
        """Return the attribution of each recorded index."""
        copies_by_index = itertools.groupby(self.list_copies(), key=lambda copy: copy.index)
        return {index: compute_attribution(list(copies)) for index, copies in copies_by_index}

    def find_copy(self, weight_digests: Iterable[str]) -> Copy | None:
        """Return the finished copy whose weight files have these SHA-256 hex digests, under any file names.

        One set of digests must contain the other. An overlap is not enough, because a copy shares its
        unchanged shards with the unmarked original.
        """
        digests = set(weight_digests)
        for copy in self.list_copies():
            recorded = set(copy.digests.values())
            if digests and recorded and (recorded <= digests or digests <= recorded):
                return copy
        return None

    def reject_marked_model(self, weight_digests: Iterable[str]) -> None:
        """Raise SslwmError if `weight_digests` are those of a recorded copy (see `find_copy`)."""
        if copy := self.find_copy(weight_digests):
            licensee = self.get_attributions()[copy.index].licensee
            holder = f" (licensee {licensee!r})" if licensee else ""
            raise SslwmError(
                f"The model is already marked: its weights are those of copy {copy.index}{holder} in "
                f"{self.path}, and a leak of a second mark on top would also match that copy. "
                f"Pass the unmarked original, {copy.model!r}, as the model."
            )

    def get_report_path(self, index: int) -> Path:
        """Return an unused path for the fidelity report of copy `index`. Write it with `overwrite=False`.

        It is `copy-INDEX.json`, unless a sync tool has delivered that file since the reservation.
        """
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        paths = (self.work_directory / f"copy-{index}{suffix}.json" for suffix in suffixes)
        return next(path for path in paths if not path.exists())

    def get_next_index(self, requested_index: int | None = None) -> int:
        """Return the index that `reserve_index` would take now. A lost ledger needs `requested_index`."""
        return self._select_index(self.read_records(), requested_index)

    def reserve_index(
        self, licensee: str | None, model: str, modality: Modality, index: int | None = None
    ) -> Copy:
        """Permanently allocate `index`, or the next unused one, and return the unfinished copy."""
        licensee = None if licensee is None else validate_name(licensee, "licensee")
        with self._acquire_locks() as origins:
            records = self.read_records()
            copy = Copy(
                index=self._select_index(records, index),
                licensee=licensee,
                model=model.encode(errors="replace").decode(),
                modality=modality,
                started=datetime.now(UTC),
            )
            reconciled = [*_reconcile_all(records), CopyRecord(copy, "ledger", self.path)]
            self._append_to_journals(reconciled, origins)
            self._store.write_ledger(record.copy for record in reconciled)
        return copy

    def finish_copy(self, copy: Copy, digests: dict[str, str]) -> None:
        """Record the SHA-256 hex `digests` of the weight files of `copy`, by file name.

        A ledger file that was lost during the run is not recreated: it could omit used indices.
        """
        finished = copy.model_copy(update={"digests": digests})
        with self._acquire_locks() as origins:
            records = _reconcile_all(self.read_records())
            for position, record in enumerate(records):
                if record.copy.index == copy.index and is_same_reservation(record.copy, finished):
                    records[position] = add_digests(record, digests)
                    break
            else:
                records = _reconcile_all([*records, CopyRecord(finished, "ledger", self.path)])
            self._append_to_journals(records, origins)
            if self.path.exists():
                self._store.write_ledger(record.copy for record in records)

    def _select_index(self, records: Sequence[CopyRecord], requested_index: int | None) -> int:
        used_indices = {record.copy.index for record in records}
        used_indices.update(self._store.find_damaged_indices({record.path for record in records}))
        # Gaps are never filled: after a lost ledger, the indices in them may be in use.
        min_index = max(used_indices, default=-1) + 1
        ledger_exists = self.path.exists()
        if requested_index is None and not ledger_exists:
            raise SslwmError(
                f"The ledger {self.path} is missing, so the used indices are unknown. Restore it, or give "
                f"`embed` an --index above every one that this key has used, and at least {min_index}."
            )
        index = min_index if requested_index is None else requested_index
        if not 0 <= index < MAX_COPIES:
            raise SslwmError(
                f"A key has indices 0 to {MAX_COPIES - 1}, not {index}. Make a new key when they run out."
            )
        if index < min_index:
            remedy = "Leave out --index, or pass" if ledger_exists else "Pass"
            raise SslwmError(
                f"Index {index} has been used with this key, or passed over. "
                f"{remedy} an --index of at least {min_index}."
            )
        return index

    def _get_origins(self) -> list[RecordStore]:
        return [RecordStore(key_path, self._store.commitment) for key_path in self._store.read_origins()]

    @contextmanager
    def _acquire_locks(self) -> Iterator[list[RecordStore]]:
        """Lock this ledger and its writable origins, and yield those origins."""
        stores = [self._store, *(origin for origin in self._get_origins() if origin.has_valid_ledger())]
        locked_origins = []
        with ExitStack() as locks:
            # A fixed order prevents a deadlock between two files that are each other's origin.
            for store in sorted(stores, key=lambda store: store.key_path):
                if store is self._store:
                    locks.enter_context(FileLock(store.lock_path))
                    continue
                # An origin may be a backup on a read-only medium.
                with suppress(OSError):
                    locks.enter_context(FileLock(store.lock_path))
                    locked_origins.append(store)
            yield locked_origins

    def _append_to_journals(self, records: Sequence[CopyRecord], origins: Sequence[RecordStore]) -> None:
        self._store.append_to_journal(records)
        for origin in origins:
            with suppress(OSError):
                origin.append_to_journal(records)


def _reconcile_all(records: Iterable[CopyRecord]) -> list[CopyRecord]:
    """Return one record per distinct copy, ordered by index."""
    records_by_index = defaultdict(list)
    for record in records:
        records_by_index[record.copy.index].append(record)
    return [record for _, group in sorted(records_by_index.items()) for record in reconcile_records(group)]
