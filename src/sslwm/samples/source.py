"""The entry point of the package: open a path or an iterable as a source of samples."""

import glob
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from os import PathLike, fspath
from os.path import exists, expanduser
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL.Image import Image

from sslwm.constants import Modality, Sample
from sslwm.errors import SslwmError
from sslwm.samples.discovery import open_files, walk_directory
from sslwm.samples.images import MAX_PIXELS, are_image_names, convert_to_image
from sslwm.samples.loading import ReaderSelection, open_file
from sslwm.samples.rows import Row, RowReader, SampleDecodeError, SequenceReader, decode_row, format_skipped
from sslwm.samples.sampling import generate_shard_subsets, sample_images, sample_texts, select_rows
from sslwm.samples.tables import HEAD_ROWS, ReadOptions, Table
from sslwm.samples.texts import convert_to_text

type SampleSource = str | PathLike[str] | Iterable[str | tuple[str, str] | Image]
# One source, or a list of sources.
type SampleSources = SampleSource | Sequence[SampleSource]

DEFAULT_MAX_SIDE = 448
MAX_UNREADABLE_NAMES = 10_000
_MAX_QUOTED_PATH_CHARACTERS = 300
# A list of this many strings or more always holds texts, not paths.
_MIN_UNAMBIGUOUS_TEXTS = 100
# The NumPy dtype kinds of fixed-width strings, variable-width strings and objects.
_STRING_DTYPE_KINDS = "UTO"
_logger = logging.getLogger(__name__)


def get_modality(sample: Sample) -> Modality:
    return "image" if isinstance(sample, Image) else "text"


@dataclass
class SkipLog:
    """The number of unreadable rows in a draw or scan, and the causes for the first MAX_UNREADABLE_NAMES."""

    count: int = 0
    causes: dict[str, str] = field(default_factory=dict)

    def record_skip(self, name: str, cause: str) -> None:
        self.count += 1
        if self.count <= MAX_UNREADABLE_NAMES:
            self.causes[name] = cause

    def build_no_samples_error(self, source_name: str) -> SslwmError:
        cause = f"skipped {format_skipped(self.causes)}" if self.count else "it is empty"
        return _build_no_samples_error(source_name, cause)


class NamedSample(NamedTuple):
    """A decoded `sample`, and the `name` of its row, such as "train.csv line 7"."""

    name: str
    sample: Sample


@dataclass(frozen=True)
class SampleScan:
    """One pass over `selected_row_count` of a source's `total_row_count` rows.

    `samples` omits empty rows and keeps duplicates. It records unreadable rows in `skip_log` as it advances,
    and raises SslwmError at its end if it has yielded nothing.
    """

    samples: Iterator[NamedSample]
    selected_row_count: int
    total_row_count: int
    skip_log: SkipLog


class Samples:
    """An opened source. `unreadable` maps the name of each row that a draw skipped to the cause."""

    def __init__(self, name: str, readers: Sequence[RowReader], modality: Modality) -> None:
        self._name, self._readers = name, readers
        self.modality = modality
        self.unreadable: dict[str, str] = {}

    def draw(self, count: int, seed: bytes, *, max_side: int = DEFAULT_MAX_SIDE) -> list[Sample]:
        """Return up to `count` distinct samples, in a random order that `seed` determines.

        Images are new RGB images without metadata, whose short side is at most `max_side` pixels.
        """
        if count < 1:
            return []
        with _translate_os_errors(self._name):
            for readers in generate_shard_subsets(self._readers, seed):
                skip_log = SkipLog()
                if self.modality == "image":
                    samples = sample_images(readers, count, seed, skip_log.record_skip, max_side)
                else:
                    samples = sample_texts(readers, count, seed, skip_log.record_skip)
                if len(samples) == count:
                    break
        has_new_skips = not skip_log.causes.keys() <= self.unreadable.keys()
        self.unreadable |= skip_log.causes
        if not samples:
            raise skip_log.build_no_samples_error(self._name)
        if has_new_skips:
            skipped = format_skipped(skip_log.causes)
            plural = "s" if skip_log.count > 1 else ""
            _logger.warning("Skipped %d unreadable sample%s: %s", skip_log.count, plural, skipped)
        return samples

    def scan(self, max_rows: int | None, seed: bytes) -> SampleScan:
        """Stream every row in order, or `max_rows` random rows that `seed` determines.

        Images are RGB, at their full size. The rows are counted first, so a file may be read several times.
        """
        with _translate_os_errors(self._name):
            selection = select_rows(self._readers, max_rows, seed)
            if self.modality == "text" and max_rows is None:
                # Counting opens no document. A wrongly encoded one must fail now, not hours into the scan.
                deque(chain.from_iterable(self._readers), maxlen=0)
        skip_log = SkipLog()
        samples = self._decode_rows(selection.rows, skip_log)
        return SampleScan(samples, selection.selected_count, selection.total_count, skip_log)

    def _decode_rows(self, rows: Iterable[Row], skip_log: SkipLog) -> Iterator[NamedSample]:
        decode: Callable[[object], Sample | None] = (
            partial(convert_to_image, max_side=MAX_PIXELS) if self.modality == "image" else convert_to_text
        )
        is_empty = True
        with _translate_os_errors(self._name):
            for row in rows:
                if (sample := decode_row(row, decode, skip_log.record_skip)) is not None:
                    is_empty = False
                    yield NamedSample(row.name, sample)
        if is_empty:
            raise skip_log.build_no_samples_error(self._name)

    @classmethod
    def concatenate(cls, sources: Sequence[Samples]) -> Samples:
        """Return one source with the rows of all `sources`, which have the same modality."""
        readers = [reader for source in sources for reader in source._readers]
        return cls(", ".join(source._name for source in sources), readers, sources[0].modality)


