"""Read Parquet files in small batches, and only in the row groups that hold a requested row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq

from sslwm.samples.arrow_reader import ColumnarTable, list_input_columns, translate_arrow_errors
from sslwm.samples.columns import TableHead
from sslwm.samples.data_file import check_expansion
from sslwm.samples.rows import Row, select_range
from sslwm.samples.tables import HEAD_ROWS

# A row group that expands to at most this size is accepted at any compression ratio.
MAX_UNCHECKED_ROW_GROUP_BYTES = 256 * 2**20
_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20


class ParquetTable(ColumnarTable):
    def count_rows(self) -> int:
        with open_parquet(self._path) as file:
            return int(file.metadata.num_rows)

    def read_rows(self, indices: Sequence[int]) -> Iterator[Row]:
        names = list(self.columns.names)
        with open_parquet(self._path) as file:
            stop = 0
            for group_index in range(file.num_row_groups):
                start, stop = stop, stop + file.metadata.row_group(group_index).num_rows
                if group_indices := select_range(indices, start, stop):
                    batches = file.iter_batches(_BATCH_ROWS, [group_index], names, use_threads=False)
                    yield from self._read_from_batches(batches, start, group_indices)

    def _read_head(self) -> TableHead:
        with open_parquet(self._path) as file:
            self._check_expansion(file.metadata)
            names = list_input_columns(file.schema_arrow)
            batch = next(file.iter_batches(HEAD_ROWS, columns=names, use_threads=False), None)
            return TableHead(self.name, file.schema_arrow.names, batch.to_pylist() if batch else [])

    def _check_expansion(self, metadata: pq.FileMetaData) -> None:
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            if group.total_byte_size > MAX_UNCHECKED_ROW_GROUP_BYTES:
                compressed_bytes = sum(
                    group.column(index).total_compressed_size for index in range(group.num_columns)
                )
                check_expansion(self._path, compressed_bytes, group.total_byte_size)


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open `path` with pyarrow. Errors in the block are raised as SslwmError."""
    with path.open("rb") as stream, translate_arrow_errors(path, "Parquet"):
        # Without a buffer size, pyarrow loads a whole row group, which may be the whole file.
        yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
