"""Read the worksheets of an .xlsx workbook with openpyxl."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from sslwm.errors import SslwmError
from sslwm.samples.data_file import build_format_error, check_expansion
from sslwm.samples.grids import HEADER_SEARCH_ROWS, GridTable, Header, Record, find_header
from sslwm.samples.tables import ReadOptions

# A workbook is held in memory. Empty cells count if a later cell of their row is stored.
MAX_WORKBOOK_CELLS = 10_000_000
MAX_WORKBOOK_XML_BYTES = 512 * 2**20


class WorksheetTable(GridTable):
    """The non-empty rows of one worksheet."""

    def __init__(self, path: Path, options: ReadOptions, title: str, records: list[Record]) -> None:
        super().__init__(path, options)
        self._title, self._records = title, records

    @property
    def name(self) -> str:
        return f"{self._path} sheet {self._title!r}"

    def _find_header(self) -> Header | None:
        return find_header(self._records[:HEADER_SEARCH_ROWS], self._options.column)

    def _read_body(self) -> Iterator[Record]:
        return islice(self._records, len(self._header.title_rows) + 1, None)


def read_workbook(path: Path, options: ReadOptions) -> list[WorksheetTable]:
    """Return the visible, non-empty worksheets. A formula yields the result that was saved with it."""
    from openpyxl import load_workbook  # Deferred, because the import takes 0.2 seconds.

    tables, remaining_cells = [], MAX_WORKBOOK_CELLS
    # openpyxl warns about styles and extensions that do not affect cell values.
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        try:
            _check_workbook_size(path)
            with closing(load_workbook(stream, read_only=True, data_only=True, keep_links=False)) as workbook:
                for sheet in workbook.worksheets:
                    if sheet.sheet_state != "visible":
                        continue
                    sheet.reset_dimensions()  # Some writers declare a range that omits rows.
                    records, cell_count = _read_records(path, sheet.values, remaining_cells)
                    remaining_cells -= cell_count
                    if records:
                        tables.append(WorksheetTable(path, options, sheet.title, records))
        except SslwmError:
            raise
        except Exception as error:  # The zip and XML parsers raise almost any type on damaged files.
            raise build_format_error(path, "an unencrypted .xlsx workbook", error) from None
    return tables or [WorksheetTable(path, options, "", [])]


def _check_workbook_size(path: Path) -> None:
    # zipfile never returns more than a member's declared size.
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    check_expansion(path, path.stat().st_size, sum(member.file_size for member in members))
    if (
        sum(member.file_size for member in members if member.filename.endswith(".xml"))
        > MAX_WORKBOOK_XML_BYTES
    ):
        raise SslwmError(f"{path} has over {MAX_WORKBOOK_XML_BYTES:,} bytes of XML. Export the sheet as CSV.")


def _read_records(path: Path, rows: Iterable[Sequence[object]], max_cells: int) -> tuple[list[Record], int]:
    """Return the non-empty `rows` as strings, and the number of cells read. Errors such as #N/A are empty."""
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    records, cell_count = [], 0
    for row_number, values in enumerate(rows, start=1):
        cell_count += max(1, len(values))
        if cell_count > max_cells:
            raise SslwmError(f"{path} has over {MAX_WORKBOOK_CELLS:,} cells. Export the sheet as CSV.")
        cells = ["" if value is None or value in ERROR_CODES else unescape(str(value)) for value in values]
        if any(map(str.strip, cells)):
            records.append(Record(row_number, cells))
    return records, cell_count
