"""The reader interface, which yields undecoded rows, and the handling of rows that fail to decode."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

# Called with the name of an unreadable row and the cause.
type SkipCallback = Callable[[str, str], None]

MAX_NAMES_IN_MESSAGE = 5


class SampleDecodeError(Exception):
    """One row is unreadable. A reader yields the error as the row's value, so that iteration continues."""


class Row(NamedTuple):
    """An undecoded `value`, and the `name` that locates it in messages, such as "train.csv line 7"."""

    name: str
    value: object


class RowReader(ABC):
    """Rows that can be iterated repeatedly. Readers with random access override the scanning defaults."""

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def count_rows(self) -> int:
        return sum(1 for _ in self)

    def read_rows(self, indices: Sequence[int]) -> Iterator[Row]:
        """Yield the rows at the ascending `indices`."""
        requested = set(indices)
        rows = islice(self, max(indices, default=-1) + 1)
        return (row for index, row in enumerate(rows) if index in requested)

    def count_offsets(self) -> int | None:
        """Return the number of seekable offsets (rows or bytes), or None if the reader cannot seek."""
        return self.count_rows()

    def read_at_offsets(self, offsets: Sequence[int]) -> Iterator[Row]:
        """Yield at most one complete row at or after each of the ascending `offsets`."""
        return self.read_rows(offsets)

    def get_scan_size(self) -> int:
        """Return the size in bytes of the file that must be scanned before seeking, or 0 if none must."""
        return 0


class SequenceReader[Item](RowReader):
    """One row for each element of a sequence, named `name_prefix` plus "item INDEX"."""

    def __init__(self, items: Sequence[Item], name_prefix: str = "") -> None:
        self._items, self._name_prefix = items, name_prefix

    def __iter__(self) -> Iterator[Row]:
        return self.read_rows(range(self.count_rows()))

    def count_rows(self) -> int:
        return len(self._items)

    def read_rows(self, indices: Sequence[int]) -> Iterator[Row]:
        return map(self._read_row, indices)

    def _read_row(self, index: int) -> Row:
        return Row(f"{self._name_prefix}item {index}", self._items[index])


def select_range(indices: Sequence[int], start: int, stop: int) -> Sequence[int]:
    """Return the ascending `indices` that lie in [start, stop)."""
    return indices[bisect_left(indices, start) : bisect_left(indices, stop)]


def decode_row[Decoded](
    row: Row, decode: Callable[[object], Decoded | None], on_skip: SkipCallback
) -> Decoded | None:
    """Return `decode(row.value)`. If the row is unreadable, call `on_skip` and return None."""
    try:
        if isinstance(row.value, SampleDecodeError):
            raise row.value
        return decode(row.value)
    except SampleDecodeError as error:
        on_skip(row.name, str(error))
        return None


def format_skipped(causes: Mapping[str, str]) -> str:
    """Format the first names in `causes`, each with its cause, on one line."""
    # repr() escapes the line breaks and terminal control sequences that a file name may contain.
    entries = [f"{name!r} ({cause})" for name, cause in islice(causes.items(), MAX_NAMES_IN_MESSAGE)]
    return ", ".join(entries) + (", and others" if len(causes) > len(entries) else "")
