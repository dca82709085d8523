"""Create the readers for files of known formats, and select the tables that form one dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from sslwm.errors import SslwmError
from sslwm.samples.arrow_reader import ArrowTable
from sslwm.samples.columns import ColumnError, MissingColumnError, is_column_name, normalize_name
from sslwm.samples.csv_reader import CsvTable, detect_dialect
from sslwm.samples.data_file import DataFile
from sslwm.samples.excel_reader import read_workbook
from sslwm.samples.formats import MIN_SOURCE_SAMPLES, FileFormat, get_file_format
from sslwm.samples.json_reader import JsonFormatError, JsonTable
from sslwm.samples.parquet_reader import ParquetTable
from sslwm.samples.rows import RowReader
from sslwm.samples.sampling import exceeds_scan_budget
from sslwm.samples.tables import ReadOptions, Table
from sslwm.samples.tar_reader import TarTable
from sslwm.samples.texts import LineReader

_TABLE_CLASSES: dict[FileFormat | None, type[Table]] = {
    FileFormat.CSV: CsvTable,
    FileFormat.JSON: JsonTable,
    FileFormat.PARQUET: ParquetTable,
    FileFormat.ARROW: ArrowTable,
    FileFormat.TAR: TarTable,
}


@dataclass(frozen=True)
class ReaderSelection:
    """The readers of a source, and the cause for each data file or worksheet that is not read."""

    readers: Sequence[RowReader]
    ignored: dict[str, str] = field(default_factory=dict)


def open_file(path: Path, options: ReadOptions) -> ReaderSelection:
    """Open one file, which the user named."""
    if path.is_file() and get_file_format(path.name) is FileFormat.TEXT:
        return ReaderSelection([open_text_file(path, options)])
    if not path.is_file() or get_file_format(path.name) not in (*_TABLE_CLASSES, FileFormat.EXCEL):
        raise SslwmError(
            f"{path} is not in a supported format. Give a directory of images or texts, or a .parquet, .csv, "
            ".tsv, .json, .jsonl, .xlsx, .arrow, .tar or .txt file; extract other and nested archives first."
        )
    return select_tables(open_tables(path, options))


def open_text_file(path: Path, options: ReadOptions) -> RowReader:
    """Return a line reader, or a table if the file starts with a header, as spreadsheets' .txt exports do."""
    file = DataFile(path, options.encoding)
    dialect = detect_dialect(file, options.column)
    if dialect and dialect.header.has_input_name and not dialect.header.title_rows:
        names = dialect.header.record.cells
        is_rectangular = 2 * sum(len(cells) == len(names) for _, cells in dialect.records) > len(
            dialect.records
        )
        if len(names) > 1 and is_rectangular and all(is_column_name(name) for name in names if name):
            return CsvTable(path, options)
    return LineReader(file)


def open_tables(path: Path, options: ReadOptions) -> Sequence[Table]:
    """Return the table in `path`, or one table for each worksheet."""
    file_format = get_file_format(path.name)
    if file_format is FileFormat.EXCEL:
        return read_workbook(path, options)
    return [_TABLE_CLASSES[file_format](path, options)]


def select_tables(tables: Sequence[Table]) -> ReaderSelection:
    """Return the `tables` that hold inputs. Raise if they disagree about what the inputs are.

    A table is ignored if it has no input column, if it is a bare list beside other tables, or if it has only
    a few rows and none of the columns that the other tables are read from.
    """
    if exceeds_scan_budget(tables):
        return ReaderSelection(tables)  # Only the shards that a draw selects are opened.
    errors: dict[Table, SslwmError] = {}
    for table in tables:
        try:
            _ = table.columns
        except (MissingColumnError, JsonFormatError) as error:
            errors[table] = error
        except ColumnError as error:
            if _has_many_rows(table):
                raise
            errors[table] = error
    usable_tables = [table for table in tables if table not in errors]
    if not usable_tables:
        raise next(iter(errors.values()))
    usable_tables = [table for table in usable_tables if not table.is_value_list] or usable_tables
    main_tables = [
        table for table in usable_tables if table.columns.is_matched_by_name or _has_many_rows(table)
    ]
    main_columns = {table.columns.names for table in main_tables or usable_tables}
    selected_tables = [table for table in usable_tables if table.columns.names in main_columns]
    _check_same_inputs([table for table in selected_tables if table.head.records])
    ignored_tables = set(tables) - set(selected_tables)
    return ReaderSelection(
        selected_tables, {table.name: "no input column" for table in tables if table in ignored_tables}
    )


def _has_many_rows(table: Table) -> bool:
    return len(table.head.records) >= MIN_SOURCE_SAMPLES


def _check_same_inputs(tables: Sequence[Table]) -> None:
    """Raise if `tables` mix images and texts, or if an inferred column differs from another table's."""
    for previous, table in pairwise(tables):
        first, second = previous.columns, table.columns
        is_same_column = normalize_name(first.names[0]) == normalize_name(second.names[0])
        are_named = first.is_matched_by_name and second.is_matched_by_name
        if not is_same_column and (not are_named or first.has_images != second.has_images):
            raise SslwmError(
                f"The input column is ambiguous: {previous.name} has {first.names[0]!r}, and "
                f"{table.name} has {second.names[0]!r}. Name one with --column, or name one file."
            )
