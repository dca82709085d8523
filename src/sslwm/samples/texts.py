"""Text normalization, and the readers of plain text files."""

import unicodedata
from collections.abc import Iterator, Sequence
from io import TextIOWrapper
from pathlib import Path

from sslwm.constants import TextPair
from sslwm.samples.data_file import DataFile, validate_decoded
from sslwm.samples.rows import Row, RowReader, SampleDecodeError, SequenceReader

MAX_TEXT_CHARACTERS = 100_000


def convert_to_text(value: object) -> str | TextPair | None:
    """Return `value` as a normalized text or text pair, or None if it is empty."""
    if isinstance(value, tuple | list) and len(value) == 2:
        text, text_pair = map(_normalize_text, value)
        if bool(text) != bool(text_pair):
            raise SampleDecodeError("half of the pair is empty")
        return TextPair(text, text_pair) if text else None
    return _normalize_text(value) or None


def _normalize_text(value: object) -> str:
    """Apply NFC, convert line endings to LF and strip surrounding whitespace."""
    if not isinstance(value, str):
        if isinstance(value, int | float):
            # Data frames mark a missing value as NaN.
            return str(value) if value == value else ""
        if value is None:
            return ""
        raise SampleDecodeError(f"a {type(value).__name__}, not a text")
    if len(value) > MAX_TEXT_CHARACTERS:
        raise SampleDecodeError(f"over {MAX_TEXT_CHARACTERS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SampleDecodeError("half of a Unicode surrogate pair") from None
    return unicodedata.normalize("NFC", value).replace("\r\n", "\n").replace("\r", "\n").strip()


def read_document(stream: TextIOWrapper) -> str | SampleDecodeError:
    """Return the whole stream as one text, or an error value if it exceeds MAX_TEXT_CHARACTERS."""
    text = stream.read(MAX_TEXT_CHARACTERS + 1)
    document = validate_decoded(text)
    if len(text) > MAX_TEXT_CHARACTERS:
        return SampleDecodeError(f"over {MAX_TEXT_CHARACTERS:,} characters")
    return document


class LineReader(RowReader):
    """One row for each non-blank line of a file. Offsets are bytes."""

    def __init__(self, file: DataFile) -> None:
        self._file = file

    def __iter__(self) -> Iterator[Row]:
        for line_number, line in enumerate(self._file.read_lines(), start=1):
            if line.strip():
                yield Row(f"{self._file.path} line {line_number}", line.removesuffix("\n"))

    def count_offsets(self) -> int | None:
        return self._file.count_offsets()

    def read_at_offsets(self, offsets: Sequence[int]) -> Iterator[Row]:
        for line_start, line in self._file.read_lines_after(offsets):
            yield Row(f"{self._file.path} at byte {line_start}", line)

    def get_scan_size(self) -> int:
        return self._file.get_scan_size()


class DocumentReader(SequenceReader[str]):
    """One row for each text file. `names` are relative to `directory`."""

    def __init__(self, directory: Path, names: Sequence[str], encoding: str | None) -> None:
        super().__init__(names)
        self._directory, self._encoding = directory, encoding

    def _read_row(self, index: int) -> Row:
        file = DataFile(self._directory / self._items[index], self._encoding)
        with file.open_text() as stream:
            return Row(str(file.path), read_document(stream))
