"""Read WebDataset shards: tar archives in which the files of one sample share a name up to its first dot."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from io import BytesIO
from itertools import chain
from typing import IO, NamedTuple

from sslwm.errors import SslwmError
from sslwm.samples.columns import ColumnError, TableHead, format_column_error
from sslwm.samples.data_file import build_format_error, decode_stream, is_hidden, validate_decoded
from sslwm.samples.formats import MIN_SOURCE_SAMPLES, FileFormat, get_file_format, is_documentation
from sslwm.samples.json_reader import JsonRecord, parse_record, select_fields
from sslwm.samples.rows import Row, SampleDecodeError
from sslwm.samples.tables import HEAD_ROWS, Table
from sslwm.samples.texts import read_document

MAX_MEMBER_BYTES = 256 * 2**20
# The column that holds the images of every extension.
_IMAGE_COLUMN = "image"
_TEXT_COLUMNS = ("txt", "text")
_JSON_COLUMN = "json"


class Member(NamedTuple):
    """A regular file in the archive. `offset` is the position of its content, in bytes."""

    offset: int
    size: int
    name: str

    @property
    def sample_key(self) -> str:
        directory, _, base_name = self.name.rpartition("/")
        return f"{directory}/{base_name.partition('.')[0]}"


class TarTable(Table):
    """A shard whose columns are its members' extensions, "image", and the fields of its .json members.

    Members are read in place and never extracted.
    """

    def __iter__(self) -> Iterator[Row]:
        return self.read_rows(range(self.count_rows()))

    def count_rows(self) -> int:
        return len(self._row_members)

    def read_rows(self, indices: Sequence[int]) -> Iterator[Row]:
        members = self._row_members
        with self._file.open_binary() as stream:
            for index in indices:
                yield Row(
                    f"{self.name} member {members[index].name}", self._read_value(stream, members[index])
                )

    def get_scan_size(self) -> int:
        return self._path.stat().st_size

    @cached_property
    def _members_by_column(self) -> dict[str, list[Member]]:
        """The members of each column, in archive order."""
        columns = defaultdict(list)
        containers = []
        for member in self._list_members():
            base_name = member.name.rpartition("/")[2].lower()
            file_format = get_file_format(base_name)
            if file_format is FileFormat.IMAGE:
                columns[_IMAGE_COLUMN].append(member)
            elif is_documentation(base_name):
                continue
            elif file_format not in (FileFormat.TEXT, None) and not base_name.endswith(".json"):
                containers.append(member)
            if extension := base_name.partition(".")[2]:
                columns[extension].append(member)
        self._check_containers(containers, columns)
        return dict(columns)

    @cached_property
    def _row_members(self) -> list[Member]:
        names = self.columns.names
        if self._members_by_column.keys().isdisjoint(names):
            return self._members_by_column[_JSON_COLUMN]
        if len(names) > 1:
            raise SslwmError(
                f"Pairs in {self.name} must be two fields of its .json members. "
                "Name such fields with --column and --pair-column."
            )
        return self._members_by_column[names[0]]

    def _check_containers(self, containers: Sequence[Member], columns: Mapping[str, list[Member]]) -> None:
        """Raise if the archive's data is inside tables or nested archives, which are not opened."""
        inputs = chain(*(columns.get(name, ()) for name in (_IMAGE_COLUMN, *_TEXT_COLUMNS, _JSON_COLUMN)))
        sample_keys = {member.sample_key for member in inputs} if containers else set()
        names = [member.name for member in containers if member.sample_key not in sample_keys]
        if names and len(sample_keys) < MIN_SOURCE_SAMPLES:
            raise SslwmError(
                f"{self.name} contains tables or archives, such as {names[0]!r}, "
                "which are not read inside an archive. Extract it first."
            )

    def _list_members(self) -> Iterator[Member]:
        with self._file.open_binary() as stream:
            try:
                with tarfile.TarFile(fileobj=stream, stream=True) as archive:
                    for info in archive:
                        if info.isreg() and not info.issparse() and not is_hidden(info.name):
                            yield Member(info.offset_data, info.size, info.name)
                    # tarfile treats a damaged header as the end of the archive, which is really all zeros.
                    stream.seek(archive.offset)
                    if any(stream.read(tarfile.BLOCKSIZE)):
                        raise tarfile.ReadError(f"invalid header at byte {archive.offset}")
            except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
                raise build_format_error(self._path, "a tar archive", error) from None

    def _read_head(self) -> TableHead:
        members = self._members_by_column.get(_JSON_COLUMN, [])[:HEAD_ROWS]
        with self._file.open_binary() as stream:
            records = [
                record for member in members if isinstance(record := self._read_json(stream, member), dict)
            ]
        names = dict.fromkeys(chain(self._members_by_column, *records))
        # A member takes precedence over a JSON field of the same name.
        fields = [
            {name: record[name] for name in record.keys() - self._members_by_column} for record in records
        ]
        return TableHead(self.name, list(names), fields)

    def _infer_column(self) -> str:
        """Return the images if most samples have exactly one, else the text members, else a JSON field."""
        columns = self._members_by_column
        if images := columns.get(_IMAGE_COLUMN):
            sample_count = len({member.sample_key for member in chain(*columns.values())})
            has_unique_keys = len({member.sample_key for member in images}) == len(images)
            if not has_unique_keys or 2 * len(images) <= sample_count:
                raise ColumnError(format_column_error(self.head))
            return _IMAGE_COLUMN
        return next((name for name in _TEXT_COLUMNS if name in columns), None) or super()._infer_column()

    def _read_value(self, stream: IO[bytes], member: Member) -> object:
        if self.columns.names[0] not in self._members_by_column:
            cells = select_fields(self._read_json(stream, member), self.columns.names)
            return cells if isinstance(cells, SampleDecodeError) else self._convert_cells(cells)
        content = _read_member(stream, member)
        if isinstance(content, SampleDecodeError) or get_file_format(member.name) is FileFormat.IMAGE:
            return content
        with decode_stream(BytesIO(content), self.name, self._options.encoding) as text_stream:
            return read_document(text_stream)

    def _read_json(self, stream: IO[bytes], member: Member) -> JsonRecord:
        content = _read_member(stream, member)
        if isinstance(content, SampleDecodeError):
            return content
        with decode_stream(BytesIO(content), self.name, self._options.encoding) as text_stream:
            return parse_record(validate_decoded(text_stream.read()))


def _read_member(stream: IO[bytes], member: Member) -> bytes | SampleDecodeError:
    if member.size > MAX_MEMBER_BYTES:
        return SampleDecodeError(f"over {MAX_MEMBER_BYTES:,} bytes")
    stream.seek(member.offset)
    return stream.read(member.size)
