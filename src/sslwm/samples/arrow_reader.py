"""Read Arrow IPC files, which `datasets.save_to_disk` and Feather write, through a memory map."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa

from sslwm.errors import SslwmError
from sslwm.samples.columns import TableHead
from sslwm.samples.data_file import build_format_error, check_expansion
from sslwm.samples.rows import Row, select_range
from sslwm.samples.tables import HEAD_ROWS, Table

# The IPC file format starts with these bytes, and the IPC stream format does not.
_FILE_FORMAT_MAGIC = b"ARROW1"


@contextmanager
def translate_arrow_errors(path: Path, format_name: str) -> Iterator[None]:
    """Raise pyarrow's errors about `path` as SslwmError."""
    try:
        yield
    except MemoryError:
        raise SslwmError(
            f"{path} has a value or a page that does not fit in memory. "
            "Write it again without the oversized rows, or in smaller batches."
        ) from None
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise build_format_error(path, format_name, error) from None


def list_input_columns(schema: pa.Schema) -> list[str]:
    """Return the columns whose type can hold a text or an image.

    The others may be large, or have no Python equivalent, as nanosecond timestamps have none.
    """
    return [
        field.name
        for field in schema
        if (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
        or not (pa.types.is_nested(field.type) or pa.types.is_temporal(field.type))
    ]


class ColumnarTable(Table):
    """A table that pyarrow reads in record batches. Only the requested cells become Python objects."""

    def __iter__(self) -> Iterator[Row]:
        return self.read_rows(range(self.count_rows()))

    def _read_from_batches(
        self, batches: Iterable[pa.RecordBatch], start: int, indices: Sequence[int]
    ) -> Iterator[Row]:
        """Yield the rows at the ascending `indices`. The first batch begins at row `start`."""
        for batch in batches:
            if batch_indices := select_range(indices, start, start + len(batch)):
                columns = [batch[name] for name in self.columns.names]
                for index in batch_indices:
                    cells = [self._read_cell(column, index - start) for column in columns]
                    yield Row(f"{self.name} row {index}", self._convert_cells(cells))
            start += len(batch)
            if not indices or start > indices[-1]:
                return

    def _read_cell(self, column: pa.Array, index: int) -> object:
        return column[index].as_py()


class ArrowTable(ColumnarTable):
    def count_rows(self) -> int:
        with self._open_batches() as (_, batches):
            return sum(map(len, batches))

    def read_rows(self, indices: Sequence[int]) -> Iterator[Row]:
        with self._open_batches() as (_, batches):
            yield from self._read_from_batches(batches, 0, indices)

    def _read_head(self) -> TableHead:
        with self._open_batches() as (schema, batches):
            names = list_input_columns(schema)
            records = (
                {name: self._read_cell(batch[name], index) for name in names}
                for batch in batches
                for index in range(len(batch))
            )
            return TableHead(self.name, schema.names, list(islice(records, HEAD_ROWS)))

    def _read_cell(self, column: pa.Array, index: int) -> object:
        # The IPC reader does not check offsets, and a damaged one would be read out of bounds.
        cell = column.slice(index, 1)
        cell.validate(full=True)
        return cell[0].as_py()

    @contextmanager
    def _open_batches(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with self._path.open("rb") as stream:
            is_file_format = stream.read(len(_FILE_FORMAT_MAGIC)) == _FILE_FORMAT_MAGIC
        with translate_arrow_errors(self._path, "Arrow"), pa.memory_map(str(self._path)) as memory_map:
            if is_file_format:
                reader = pa.ipc.open_file(memory_map)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(memory_map)
            yield reader.schema, map(self._validate_batch, batches)

    def _validate_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch.validate()
        check_expansion(self._path, self._file.size, batch.get_total_buffer_size())
        return batch
