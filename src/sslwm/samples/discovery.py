"""Find the files that hold the samples in a directory or among the matches of a glob pattern."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from statistics import median

from pydantic import BaseModel, Field, ValidationError

from sslwm.errors import SslwmError
from sslwm.samples.columns import ColumnError, MissingColumnError, are_free_texts
from sslwm.samples.data_file import HIDDEN_PREFIXES, DataFile, build_format_error
from sslwm.samples.formats import (
    MIN_SOURCE_SAMPLES,
    FileFormat,
    get_file_format,
    is_documentation,
    is_metadata,
    remove_compression_suffix,
)
from sslwm.samples.images import ImageFileReader, are_image_names
from sslwm.samples.json_reader import JsonFormatError
from sslwm.samples.loading import ReaderSelection, open_tables, open_text_file, select_tables
from sslwm.samples.sampling import exceeds_scan_budget
from sslwm.samples.tables import HEAD_ROWS, ReadOptions, Table
from sslwm.samples.texts import DocumentReader, LineReader

# Text files are read line by line if their median size exceeds this.
MAX_DOCUMENT_BYTES = 10_000
_MEDIAN_SAMPLE_SIZE = 100
# Every set of shards has a number that starts with 0. A download such as cifar10.tar.gz has none.
_SHARD_NAME = re.compile(r"(?<!\d)0\d*\.(tar(\.\w+)?|tgz)$", re.IGNORECASE)
_TOKEN_SEPARATOR = re.compile(r"[\s,;|]+")


class DataKind(Enum):
    """The groups of files that cannot be read together."""

    IMAGES = "images"
    TABLES = "tables"
    SHARDS = "tar archives"
    TEXTS = "text files"


# Used if every file looks auxiliary, as in a tiny dataset or beside an unnumbered archive.
_FALLBACK_ORDER = (DataKind.SHARDS, DataKind.IMAGES, DataKind.TABLES, DataKind.TEXTS)
_KIND_BY_FORMAT: dict[FileFormat | None, DataKind] = {
    FileFormat.IMAGE: DataKind.IMAGES,
    FileFormat.TEXT: DataKind.TEXTS,
    FileFormat.TAR: DataKind.SHARDS,
}


class _ShardEntry(BaseModel):
    filename: str


class _DatasetState(BaseModel):
    """The state.json file that `datasets.Dataset.save_to_disk` writes."""

    shards: list[_ShardEntry] = Field(alias="_data_files")


@dataclass(frozen=True)
class FileListing:
    """The data files of the source that messages call `source_name`. Names are relative to `root`."""

    source_name: str
    root: Path
    names: dict[DataKind, list[str]]
    metadata_names: list[str]
    unsupported_names: list[str]
    markdown_names: list[str]
    """Markdown files that are taken for documentation."""

    @cached_property
    def _image_keys(self) -> set[str]:
        base_names = set(map(_get_base_name, self.names[DataKind.IMAGES]))
        return base_names | {base_name.rpartition(".")[0] for base_name in base_names}

    @cached_property
    def _shard_stems(self) -> set[str]:
        names = self.names[DataKind.SHARDS]
        return {name.rpartition(".")[0] for name in names} if any(map(_SHARD_NAME.search, names)) else set()

    @property
    def has_many_images(self) -> bool:
        return len(self.names[DataKind.IMAGES]) >= MIN_SOURCE_SAMPLES

    def is_sidecar(self, name: str) -> bool:
        """Return whether file `name` is named after an image or a shard, as "1.txt" and "1.jpg.json" are."""
        stem = name.rpartition(".")[0]
        if stem in self._shard_stems:
            return True
        # Among few images, train.png is more likely to be a plot of train.csv than the reverse.
        may_annotate = self.has_many_images or get_file_format(name) is FileFormat.TEXT
        return may_annotate and _get_base_name(stem) in self._image_keys

    def refers_to_images(self, values: Sequence[object], *, allow_stems: bool) -> bool:
        """Return whether most `values` are image file names or, if `allow_stems`, the stems of the images."""
        if not self._image_keys:
            return False
        stem_count = (
            sum(_get_base_name(str(value)) in self._image_keys for value in values) if allow_stems else 0
        )
        return are_image_names(values) or 2 * stem_count > len(values)


def walk_directory(directory: Path, prefix: str = "", visited: set[Path] | None = None) -> Iterator[str]:
    """Yield `prefix` plus the relative name of each file that is not hidden. Symlinks are followed once."""
    visited = set() if visited is None else visited
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    subdirectories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(HIDDEN_PREFIXES):
                continue
            if entry.is_dir():
                subdirectories.append(entry.name)
            elif entry.is_file() or not Path(entry).exists():  # A broken symlink is reported when drawn.
                yield prefix + entry.name
    for name in sorted(subdirectories):
        yield from walk_directory(directory / name, f"{prefix}{name}/", visited)


def open_files(source_name: str, root: Path, names: Iterable[str], options: ReadOptions) -> ReaderSelection:
    """Open the one kind of data among the files `names`. Raise if there are several kinds or none."""
    listing = _classify_files(source_name, root, names)
    kind = _select_kind(listing, options)
    selection = _open_kind(listing, kind, options)
    return ReaderSelection(selection.readers, selection.ignored | _list_ignored(listing, kind))


def _get_base_name(name: str) -> str:
    return name.rpartition("/")[2]


def _classify_files(source_name: str, root: Path, names: Iterable[str]) -> FileListing:
    names_by_format: dict[FileFormat | None, list[str]] = defaultdict(list)
    metadata_names, markdown_names = [], []
    for name in names:
        file_format = get_file_format(name)
        if file_format is FileFormat.IMAGE:
            names_by_format[file_format].append(name)
        elif is_documentation(_get_base_name(name)):
            continue
        elif file_format and is_metadata(_get_base_name(name)):
            metadata_names.append(name)
        elif name.lower().endswith(".md"):
            markdown_names.append(name)
        else:
            names_by_format[file_format].append(name)
    if len(markdown_names) >= MIN_SOURCE_SAMPLES or not (names_by_format or metadata_names):
        names_by_format[FileFormat.TEXT] += markdown_names
        markdown_names = []
    names_by_format.pop(None, None)
    unsupported_names = sorted(names_by_format.pop(FileFormat.UNSUPPORTED, []))
    names_by_format[FileFormat.ARROW] = list(_list_arrow_shards(root, names_by_format[FileFormat.ARROW]))
    names_by_kind: dict[DataKind, list[str]] = {kind: [] for kind in DataKind}
    for file_format, format_names in names_by_format.items():
        names_by_kind[_KIND_BY_FORMAT.get(file_format, DataKind.TABLES)] += format_names
    for kind_names in names_by_kind.values():
        kind_names.sort()
    return FileListing(
        source_name, root, names_by_kind, sorted(metadata_names), unsupported_names, sorted(markdown_names)
    )


def _list_arrow_shards(root: Path, names: Sequence[str]) -> Iterator[str]:
    """Omit the cache files of `Dataset.map`, and raise if a saved dataset lacks one of its shards."""
    for directory in {(root / name).parent for name in names}:
        state_path = directory / "state.json"
        if not state_path.is_file():
            continue
        try:
            shards = _DatasetState.model_validate_json(state_path.read_bytes()).shards
        except ValidationError as error:
            raise build_format_error(state_path, "the state of a saved dataset", error) from None
        if missing := [shard.filename for shard in shards if not (directory / shard.filename).is_file()]:
            raise SslwmError(f"{directory} lacks the shard {missing[0]!r}. Copy or save the dataset again.")
    return (name for name in names if not _get_base_name(name).startswith("cache-"))


def _select_kind(listing: FileListing, options: ReadOptions) -> DataKind:
    """Return the only kind whose files hold samples. Raise if there are several, or no data files."""
    present_kinds = [kind for kind in DataKind if listing.names[kind]]
    if not present_kinds:
        unread_names = listing.unsupported_names + listing.metadata_names + listing.markdown_names
        example = f" that can be selected; it has {unread_names[0]!r}" if unread_names else ""
        raise SslwmError(
            f"{listing.source_name} has no images, texts or tables{example}. "
            "Check the path, or name the file."
        )
    if len(present_kinds) == 1:
        return present_kinds[0]
    examples = {kind: name for kind in present_kinds if (name := _find_source_file(listing, kind, options))}
    if options.column is not None and DataKind.TABLES in examples:
        return DataKind.TABLES
    if len(examples) > 1:
        raise _build_ambiguity_error(listing, {kind.value: name for kind, name in examples.items()})
    return next(chain(examples, (kind for kind in _FALLBACK_ORDER if kind in present_kinds)))


def _find_source_file(listing: FileListing, kind: DataKind, options: ReadOptions) -> str | None:
    """Return a file of `kind` that holds samples, or None if those files are only auxiliary."""
    names = listing.names[kind]
    if kind is DataKind.IMAGES:
        return names[0] if listing.has_many_images else None
    if kind is DataKind.SHARDS:
        # An archive without a shard number is usually the download that the other files came from.
        return next(filter(_SHARD_NAME.search, names), None)
    names = [name for name in names if not listing.is_sidecar(name)]
    if kind is DataKind.TABLES:
        return next((name for name in names if _has_input_table(listing, name, options)), None)
    lines = ((name, line) for name in names for line in _read_sample_lines(listing, name, options))
    return next(islice(lines, MIN_SOURCE_SAMPLES - 1, None), (None, None))[0]


def _has_input_table(listing: FileListing, name: str, options: ReadOptions) -> bool:
    try:
        return any(
            _is_input_table(listing, table, options) for table in open_tables(listing.root / name, options)
        )
    except MissingColumnError, JsonFormatError:
        return False
    except SslwmError:
        # An unreadable table may hold the samples, unless there are images that it could annotate.
        return not listing.has_many_images


def _is_input_table(listing: FileListing, table: Table, options: ReadOptions) -> bool:
    """Return whether `table` holds samples of its own, as opposed to annotations of the images."""
    try:
        is_matched_by_name = table.columns.is_matched_by_name and not table.is_value_list
        if options.column is not None:
            return not listing.refers_to_images(
                table.head.get_values(table.columns.names[0]), allow_stems=True
            )
    except MissingColumnError:
        return False
    except ColumnError:
        is_matched_by_name = False
    columns = map(table.head.get_values, table.head.names)
    if any(listing.refers_to_images(values, allow_stems=not is_matched_by_name) for values in columns):
        return False
    if table.is_value_list and not are_free_texts(table.head.get_values("text")):
        return False
    return is_matched_by_name or len(table.head.records) >= MIN_SOURCE_SAMPLES


def _read_sample_lines(listing: FileListing, name: str, options: ReadOptions) -> list[str]:
    """Return the first lines of a text file, or none if it is an annotation of the images."""
    try:
        rows = islice(LineReader(DataFile(listing.root / name, options.encoding)), HEAD_ROWS)
        lines = [str(row.value).strip() for row in rows]
    except SslwmError:
        return []  # The file is reported as ignored, or fails again if it is selected.
    if listing.has_many_images:
        columns = zip(*map(_TOKEN_SEPARATOR.split, lines), strict=False)
        if not are_free_texts(lines) or any(
            listing.refers_to_images(tokens, allow_stems=True) for tokens in columns
        ):
            return []
    return lines


def _open_kind(listing: FileListing, kind: DataKind, options: ReadOptions) -> ReaderSelection:
    if kind is DataKind.IMAGES:
        return ReaderSelection([ImageFileReader(listing.root, listing.names[kind])])
    names, duplicate_names = _partition_duplicates(listing.names[kind])
    ignored = {str(listing.root / name): "also present in another format" for name in duplicate_names}
    if kind is not DataKind.TEXTS:
        selection = select_tables(
            [table for name in names for table in open_tables(listing.root / name, options)]
        )
        return ReaderSelection(selection.readers, selection.ignored | ignored)
    if _are_documents(listing.root, names):
        return ReaderSelection([DocumentReader(listing.root, names, options.encoding)], ignored)
    unread_names = [
        *listing.names[DataKind.TABLES],
        *listing.names[DataKind.SHARDS],
        *listing.unsupported_names,
        *listing.metadata_names,
    ]
    if unread_names:
        # The text files may only describe these.
        raise _build_ambiguity_error(listing, {kind.value: names[0], "other data": unread_names[0]})
    line_readers = [LineReader(DataFile(listing.root / name, options.encoding)) for name in names]
    if exceeds_scan_budget(line_readers):
        return ReaderSelection(line_readers, ignored)
    return ReaderSelection([open_text_file(listing.root / name, options) for name in names], ignored)


def _partition_duplicates(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split off compressed copies of other files, and other formats of a Parquet file."""
    name_set = set(names)

    def is_duplicate(name: str) -> bool:
        plain_name = remove_compression_suffix(name)
        originals = {plain_name, plain_name.rpartition(".")[0] + ".parquet"} - {name}
        return not name_set.isdisjoint(originals)

    duplicate_names = list(filter(is_duplicate, names))
    return sorted(name_set.difference(duplicate_names)), duplicate_names


