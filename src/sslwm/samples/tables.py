"""The base class of readers with named columns: column selection, and conversion of cells to row values."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sslwm.samples.columns import (
    STANDARD_NAMES,
    MissingColumnError,
    TableHead,
    are_images,
    find_named_column,
    infer_column,
    normalize_name,
)
from sslwm.samples.data_file import DataFile
from sslwm.samples.images import are_image_names
from sslwm.samples.rows import RowReader, SampleDecodeError

# The number of rows that are inspected to determine what a column holds.
HEAD_ROWS = 16


@dataclass(frozen=True)
class ReadOptions:
    """The values of --column, --pair-column and --encoding."""

    column: str | None = None
    pair_column: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that a table's rows are read from."""

    names: tuple[str, ...]
    """The input column, followed by the pair column if there is one."""
    is_matched_by_name: bool
    """False if the input column was inferred from its values alone."""
    has_images: bool
    has_image_paths: bool


class Table(RowReader):
    """A file with named columns. It is not read until an attribute or a row is requested."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self._file = DataFile(path, options.encoding)

    @property
    def name(self) -> str:
        return str(self._path)

    @cached_property
    def head(self) -> TableHead:
        return self._read_head()

    @cached_property
    def columns(self) -> ColumnSelection:
        """The selected columns. Raises ColumnError if they are missing or ambiguous."""
        if not self.head.names:
            raise MissingColumnError(f"{self.name} has no rows. Check the path.")
        requested, pair_column = self._options.column, self._options.pair_column
        column = (
            self._infer_column() if requested is None else find_named_column(self.head, requested, "--column")
        )
        pair_names = (
            [] if pair_column is None else [find_named_column(self.head, pair_column, "--pair-column")]
        )
        values = self.head.get_values(column)
        return ColumnSelection(
            names=(column, *pair_names),
            is_matched_by_name=requested is not None or normalize_name(column) in STANDARD_NAMES,
            has_images=are_images(values),
            has_image_paths=are_image_names(values),
        )

    @property
    def is_value_list(self) -> bool:
        """Whether the file is a bare list of strings, which may be class names and not samples."""
        return False

    def get_scan_size(self) -> int:
        return self._file.get_scan_size()

    @abstractmethod
    def _read_head(self) -> TableHead:
        """Read the column names and up to HEAD_ROWS records."""

    def _infer_column(self) -> str:
        return infer_column(self.head, self._options.pair_column)

    def _convert_cells(self, cells: Sequence[object]) -> object:
        """Convert one row's cells in the selected columns to a text, a pair, image bytes or an image path."""
        if len(cells) == 2:
            return tuple(cells)
        cell = cells[0]
        if isinstance(cell, dict) and "bytes" in cell:
            return cell["bytes"] or self._resolve_image_path(cell.get("path"))
        return self._resolve_image_path(cell) if self.columns.has_image_paths else cell

    def _resolve_image_path(self, cell: object) -> Path | SampleDecodeError | None:
        if not isinstance(cell, str) or not cell.strip():
            return None
        directory = Path(os.path.normpath(self._path.parent.absolute()))
        path = Path(os.path.normpath(directory / cell.strip().replace("\\", "/")))
        # Samples are sent to the suspect, so a third party's table must not refer to the user's other files.
        if not path.is_relative_to(directory):
            return SampleDecodeError("the path is outside the table's directory")
        return path
