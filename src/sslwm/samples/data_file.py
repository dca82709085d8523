"""Open a possibly compressed file as bytes, text or lines, within limits on expansion and line length."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression import bz2, gzip, lzma, zstd
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from sslwm.errors import SslwmError, describe_error

MAX_LINE_CHARACTERS = 2_000_000
# Natural text compresses by a factor of 3 to 10, and a decompression bomb by 1,000 or more.
MAX_COMPRESSION_RATIO = 250
# Data that expands to at most this size is accepted at any ratio.
MAX_UNCHECKED_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**20
# Hidden files, macOS resource forks, and the lock files of open Office documents.
HIDDEN_PREFIXES = (".", "__MACOSX", "~$")
# UTF-16 and UTF-32 that are decoded bytewise have a run of control characters in each original character.
_CONTROL_RUN = re.compile(r"[\x00-\x08\x0b-\x1f]+")
_MIN_CONTROL_RUNS = 3
_MIN_CONTROL_RUNS_PER_CHARACTER = 0.2


class LineLengthError(SslwmError):
    """A line exceeds MAX_LINE_CHARACTERS."""


def is_hidden(archive_path: str) -> bool:
    """Return whether an archive member, or a directory that contains it, is hidden."""
    return any(part != "." and part.startswith(HIDDEN_PREFIXES) for part in archive_path.split("/"))


def _open_zip_member(stream: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(stream)
    members = [member for member in archive.infolist() if not (member.is_dir() or is_hidden(member.filename))]
    if len(members) != 1:
        raise SslwmError(f"{stream.name} contains {len(members)} files, expected 1. Extract it first.")
    return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_zip_member,
}
# bz2 and gzip raise OSError. zipfile raises RuntimeError for encryption and unknown methods.
_DECOMPRESSION_ERRORS = (
    *(EOFError, OSError, RuntimeError, ValueError),
    *(lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError),
)


def check_expansion(
    path: Path, compressed_bytes: int, expanded_bytes: int, max_unchecked_bytes: int = MAX_UNCHECKED_BYTES
) -> None:
    """Raise if `expanded_bytes` exceeds both `max_unchecked_bytes` and the maximum compression ratio."""
    if expanded_bytes > max(max_unchecked_bytes, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise SslwmError(
            f"{path} expands {compressed_bytes:,} bytes to {expanded_bytes:,}, over the limit of "
            f"{MAX_COMPRESSION_RATIO} times. If you trust the file, save it without compression."
        )


def build_format_error(path: Path, format_name: str, error: BaseException) -> SslwmError:
    """Describe a library's failure to parse `path` as `format_name`."""
    return SslwmError(
        f"{path} is damaged or is not {format_name} ({describe_error(error)}). Download or export it again."
    )


@contextmanager
def decode_stream(stream: IO[bytes], name: object, encoding: str | None) -> Iterator[TextIOWrapper]:
    """Decode `stream` as `encoding` (default UTF-8). A UnicodeError in the block names --encoding."""
    try:
        text_stream = TextIOWrapper(stream, encoding or "utf-8-sig")
    except LookupError:
        raise SslwmError(f"There is no text encoding {encoding!r}. Try --encoding cp1252.") from None
    try:
        with text_stream:
            yield text_stream
    except UnicodeError:
        raise SslwmError(
            f"{name} is not {encoding or 'UTF-8'} text. Name its encoding with --encoding, "
            "such as cp1252, utf-16 or utf-16-le."
        ) from None


def validate_decoded(text: str) -> str:
    """Return `text` without a byte order mark. Raise UnicodeError if it is misdecoded UTF-16 or UTF-32."""
    if "\0" in text:
        run_count = len(_CONTROL_RUN.findall(text))
        if run_count >= max(_MIN_CONTROL_RUNS, _MIN_CONTROL_RUNS_PER_CHARACTER * len(text)):
            raise UnicodeError
    return text.removeprefix("\ufeff")


@dataclass(frozen=True)
class DataFile:
    """A file that is decompressed according to its last suffix, and decoded as `encoding`."""

    path: Path
    encoding: str | None = None

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in DECOMPRESSORS

    @cached_property
    def size(self) -> int:
        """The size in bytes after decompression. Measuring it checks integrity and the expansion limit."""
        if not self.is_compressed:
            return self.path.stat().st_size
        size = 0
        with self.path.open("rb") as raw_stream:
            try:
                with self._decompress(raw_stream) as stream:
                    while chunk := stream.read(_CHUNK_BYTES):
                        size += len(chunk)
                        check_expansion(self.path, raw_stream.tell(), size)
            except _DECOMPRESSION_ERRORS as error:
                raise build_format_error(self.path, f"a {self.path.suffix} file", error) from None
        return size

    def get_scan_size(self) -> int:
        """Return the size on disk if the file is compressed, and 0 if it allows random access."""
        return self.path.stat().st_size if self.is_compressed else 0

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content. In a compressed file, seeking backwards restarts decompression."""
        _ = self.size  # Refuses a damaged file or a decompression bomb before a parser reads it.
        with self.path.open("rb") as raw_stream, self._decompress(raw_stream) as stream:
            yield stream

    @contextmanager
    def open_text(self) -> Iterator[TextIOWrapper]:
        with self.open_binary() as stream, decode_stream(stream, self.path, self.encoding) as text_stream:
            yield text_stream

    def read_lines(self) -> Iterator[str]:
        """Yield each line. Every line may start with a byte order mark, as in concatenated files."""
        with self.open_text() as stream:
            while line := stream.readline(MAX_LINE_CHARACTERS + 1):
                line = validate_decoded(line)
                if len(line) > MAX_LINE_CHARACTERS:
                    raise LineLengthError(
                        f"{self.path} has a line of over {MAX_LINE_CHARACTERS:,} characters. "
                        "Write one sample per line."
                    )
                yield line

    def count_offsets(self) -> int | None:
        """Return the size in bytes, or None if a 0x0A byte need not end a line, as in UTF-16."""
        return self.size if "\n".encode(self.encoding or "utf-8") == b"\n" else None

    def read_lines_after(self, offsets: Sequence[int]) -> Iterator[tuple[int, str]]:
        """Yield the start and text of the first complete line after each of the ascending byte `offsets`.

        The line that contains an offset is not used, because that would favour long lines. The stream
        only moves forwards, so a compressed file is read in one pass.
        """
        with self.open_binary() as stream, decode_stream(stream, self.path, self.encoding) as text_stream:
            line_start = line_end = 0
            for offset in offsets:
                if offset < line_start:
                    continue
                if offset >= line_end:
                    stream.seek(offset)
                    line_end = offset + len(stream.readline(MAX_LINE_CHARACTERS))
                line = stream.readline(MAX_LINE_CHARACTERS)
                line_start, line_end = line_end, line_end + len(line)
                if line.endswith(b"\n") and line.strip():
                    yield line_start, validate_decoded(line.decode(text_stream.encoding)).rstrip("\r\n")

    def _decompress(self, raw_stream: IO[bytes]) -> IO[bytes]:
        return DECOMPRESSORS[self.path.suffix.lower()](raw_stream) if self.is_compressed else raw_stream
