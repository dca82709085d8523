"""Read the names of the models to scan from a text file or a table."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from sslwm.errors import SslwmError
from sslwm.samples.columns import ColumnError
from sslwm.samples.csv_reader import CsvTable
from sslwm.samples.data_file import DataFile
from sslwm.samples.formats import FileFormat, get_file_format
from sslwm.samples.json_reader import JsonFormatError
from sslwm.samples.loading import open_tables
from sslwm.samples.rows import Row, SampleDecodeError
from sslwm.samples.tables import ReadOptions, Table
from sslwm.samples.texts import LineReader
from sslwm.scanning.index import MAX_MODELS

# In order of preference, and in any letter case. The Hub's API uses modelId, id and sha.
MODEL_COLUMNS = (
    *("model", "models", "model_id", "model id", "modelid", "repo_id", "repo", "repository"),
    *("path", "url", "model_name", "model name", "id", "name"),
)
REVISION_COLUMNS = ("revision", "commit", "sha")

_TABLE_FORMATS = (FileFormat.CSV, FileFormat.JSON, FileFormat.PARQUET, FileFormat.EXCEL)
# After a name, the sign needs a space on each side, since "run #2" can be a directory.
_COMMENT = re.compile(r"^#.*|\s#\s.*")
_LIST_MARKER = re.compile(r"^([-*•]|\d+[.)])\s+")
# Quotes, and the separators with which a spreadsheet pads a row.
_ENCLOSING_CHARACTERS = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\"'`,;"


def read_model_list(path: Path, encoding: str | None = None) -> list[str]:
    """Return one name for each line, or for each row of a table's model column.

    A relative path is resolved against the list's directory if it exists there.
    """
    if not path.is_file():
        raise SslwmError(f"There is no list of models at {path}. Check the path.")
    try:
        names = list(islice(filter(None, _read_names(path, encoding)), MAX_MODELS + 1))
    except JsonFormatError:
        raise SslwmError(
            f'{path} is not a JSON list of models. Write ["NAME", ...] or [{{"model": "NAME"}}, ...].'
        ) from None
    if not 0 < len(names) <= MAX_MODELS:
        count = f"over {MAX_MODELS:,}" if names else "no"
        raise SslwmError(f"{path} lists {count} models. Give 1 to {MAX_MODELS:,}, one on each line.")
    return [_resolve_relative_path(name, path) for name in names]


def _read_names(path: Path, encoding: str | None) -> Iterator[str]:
    for column in MODEL_COLUMNS:
        if tables := _find_tables(path, ReadOptions(column, None, encoding)):
            # A JSON record without the revision's field gives an error value in place of a pair.
            revisions = {
                row.name: row.value[1]
                for revision_column in reversed(REVISION_COLUMNS)
                for row in _read_rows(_find_tables(path, ReadOptions(column, revision_column, encoding)))
                if isinstance(row.value, tuple) and row.value[1]
            }
            return (_parse_row(row, str(revisions.get(row.name, ""))) for row in _read_rows(tables))
    return _read_headerless_names(path, encoding)


def _open_tables(path: Path, options: ReadOptions) -> list[Table]:
    """A text file is opened as a table too, since spreadsheets export tab-separated .txt files."""
    is_table = get_file_format(path.name) in _TABLE_FORMATS
    return list(open_tables(path, options)) if is_table else [CsvTable(path, options)]


def _find_tables(path: Path, options: ReadOptions) -> list[Table]:
    """Return the tables in `path` that have the columns in `options`."""
    tables = []
    for table in _open_tables(path, options):
        with suppress(ColumnError):
            _ = table.columns
            tables.append(table)
    return tables


def _read_rows(tables: Sequence[Table]) -> list[Row]:
    rows = list(islice(chain.from_iterable(tables), MAX_MODELS + 1))
    if len(rows) > MAX_MODELS:
        raise SslwmError(f"{tables[0].name} has over {MAX_MODELS:,} rows, the limit of one scan. Split it.")
    return rows


def _read_headerless_names(path: Path, encoding: str | None) -> Iterator[str]:
    file_format = get_file_format(path.name)
    if file_format not in _TABLE_FORMATS:
        yield from map(_parse_row, LineReader(DataFile(path, encoding)))
        return
    for table in _open_tables(path, ReadOptions(encoding=encoding)):
        columns = [name for name in table.head.names if _clean_name(name)]
        if len(columns) > 1:
            raise SslwmError(
                f"{table.name} has {len(columns)} columns, and none is named 'model'. "
                "Add a header row that names the column of models 'model'."
            )
        if file_format is FileFormat.CSV:
            yield from map(_parse_row, LineReader(DataFile(path, encoding)))
        elif columns:
            # A worksheet's first cell is a model. JSON and Parquet store their column names separately.
            yield from map(_clean_name, columns if file_format is FileFormat.EXCEL else [])
            yield from map(
                _parse_row, _read_rows(_find_tables(path, ReadOptions(columns[0], None, encoding)))
            )


def _parse_row(row: Row, revision: str = "") -> str:
    """Return "MODEL" or "MODEL@REVISION", or "" for a comment or an empty cell."""
    model = row.value
    if not isinstance(model, str | None):
        cause = model if isinstance(model, SampleDecodeError) else f"a {type(model).__name__}"
        raise SslwmError(f"{row.name} does not name a model: it has {cause}. Correct or remove it.")
    name, revision = _clean_name(model or ""), _clean_name(revision)
    if not name or not revision or name.endswith(f"@{revision}"):
        return name
    if "@" in name:
        raise SslwmError(f"{row.name} gives {name!r} the second revision {revision!r}. Remove one of them.")
    return f"{name}@{revision}"


def _clean_name(text: str) -> str:
    name = text.strip(_ENCLOSING_CHARACTERS)
    return _LIST_MARKER.sub("", _COMMENT.sub("", name)).strip(_ENCLOSING_CHARACTERS)


def _resolve_relative_path(name: str, list_path: Path) -> str:
    beside_list = str(list_path.parent / name)
    # Unlike Path.exists, these accept any string.
    if not os.path.exists(beside_list):  # noqa: PTH110
        return name
    if os.path.exists(name) and not os.path.samefile(name, beside_list):  # noqa: PTH110, PTH121
        raise SslwmError(
            f"{list_path} lists {name!r}, which exists both beside it and in the current directory. "
            "Give its absolute path."
        )
    return beside_list