def open_samples(
    source: SampleSource,
    *,
    column: str | None = None,
    pair_column: str | None = None,
    encoding: str | None = None,
) -> Samples:
    """Open a file, a directory, a glob pattern, or an iterable of PIL images, strings or string pairs.

    `column` and `pair_column` name the input columns of a table. `encoding` defaults to UTF-8.
    """
    if not isinstance(source, str | PathLike):
        return _open_iterable(source, "the list", row_name_prefix="")
    name = expanduser(fspath(source))  # noqa: PTH111
    with _translate_os_errors(name):
        selection = _open_path(name, ReadOptions(column, pair_column, encoding))
        if pair_column is not None and not isinstance(selection.readers[0], Table):
            raise SslwmError(f"{name} has no columns. Give a table, or omit --pair-column.")
        modality = _detect_modality(name, selection.readers)
    if selection.ignored:
        _logger.warning("Not read: %s. To read such a file, name it.", format_skipped(selection.ignored))
    return Samples(name, selection.readers, modality)


def open_sources(
    data: SampleSources,
    *,
    column: str | None = None,
    pair_column: str | None = None,
    encoding: str | None = None,
) -> list[Samples]:
    """Open one source, or each of a list of sources, as `open_samples` does. All must have one modality."""
    open_source = partial(open_samples, column=column, pair_column=pair_column, encoding=encoding)
    if not _is_source_list(data):
        return [open_source(cast(SampleSource, data))]
    sources = [
        _open_iterable(source, f"list {index}", row_name_prefix=f"list {index} ")
        if isinstance(source, list)
        else open_source(source)
        for index, source in enumerate(cast(Sequence[SampleSource], data))
    ]
    if len({source.modality for source in sources}) > 1:
        raise SslwmError("The data (--data) mixes images and texts. Pass only what the encoder reads.")
    return sources


def _is_source_list(data: object) -> bool:
    if not isinstance(data, list | tuple) or not data:
        return False
    if all(isinstance(item, str) for item in data):
        # A few strings are paths, unless the first is a sentence.
        return len(data) < _MIN_UNAMBIGUOUS_TEXTS and (exists(data[0]) or " " not in data[0])  # noqa: PTH110
    return all(isinstance(item, str | PathLike | list) for item in data)


def _open_iterable(source: object, name: str, row_name_prefix: str) -> Samples:
    reader = SequenceReader(_convert_to_sequence(source), row_name_prefix)
    return Samples(name, [reader], _detect_modality(name, [reader]))


def _open_path(name: str, options: ReadOptions) -> ReaderSelection:
    # Path("") would be the current directory, so existence is checked on the string.
    if exists(name):  # noqa: PTH110
        path = Path(name)
        if path.is_dir():
            return open_files(name, path, walk_directory(path), options)
        return open_file(path, options)
    file_names: set[str] = set()
    for path in map(Path, glob.iglob(name, recursive=True)):  # noqa: PTH207
        if path.is_dir():
            file_names.update(walk_directory(path, f"{path.as_posix()}/"))
        elif path.is_file():
            file_names.add(path.as_posix())
    if not file_names:
        raise SslwmError(
            f"There is no file or directory at {name[:_MAX_QUOTED_PATH_CHARACTERS]!r}. Check the path."
        )
    return open_files(name, Path(), file_names, options)


def _convert_to_sequence(source: object) -> Sequence[object]:
    # Iterating over a mapping or a data frame would yield its column names.
    if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes) or hasattr(source, "columns"):
        raise SslwmError(
            f"Samples cannot be read from a {type(source).__name__}. "
            "Give a path, or a list of PIL images, strings or pairs of strings."
        )
    if isinstance(source, np.ndarray) and source.dtype.kind in _STRING_DTYPE_KINDS:
        source = source.tolist()
    return source if isinstance(source, Sequence) else list(source)


def _detect_modality(name: str, readers: Sequence[RowReader]) -> Modality:
    """Return the modality of the first value that is an image, a text or a pair."""
    values = (row.value for row in chain.from_iterable(readers) if row.value is not None)
    first_values = list(islice(values, HEAD_ROWS))
    if not first_values:
        raise _build_no_samples_error(name, "it is empty")
    if are_image_names(first_values):
        raise SslwmError(f"There are names of images in {name}, not texts. Give their directory instead.")
    for value in first_values:
        if isinstance(value, Image | Path | bytes):
            return "image"
        text = value[0] if isinstance(value, tuple | list) and len(value) == 2 else value
        if isinstance(text, str):
            return "text"
    if isinstance(first_values[0], SampleDecodeError):
        raise _build_no_samples_error(name, str(first_values[0]))
    type_name = type(first_values[0]).__name__
    raise _build_no_samples_error(name, f"it holds {type_name} values, not PIL images, strings or pairs")


def _build_no_samples_error(name: str, cause: str) -> SslwmError:
    return SslwmError(f"There are no samples in {name}: {cause}. Correct it, or give other samples.")


@contextmanager
def _translate_os_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SslwmError(
            f"Cannot read {error.filename or name!r}: {error.strerror}. Check the path and its permissions."
        ) from None
