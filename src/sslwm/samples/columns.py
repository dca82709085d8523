"""Select the column of a table that holds the inputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from sslwm.errors import SslwmError
from sslwm.samples.images import are_image_names

_PRIMARY_NAMES = {"image", "text"}
_IMAGE_NAMES = {"image", "img", "image_path", "file_name", "filename", "path"}
_TEXT_NAMES = {
    *("text", "sentence", "sentence1", "premise", "review"),
    *("content", "body", "document", "question", "caption"),
}
STANDARD_NAMES = _IMAGE_NAMES | _TEXT_NAMES
_METADATA_NAMES = {"", "id", "idx", "index", "label", "labels", "label_text", "class", "category", "split"}
# A column name has up to three words. A longer one is probably a sample in a table without a header.
_COLUMN_NAME = re.compile(r"\w+([ -]\w+){0,2}")
_NUMBER = re.compile(r"\W*+\d[\W\d]*+")
_PLAIN_NUMBER = re.compile(r"[-+]?[\d.,]+")
# A label, an identifier, a URL or a file name. Scripts that do not separate words are not ASCII.
_ASCII_TOKEN = re.compile(r"[!-~]+")
_MIN_SENTENCE_WORDS = 4
_MAX_LISTED_NAMES = 20
_MAX_LISTED_NAME_CHARACTERS = 40


class ColumnError(SslwmError):
    """The input column of a table is ambiguous."""


class MissingColumnError(ColumnError):
    """A table has no input column, or lacks the requested one."""


@dataclass(frozen=True)
class TableHead:
    """The column names and the first records of the table that messages call `table_name`."""

    table_name: str
    names: Sequence[str]
    records: Sequence[Mapping[str, object]]

    def get_values(self, name: str) -> list[object]:
        """Return the values of column `name` that are not missing or blank."""
        values = (record.get(name) for record in self.records)
        stripped_values = (value.strip() if isinstance(value, str) else value for value in values)
        return [value for value in stripped_values if value is not None and value != ""]


def normalize_name(name: str) -> str:
    return name.strip().casefold()


def is_column_name(cell: str) -> bool:
    return bool(_COLUMN_NAME.fullmatch(cell.strip()))


def is_number(cell: str) -> bool:
    """Return whether `cell` has digits and no letters, as numbers, dates and amounts in any locale do."""
    return bool(_NUMBER.fullmatch(cell))


def are_images(values: Sequence[object]) -> bool:
    """Return whether `values` are encoded images, Hugging Face image structs or image file names."""
    return are_image_names(values) or any(
        isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value) for value in values
    )


def are_free_texts(values: Sequence[object]) -> bool:
    """Return whether most `values` are natural language, as opposed to numbers, labels or identifiers."""
    texts = [value for value in values if _has_words(value) and not _ASCII_TOKEN.fullmatch(str(value))]
    return 2 * len(texts) > len(values)


def find_named_column(head: TableHead, requested: str, option: str) -> str:
    """Return the column called `requested`, ignoring case unless a name matches exactly."""
    matches = [name for name in head.names if name == requested] or [
        name for name in head.names if normalize_name(name) == normalize_name(requested)
    ]
    if len(matches) != 1:
        raise (ColumnError if matches else MissingColumnError)(
            f"{head.table_name} has {len(matches) or 'no'} columns named {requested!r}; "
            f"it has {_format_names(head.names)}. Give {option} the name of exactly one."
        )
    return matches[0]


def infer_column(head: TableHead, pair_column: str | None) -> str:
    """Return the input column by its name or else by its values. Raise ColumnError unless it is unique."""
    names = [
        name for name in head.names if not pair_column or normalize_name(name) != normalize_name(pair_column)
    ]
    standard_columns = [name for name in names if _is_standard_column(name, head.get_values(name))]
    if not standard_columns:
        return _infer_column_from_values(head, names)
    primary_columns = [name for name in standard_columns if normalize_name(name) in _PRIMARY_NAMES]
    column, *alternatives = primary_columns or standard_columns
    if _are_labels(head.get_values(column), require_repeats=bool(primary_columns)):
        alternatives += [name for name in names if _are_sentences(head.get_values(name))]
    if alternatives:
        raise ColumnError(format_column_error(head))
    return column


def format_column_error(head: TableHead) -> str:
    return (
        f"The input column of {head.table_name} is ambiguous or missing; it has {_format_names(head.names)}. "
        "Name one with --column, or add a header row if there is none."
    )


def _infer_column_from_values(head: TableHead, names: Sequence[str]) -> str:
    # A standard name that reaches this point has the wrong kind of values, as a "path" of PDF files does.
    columns = {
        name: head.get_values(name)
        for name in names
        if normalize_name(name) not in _METADATA_NAMES | STANDARD_NAMES
        and any(name in record for record in head.records)
    }
    inputs = [
        name
        for name, values in columns.items()
        if are_images(values) or are_free_texts(values) or _are_distinct_words(values)
    ]
    if not inputs:
        raise MissingColumnError(format_column_error(head))
    column = inputs[0]
    is_certain = are_images(columns[column]) or _are_sentences(columns[column])
    # A column that is empty in the first rows may hold the inputs, and `column` only their authors.
    has_alternative = any(
        2 * sum(map(_has_words, values)) > len(head.records) if values else not is_certain
        for name, values in columns.items()
        if name != column
    )
    has_data_as_header = not is_column_name(column) or (
        not is_number(column) and any(map(is_number, head.names))
    )
    if len(inputs) > 1 or has_alternative or has_data_as_header:
        raise ColumnError(format_column_error(head))
    return column


def _is_standard_column(name: str, values: Sequence[object]) -> bool:
    """Return whether `name` is a standard name, and its `values` do not contradict it."""
    if normalize_name(name) in _IMAGE_NAMES:
        return not values or are_images(values)
    are_numeric = all(
        isinstance(value, int | float) or _PLAIN_NUMBER.fullmatch(str(value)) for value in values
    )
    return normalize_name(name) in _TEXT_NAMES and not (values and are_numeric)


def _has_words(value: object) -> bool:
    return isinstance(value, str) and sum(map(str.isalpha, value)) > sum(map(str.isdigit, value))


def _are_labels(values: Sequence[object], *, require_repeats: bool) -> bool:
    tokens = [value for value in values if isinstance(value, str) and _ASCII_TOKEN.fullmatch(value)]
    if not tokens or len(tokens) < len(values) or are_image_names(tokens):
        return False
    return len(set(tokens)) < len(tokens) or not require_repeats


def _are_distinct_words(values: Sequence[object]) -> bool:
    words = {value for value in values if isinstance(value, str) and value.isalpha()}
    return len(words) == len(values) > 0


def _are_sentences(values: Sequence[object]) -> bool:
    word_counts = [len(value.split()) if isinstance(value, str) else 0 for value in values]
    return are_free_texts(values) and median(word_counts) >= _MIN_SENTENCE_WORDS


def _format_names(names: Iterable[str]) -> str:
    entries = [repr(name[:_MAX_LISTED_NAME_CHARACTERS]) for name in names]
    suffix = ", ..." if len(entries) > _MAX_LISTED_NAMES else ""
    return ", ".join(entries[:_MAX_LISTED_NAMES]) + suffix or "none"
