"""Tables stored as rows of cells (CSV files and worksheets), whose header row must be located."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from sslwm.errors import SslwmError
from sslwm.samples.columns import (
    STANDARD_NAMES,
    TableHead,
    are_free_texts,
    are_images,
    is_column_name,
    is_number,
    normalize_name,
)
from sslwm.samples.rows import Row, SampleDecodeError
from sslwm.samples.tables import HEAD_ROWS, Table

# The header must be among this many non-empty rows.
HEADER_SEARCH_ROWS = 50
# The last line of a table that was copied from Markdown.
_CODE_FENCE_ROW = ["```"]
_TOTAL_LABEL = re.compile(r"[\W\d]*+(grand |sub-?)?totals?[\W\d]*+", re.IGNORECASE)


class Record(NamedTuple):
    """The cells of a non-empty row, and the number of the line on which it ends."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Header:
    """A table's header row."""

    record: Record
    title_rows: list[list[str]]
    """The cells of the rows above the header."""
    has_input_name: bool
    """Whether the header contains the requested column or, if none is requested, a standard name."""
    is_ambiguous: bool
    """Whether the rows directly above could be another header and its data."""


def find_header(records: Sequence[Record], column: str | None) -> Header | None:
    """Locate the header among the first `records` of a table. Return None if there are no records."""
    if not records:
        return None
    input_names = STANDARD_NAMES if column is None else {normalize_name(column)}
    header = _select_header_record(records, input_names, is_requested=column is not None)
    records_above = records[: records.index(header)]
    full_lines = {
        record.line_number for record in records_above if _count_cells(record) >= _count_cells(header)
    }
    return Header(
        record=header,
        title_rows=[record.cells for record in records_above],
        has_input_name=bool(_find_indices(header, input_names)),
        is_ambiguous=column is None and {header.line_number - 1, header.line_number - 2} <= full_lines,
    )


def _select_header_record(records: Sequence[Record], input_names: set[str], *, is_requested: bool) -> Record:
    """Return the first row that is as wide as most rows, unless another is evidently the header.

    A data cell can equal an input name. So a later row is the header only if its other cells could be names
    too and, unless the name was requested, the cells below the name are inputs.
    """
    [(common_width, _)] = Counter(map(_get_width, records)).most_common(1)
    wide_records = [record for record in records if _get_width(record) >= common_width]
    default = wide_records[0]
    if _count_cells(default) >= common_width and _is_above_inputs(default, STANDARD_NAMES, records):
        wide_records = [default]
    for record in wide_records:
        indices = _find_indices(record, input_names)
        has_header_form = indices and (record is default or _has_only_names(record, indices))
        if has_header_form and (is_requested or _is_above_inputs(record, input_names, records)):
            return record
    # A header is narrower than its rows if their texts contain unquoted delimiters.
    fallbacks = [default, *reversed(records[: records.index(default)])]
    return next((record for record in fallbacks if _find_indices(record, input_names)), default)


def _find_indices(record: Record, names: set[str]) -> list[int]:
    return [index for index, cell in enumerate(record.cells) if normalize_name(cell) in names]


def _get_width(record: Record) -> int:
    """Return the number of cells without the trailing blank ones, with which spreadsheets pad titles."""
    return max(index for index, cell in enumerate(record.cells) if cell.strip()) + 1


def _count_cells(record: Record) -> int:
    return sum(1 for cell in record.cells if cell.strip())


def _has_only_names(record: Record, input_indices: Sequence[int]) -> bool:
    """Return whether most of the cells outside `input_indices` could be column names."""
    cells = [cell for index, cell in enumerate(record.cells) if index not in input_indices and cell.strip()]
    return 2 * sum(is_column_name(cell) and not is_number(cell) for cell in cells) >= len(cells)


def _is_above_inputs(record: Record, names: set[str], records: Sequence[Record]) -> bool:
    """Return whether `record` has one of `names` above a column of free texts or image paths."""
    rows_below = [cells for _, cells in records[records.index(record) + 1 :]]
    columns = (
        [cells[index].strip() for cells in rows_below if index < len(cells) and cells[index].strip()]
        for index in _find_indices(record, names)
    )
    return any(are_free_texts(values) or are_images(values) for values in columns)


class GridTable(Table):
    """Reads the rows below the header, and omits repeated titles, repeated headers and totals."""

    def __iter__(self) -> Iterator[Row]:
        second_header_line = self._find_second_header()
        for line_number, cells in self._read_body():
            row = self._build_row(f"{self.name} line {line_number}", cells)
            if row and line_number == second_header_line:
                yield Row(row.name, SampleDecodeError("a second header row"))
            elif row:
                yield row

    @abstractmethod
    def _find_header(self) -> Header | None:
        """Locate the header. Return None if the table is empty."""

    @abstractmethod
    def _read_body(self) -> Iterator[Record]:
        """Yield the non-empty rows below the header."""

    @cached_property
    def _header(self) -> Header:
        header = self._find_header()
        if header is None:
            return Header(Record(0, []), title_rows=[], has_input_name=False, is_ambiguous=False)
        if header.is_ambiguous:
            raise SslwmError(
                f"The header of {self.name} is ambiguous: it could be line {header.record.line_number} "
                "or an earlier line. Name the input column with --column."
            )
        return header

    @cached_property
    def _column_indices(self) -> list[int]:
        return [self._header.record.cells.index(name) for name in self.columns.names]

    def _read_head(self) -> TableHead:
        names = self._header.record.cells
        records = islice(self._read_body(), HEAD_ROWS)
        return TableHead(self.name, names, [dict(zip(names, cells, strict=False)) for _, cells in records])

    def _build_row(self, name: str, cells: list[str]) -> Row | None:
        """Return the row of `cells`, or None if they repeat a title or the header, or hold totals."""
        selected = [cells[index] if index < len(cells) else None for index in self._column_indices]
        is_header = normalize_name(selected[0] or "") == normalize_name(self.columns.names[0])
        is_total = _TOTAL_LABEL.fullmatch(" ".join(cells[: self._column_indices[0] + 1]))
        if is_header or is_total or cells == _CODE_FENCE_ROW or cells in self._header.title_rows:
            return None
        if any(map(str.strip, cells[len(self._header.record.cells) :])):
            return Row(name, SampleDecodeError("more cells than the header has; quote texts with separators"))
        return Row(name, self._convert_cells(selected))

    def _find_second_header(self) -> int | None:
        """Return the first body row's line number if it has words above the table's numeric columns."""
        selected_indices = self._column_indices
        records = list(islice(self._read_body(), HEAD_ROWS))
        columns = zip(*(record.cells for record in records), strict=False)
        first_cells = [
            first_cell
            for index, (first_cell, *other_cells) in enumerate(columns)
            if index not in selected_indices and len(other_cells) > 1 and all(map(is_number, other_cells))
        ]
        is_header = any(map(str.strip, first_cells)) and not any(map(is_number, first_cells))
        return records[0].line_number if is_header else None
