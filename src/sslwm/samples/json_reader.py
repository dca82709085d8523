"""Read JSON Lines files and JSON arrays, whose records are objects or strings."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

from sslwm.errors import SslwmError
from sslwm.samples.columns import TableHead
from sslwm.samples.data_file import MAX_LINE_CHARACTERS, DataFile, LineLengthError, validate_decoded
from sslwm.samples.rows import Row, SampleDecodeError
from sslwm.samples.tables import HEAD_ROWS, Table
from sslwm.samples.texts import LineReader

type JsonRecord = dict[str, object] | SampleDecodeError

_PREFIX_CHARACTERS = 4096
_CHUNK_CHARACTERS = 2**18
_ARRAY_START = re.compile(r"\ufeff?\s*\[\s*")
_ITEM_SEPARATOR = re.compile(r"\s*(?:,\s*|(?=\]))")


class JsonFormatError(SslwmError):
    """A JSON file is neither an array of records nor JSON Lines."""


def parse_record(text: str) -> JsonRecord:
    """Parse one JSON value. A string becomes {"text": string}; other non-objects become an error value."""
    try:
        return _convert_to_record(json.loads(text))
    except ValueError, RecursionError:
        return _convert_to_record(None)


def select_fields(record: JsonRecord, names: Sequence[str]) -> list[object] | SampleDecodeError:
    """Return the values of the fields `names`, or an error value if one is missing."""
    if isinstance(record, SampleDecodeError):
        return record
    if missing := [name for name in names if name not in record]:
        return SampleDecodeError(f"no field {missing[0]!r}")
    return [record[name] for name in names]


def _convert_to_record(value: object) -> JsonRecord:
    if isinstance(value, str):
        return {"text": value}
    return value if isinstance(value, dict) else SampleDecodeError("not a JSON object or string")


class JsonTable(Table):
    """A JSON array, whose offsets are rows, or a JSON Lines file, whose offsets are bytes."""

    def __iter__(self) -> Iterator[Row]:
        return self._build_rows(self._read_records())

    def count_rows(self) -> int:
        return sum(1 for _ in self._read_records())

    def count_offsets(self) -> int | None:
        return self.count_rows() if self._is_array else self._file.count_offsets()

    def read_at_offsets(self, offsets: Sequence[int]) -> Iterator[Row]:
        if not self._is_array:
            return self._build_rows(_parse_lines(LineReader(self._file).read_at_offsets(offsets)))
        requested = set(offsets)
        return self._build_rows(
            entry for index, entry in enumerate(self._read_records()) if index in requested
        )

    @property
    def is_value_list(self) -> bool:
        return self._is_array and isinstance(next(_read_array_items(self._file), None), str)

    @cached_property
    def _is_array(self) -> bool:
        with self._file.open_text() as stream:
            return bool(_ARRAY_START.match(validate_decoded(stream.read(_PREFIX_CHARACTERS))))

    def _read_records(self) -> Iterator[tuple[str, JsonRecord]]:
        """Yield the name and the content of each record."""
        if not self._is_array:
            return _parse_lines(LineReader(self._file))
        name, items = self.name, enumerate(_read_array_items(self._file))
        return ((f"{name} item {index}", _convert_to_record(item)) for index, item in items)

    def _build_rows(self, records: Iterable[tuple[str, JsonRecord]]) -> Iterator[Row]:
        names = self.columns.names
        for name, record in records:
            cells = select_fields(record, names)
            yield Row(name, cells if isinstance(cells, SampleDecodeError) else self._convert_cells(cells))

    def _read_head(self) -> TableHead:
        format_error = JsonFormatError(
            f"{self.name} is neither a JSON array of records nor JSON Lines. "
            'Write [{"text": ...}, ...], or one such object per line.'
        )
        # A one-line document such as {"description": "...", "data": [...]} is not a table with one row.
        may_be_document = not self._is_array and ".json" in map(str.lower, self._path.suffixes)
        try:
            entries = list(islice(self._read_records(), HEAD_ROWS))
        except LineLengthError as error:
            raise format_error if may_be_document else error from None
        records = [record for _, record in entries if isinstance(record, dict)]
        is_nested = any(isinstance(value, list | dict) for record in records for value in record.values())
        if (may_be_document and len(entries) == 1 and is_nested) or (
            entries and 2 * len(records) <= len(entries)
        ):
            raise format_error
        return TableHead(self.name, list(dict.fromkeys(chain(*records))), records)


def _parse_lines(lines: Iterable[Row]) -> Iterator[tuple[str, JsonRecord]]:
    return ((name, parse_record(str(line))) for name, line in lines)


def _read_array_items(file: DataFile) -> Iterator[object]:
    """Yield the items of a top-level array, while buffering little more than one item."""
    decoder = json.JSONDecoder()
    with file.open_text() as stream:
        buffer, position, separator, index = "", 0, _ARRAY_START, 0
        while True:
            match = separator.match(buffer, position)
            if match and not buffer.startswith("]", match.end()):
                try:
                    item, end = decoder.raw_decode(buffer, match.end())
                except ValueError, RecursionError:
                    end = len(buffer)
                # A value that reaches the end of the buffer may continue in the next chunk.
                if end < len(buffer):
                    yield item
                    position, separator, index = end, _ITEM_SEPARATOR, index + 1
                    continue
            buffer, position = buffer[position:], 0
            chunk = stream.read(_CHUNK_CHARACTERS) if len(buffer) <= MAX_LINE_CHARACTERS else None
            if not chunk:
                if chunk is not None and separator.sub("", buffer, count=1).strip() == "]":
                    return
                raise SslwmError(
                    f"Item {index} of the JSON array in {file.path} is invalid, truncated, nested too deeply "
                    f"or over {MAX_LINE_CHARACTERS:,} characters. Correct or remove it."
                )
            buffer += chunk