def _are_documents(root: Path, names: Sequence[str]) -> bool:
    """Return whether the text files are numerous and small enough to be one sample each."""
    if len(names) < MIN_SOURCE_SAMPLES:
        return False
    paths = [root / name for name in names[:: 1 + len(names) // _MEDIAN_SAMPLE_SIZE]]
    if median(path.stat().st_size for path in paths) > MAX_DOCUMENT_BYTES:
        return False
    return median(DataFile(path).size for path in paths) <= MAX_DOCUMENT_BYTES


def _list_ignored(listing: FileListing, selected_kind: DataKind) -> dict[str, str]:
    """Return the cause for each unread file, except the annotations of selected images or shards."""
    has_sidecars = selected_kind in (DataKind.IMAGES, DataKind.SHARDS)
    other_names = chain(
        *(names for kind, names in listing.names.items() if kind is not selected_kind),
        listing.markdown_names,
        () if has_sidecars else listing.metadata_names,
    )
    causes = dict.fromkeys(listing.unsupported_names, "unsupported format")
    causes |= dict.fromkeys(other_names, f"only the {selected_kind.value} are read")
    return {
        str(listing.root / name): cause
        for name, cause in causes.items()
        if not (has_sidecars and listing.is_sidecar(name))
    }


def _build_ambiguity_error(listing: FileListing, examples: dict[str, str]) -> SslwmError:
    kinds = " and ".join(f"{description} such as {name!r}" for description, name in examples.items())
    return SslwmError(
        f"{listing.source_name} is ambiguous: it has {kinds}. "
        "Name one file, a subdirectory or a quoted pattern such as 'data/*.jpg', "
        "or select tables with --column."
    )
