"""The ledger's description of each detected copy. A case seals it, since a recheck may have no ledger."""

from collections.abc import Sequence

from sslwm.cases.schema import LedgerEntry, Verdict
from sslwm.keys.key import Key


def read_ledger_entries(
    key: Key, verdict: Verdict, sealed_entries: Sequence[LedgerEntry] = ()
) -> tuple[LedgerEntry, ...]:
    """Return the entries of the detected copies, in the order of `verdict.copies`.

    An index that the ledger lacks keeps its entry in `sealed_entries`. An index with several records gets
    none, since any of those copies may be the one that was detected.
    """
    recorded_copies = key.ledger.list_copies() if key.path and verdict.copies else []
    entries = []
    for match in verdict.copies:
        candidates = [
            LedgerEntry(
                index=copy.index,
                model=copy.model,
                issued=copy.started.date() if copy.started else None,
                digests=copy.digests,
            )
            for copy in recorded_copies
            if copy.index == match.index
        ] or [entry for entry in sealed_entries if entry.index == match.index]
        if len(candidates) == 1:
            entries += candidates
    return tuple(entries)
