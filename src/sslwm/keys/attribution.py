"""Reconcile all records of one copy index, and decide whether they identify a single licensee."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sslwm.keys.records import Copy, CopyRecord


@dataclass(frozen=True)
class Attribution:
    """The licensee of a copy index.

    If the records disagree, `licensee` is None and `conflict` is a lower-case clause without a final period
    that says why. It names no candidate and no path, so it can be quoted in a verdict.
    """

    licensee: str | None
    conflict: str | None = None


def compute_attribution(copies: Sequence[Copy]) -> Attribution:
    """Attribute an index from its reconciled `copies`, of which there is at least one.

    An unfinished copy counts: its record may predate the end of the run, and a pre-training run's weights
    exist whether or not `finish` was called.
    """
    licensees = {copy.licensee for copy in copies}
    if len(licensees) == 1:
        return Attribution(licensees.pop())
    return Attribution(
        None,
        f"the owner's records give index {copies[0].index} to {len(licensees)} different holders, "
        "so more than one copy may carry this mark",
    )


def reconcile_records(records: Sequence[CopyRecord]) -> list[CopyRecord]:
    """Merge the records of one index into one record per distinct copy, in order of first appearance."""
    merged: list[CopyRecord] = []
    # Records without `started` go last, so that they merge into a complete record.
    for record in sorted(_apply_corrections(records), key=lambda record: record.copy.started is None):
        for position, existing in enumerate(merged):
            if existing.copy.licensee == record.copy.licensee and is_same_reservation(
                existing.copy, record.copy
            ):
                merged[position] = add_digests(existing, record.copy.digests)
                break
        else:
            merged.append(record)
    return merged


def is_same_reservation(copy: Copy, other: Copy) -> bool:
    """Return whether no field of `other`, except the licensee, contradicts `copy`."""
    return (
        other.model == copy.model
        and other.started in (None, copy.started)
        and (other.digests == copy.digests or not other.digests or not copy.digests)
    )


def add_digests(record: CopyRecord, digests: dict[str, str]) -> CopyRecord:
    """Return `record` with `digests`, unless it is already finished."""
    if record.copy.digests or not digests:
        return record
    return replace(record, copy=record.copy.model_copy(update={"digests": digests}))


def _apply_corrections(records: Sequence[CopyRecord]) -> list[CopyRecord]:
    """Replace each corrected licensee name by the current one, in all records of that reservation.

    A name in the ledger that the journal has never held for the reservation is a correction by hand. Only
    the journal can establish that: a report has no reservation time, and its digests prove nothing, since
    marking one model twice with one index can give identical weights. The ledger's own entries are never
    renamed, so one that has returned to a former name conflicts with the journal.
    """
    corrected = list(records)
    for reservation in (record.copy for record in records if record.source == "journal"):
        if reservation.started is None:
            continue
        related = [record for record in records if is_same_reservation(reservation, record.copy)]
        if len({frozenset(record.copy.digests.items()) for record in related if record.copy.digests}) > 1:
            continue
        journal = [record for record in related if record.source == "journal" and record.copy.started]
        former_names = {name for record in journal for name in record.former_licensees}
        current_names = {record.copy.licensee for record in journal} - former_names
        if len(current_names) != 1:
            continue
        ledger_names = {record.copy.licensee for record in related if record.source == "ledger"}
        if len(ledger_names) == 1 and not ledger_names <= former_names | current_names:
            former_names, current_names = former_names | current_names, ledger_names
        [current_name] = current_names
        for position, record in enumerate(records):
            is_former = record.copy.licensee in former_names and record.source != "ledger"
            if former_names and record in related and (is_former or record.copy.licensee == current_name):
                corrected[position] = replace(
                    record,
                    copy=record.copy.model_copy(update={"licensee": current_name}),
                    former_licensees=tuple(sorted(former_names, key=repr)),
                )
    return corrected
