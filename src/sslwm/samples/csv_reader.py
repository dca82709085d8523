"""Read CSV and TSV files: delimiter detection, quoting, and seeking by byte offset."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from sslwm.errors import SslwmError
from sslwm.samples.columns import is_number
from sslwm.samples.data_file import MAX_LINE_CHARACTERS, DataFile
from sslwm.samples.grids import HEADER_SEARCH_ROWS, GridTable, Header, Record, find_header
from sslwm.samples.rows import Row
from sslwm.samples.texts import LineReader

_DELIMITERS = ",\t;|"
# Used for single-column files, in which spreadsheets do not quote the delimiters of other locales.
_UNUSED_DELIMITER = "\x1f"
# The number of rows that are searched for cells with line breaks before byte offsets are used.
_LINE_BREAK_CHECK_ROWS = 5000
# The number of rows of a TSV file that are searched for quotes that do not enclose a cell.
_QUOTING_CHECK_ROWS = 10_001
# With fewer lines than this, a text can match the table's columns by coincidence.
_MIN_CONCLUSIVE_LINES = 3


@dataclass(frozen=True)
class Dialect:
    """The delimiter of a file, the header that it yields, and the first records below that header."""

    delimiter: str
    header: Header
    records: list[Record]


def detect_dialect(file: DataFile, column: str | None) -> Dialect | None:
    """Return the best dialect for the first rows of `file`, or None if it is empty.

    In order of priority, the best has an input column's name, several columns, and rows of equal length.
    """
    scored_dialects = []
    for delimiter in _DELIMITERS:
        records: list[Record] = []
        with suppress(csv.Error):
            records.extend(
                islice(_parse_lines(file.read_lines(), delimiter, strict=False), HEADER_SEARCH_ROWS)
            )
        if not records and not any(map(str.strip, file.read_lines())):
            return None
        if header := find_header(records, column):
            width = len(header.record.cells)
            score = (header.has_input_name, width > 1, sum(len(cells) == width for _, cells in records))
            body = records[len(header.title_rows) + 1 :]
            scored_dialects.append(
                (score, Dialect(delimiter if width > 1 else _UNUSED_DELIMITER, header, body))
            )
    return max(scored_dialects, key=lambda entry: entry[0])[1] if scored_dialects else None


def _parse_lines(
    lines: Iterable[str], delimiter: str, *, strict: bool = True, is_quoted: bool = True
) -> Iterator[Record]:
    """Yield the records that have a non-blank cell."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    return (Record(reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


class CsvTable(GridTable):
    """A delimited text file. Offsets are bytes."""

    def count_offsets(self) -> int | None:
        """Return None if cells contain line breaks, because a line can then start inside a cell."""
        if any(map(_has_line_break, islice(self._read_body(), _LINE_BREAK_CHECK_ROWS))):
            return None
        return self._file.count_offsets()

    def read_at_offsets(self, offsets: Sequence[int]) -> Iterator[Row]:
        for name, line in LineReader(self._file).read_at_offsets(offsets):
            # A line that is not a complete row belongs to a multi-line cell, and is omitted.
            with suppress(csv.Error):
                for _, cells in _parse_lines([str(line)], self._delimiter, is_quoted=self._is_quoted):
                    if len(cells) == len(self.head.names) and (row := self._build_row(name, cells)):
                        yield row

    @cached_property
    def _dialect(self) -> Dialect | None:
        return detect_dialect(self._file, self._options.column)

    @property
    def _delimiter(self) -> str:
        return self._dialect.delimiter if self._dialect else _UNUSED_DELIMITER

    @cached_property
    def _is_quoted(self) -> bool:
        """False for TSV files, such as GLUE's, in which quotes are ordinary characters."""
        if self._delimiter != "\t":
            return True
        try:
            max(islice(self._parse_body(is_quoted=True), _QUOTING_CHECK_ROWS), default=None)
        except csv.Error:
            return False
        return True

    @cached_property
    def _reference_columns(self) -> list[tuple[set[str], bool]]:
        """For each column, its cells in the first single-line rows, and whether most of them are numbers."""
        records = (
            [record for record in self._dialect.records if not _has_line_break(record)]
            if self._dialect
            else []
        )
        columns = (
            [cells[index] for _, cells in records if index < len(cells)]
            for index in range(len(self._header.record.cells))
        )
        return [(set(cells), 2 * sum(map(is_number, cells)) > len(cells)) for cells in columns]

    def _find_header(self) -> Header | None:
        return self._dialect.header if self._dialect else None

    def _read_body(self) -> Iterator[Record]:
        if self._dialect is None:
            return
        line_number = self._header.record.line_number
        try:
            for record in self._parse_body(is_quoted=self._is_quoted):
                is_single_line = record.line_number == line_number + 1
                line_number = record.line_number
                yield from (record,) if is_single_line else self._split_merged_rows(record)
        except csv.Error as error:
            raise SslwmError(
                f"{self.name} cannot be parsed after line {line_number} ({error}). "
                'Close each quote, and write a quote inside a text as "".'
            ) from None

    def _parse_body(self, *, is_quoted: bool) -> Iterator[Record]:
        header_line = self._header.record.line_number
        lines = islice(self._file.read_lines(), header_line, None)
        for line_number, cells in _parse_lines(lines, self._delimiter, is_quoted=is_quoted):
            yield Record(header_line + line_number, cells)

    def _split_merged_rows(self, record: Record) -> list[Record]:
        """Split a quoted multi-line cell whose lines are rows of the table, joined by two stray quotes."""
        indices = [index for index, cell in enumerate(record.cells) if "\n" in cell]
        if len(indices) != 1 or self._delimiter not in record.cells[indices[0]]:
            return [record]
        [index] = indices
        rows = [line.split(self._delimiter) for line in f'"{record.cells[index]}"'.split("\n")]
        rows[0] = record.cells[:index] + rows[0]
        rows[-1] = rows[-1] + record.cells[index + 1 :]
        numbered_rows = enumerate(rows, start=record.line_number - len(rows) + 1)
        records = [
            Record(line_number, cells) for line_number, cells in numbered_rows if any(map(str.strip, cells))
        ]
        is_conclusive = self._delimiter == "\t" or len(records) >= _MIN_CONCLUSIVE_LINES
        matches = [
            self._matches_columns(cells, index, allow_new_values=is_conclusive) for _, cells in records
        ]
        return records if matches[0] and matches[-1] and 2 * sum(matches) > len(matches) else [record]

    def _matches_columns(self, cells: list[str], text_index: int, *, allow_new_values: bool) -> bool:
        """Return whether `cells` resemble the first rows in every column except `text_index`."""
        # In prose, a space follows a comma or a semicolon.
        if len(cells) != len(self._reference_columns) or any(cell.startswith(" ") for cell in cells[1:]):
            return False
        return all(
            is_number(cell) if is_numeric else allow_new_values or cell in known_values
            for index, (cell, (known_values, is_numeric)) in enumerate(
                zip(cells, self._reference_columns, strict=True)
            )
            if index != text_index
        )


def _has_line_break(record: Record) -> bool:
    return any("\n" in cell for cell in record.cells)
