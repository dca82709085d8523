"""A labelled downstream task, read from a directory with train.parquet and test.parquet."""

import logging
import math
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from sslwm.constants import Modality, Sample
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes
from sslwm.prng import HmacPrng
from sslwm.samples.columns import normalize_name
from sslwm.samples.images import convert_to_image
from sslwm.samples.parquet_reader import ParquetTable, open_parquet
from sslwm.samples.rows import decode_row, format_skipped
from sslwm.samples.source import get_modality
from sslwm.samples.tables import ReadOptions
from sslwm.samples.texts import convert_to_text
from sslwm.suspects.inputs import hash_input

_LABEL_COLUMN = "label"
_PAIR_COLUMN = "text_pair"
# Hugging Face datasets often store each label's name here. It is never an input.
_LABEL_NAME_COLUMN = "label_text"
# An input column has the name of its modality, or else this alias.
_INPUT_COLUMN_ALIASES: dict[Modality, str] = {"image": "img", "text": "sentence"}
# Larger images are downscaled to this many pixels when they are read.
_MAX_IMAGE_SIZE = 448
# Hugging Face datasets give this label to an unlabelled row.
_MISSING_LABEL = -1
# Above this fraction of the rows, -1 beside only 0 and 1 may be the negative class of a sentiment task.
_MAX_UNAMBIGUOUS_MISSING_FRACTION = 0.1
# The most column names or labels that a message lists.
_MAX_LISTED_NAMES = 20

_logger = logging.getLogger(__name__)

type Label = int | str


@dataclass(frozen=True)
class Task:
    """Inputs are PIL images, strings or TextPairs. Labels are int64 class indices of shape (samples,)."""

    train: list[Any]
    train_labels: Tensor
    test: list[Any]
    test_labels: Tensor

    @property
    def class_count(self) -> int:
        return int(max(self.train_labels.max(), self.test_labels.max())) + 1

    @property
    def modality(self) -> Modality:
        return get_modality(self.train[0])

    def compute_digest(self) -> str:
        """Return the SHA-256 hex digest of both splits' decoded inputs and labels, in order."""
        input_digests = [hash_input(sample) for sample in self.train + self.test]
        content = (input_digests, self.train_labels.tolist(), self.test_labels.tolist())
        return hash_bytes(repr(content).encode())


class _Columns(NamedTuple):
    """The columns to read, spelled as in the file."""

    modality: Modality
    input: str
    pair: str | None
    label: str


def count_distinct_samples(samples: list[Sample]) -> int:
    return len(set(map(hash_input, samples)))


def find_task_modality(directory: Path) -> Modality | None:
    """Return the modality of the training split's input column, or None unless there is exactly one."""
    try:
        return _find_columns(directory / "train.parquet", None).modality
    except SslwmError, OSError:
        # `read_task` reports a fault that remains once the model has selected the column.
        return None


def read_task(directory: Path, train_limit: int, test_limit: int, modality: Modality | None = None) -> Task:
    """Read both splits with `read_split`, and number their labels from 0 in sorted order."""
    train, train_labels = read_split(directory / "train.parquet", train_limit, modality)
    test, test_labels = read_split(directory / "test.parquet", test_limit, modality)
    if type(train[0]) is not type(test[0]):
        raise SslwmError(
            f"The splits in {directory} hold different kinds of input. Give them the same columns."
        )
    if len(set(train_labels)) < 2:
        raise SslwmError(
            f"The training rows of {directory} have only one class. Give a task with two or more."
        )
    if set(train_labels).isdisjoint(test_labels):
        raise SslwmError(
            f"The splits in {directory} have no label in common. Write their labels the same way."
        )
    # Integers sort numerically, so that labels 0 to n are their own class indices.
    labels = sorted({*train_labels, *test_labels}, key=lambda label: (isinstance(label, str), label))
    # These are not merged, because a task may distinguish letters by case.
    casefolded_counts = Counter(str(label).casefold() for label in labels)
    if case_variants := [label for label in labels if casefolded_counts[str(label).casefold()] > 1]:
        _logger.warning(
            "The labels %s of %s differ only in case or type, and count as different classes.",
            case_variants[:_MAX_LISTED_NAMES],
            directory,
        )
    class_indices = {label: index for index, label in enumerate(labels)}
    return Task(
        train,
        torch.tensor([class_indices[label] for label in train_labels]),
        test,
        torch.tensor([class_indices[label] for label in test_labels]),
    )


def read_split(path: Path, limit: int, modality: Modality | None = None) -> tuple[list[Sample], list[Label]]:
    """Return the inputs and labels of at most `limit` rows, sampled deterministically.

    `modality` selects the input column of a file that has both images and texts.
    """
    if not path.is_file():
        raise SslwmError(f"There is no file at {path}. Give a directory with train.parquet and test.parquet.")
    columns = _find_columns(path, modality)
    decode: Callable[[object], Sample | None] = (
        partial(convert_to_image, max_side=_MAX_IMAGE_SIZE)
        if columns.modality == "image"
        else convert_to_text
    )
    input_table = ParquetTable(path, ReadOptions(columns.input, columns.pair))
    label_table = ParquetTable(path, ReadOptions(columns.label))
    indices = sorted(HmacPrng(b"task", path.name).sample_indices(input_table.count_rows(), limit))
    samples, labels = [], []
    skipped_rows: dict[str, str] = {}
    cells = [cell for _, cell in label_table.read_rows(indices)]
    for row, cell in zip(input_table.read_rows(indices), cells, strict=True):
        if (label := _parse_label(cell, path)) is None:
            skipped_rows[row.name] = "no label"
        elif (sample := decode_row(row, decode, skipped_rows.__setitem__)) is None:
            skipped_rows.setdefault(row.name, "empty")
        else:
            samples.append(sample)
            labels.append(label)
    if not samples:
        raise SslwmError(f"{path} has no row with both a readable input and a label. Give labelled rows.")
    missing_count = cells.count(_MISSING_LABEL)
    is_frequent = missing_count > _MAX_UNAMBIGUOUS_MISSING_FRACTION * len(cells)
    if is_frequent and set(labels) <= {0, 1} and not _has_class_names(path):
        raise SslwmError(
            f"{missing_count:,} of {len(cells):,} rows of {path} have the label -1, which may be a class or "
            "mean unlabelled. Number the classes from 0 or name them, and give unlabelled rows a null."
        )
    if skipped_rows:
        _logger.warning("Skipped %d of the rows: %s", len(skipped_rows), format_skipped(skipped_rows))
    return samples, labels


def _has_class_names(path: Path) -> bool:
    """Return whether the classes are declared as a list, so that labels are indices and -1 is no class."""
    with open_parquet(path) as file:
        features = (file.schema_arrow.metadata or {}).get(b"huggingface", b"")
    return b'"ClassLabel"' in features or path.with_name("classes.txt").is_file()


def _find_columns(path: Path, modality: Modality | None) -> _Columns:
    """Identify the columns by name, and raise SslwmError if more than one reading is possible."""
    with open_parquet(path) as file:
        schema = file.schema_arrow

    def make_error(remedy: str) -> SslwmError:
        return SslwmError(f"{path} has the columns {schema.names[:_MAX_LISTED_NAMES]}. {remedy}")

    def find_column(expected_name: str) -> str | None:
        matches = [name for name in schema.names if normalize_name(name) == expected_name]
        if len(matches) > 1:
            raise make_error(f"Keep only one column named {expected_name!r}, in any letter case.")
        return matches[0] if matches else None

    input_columns = {
        candidate: name
        for candidate, alias in _INPUT_COLUMN_ALIASES.items()
        if (name := find_column(candidate) or find_column(alias))
    }
    if (label_column := find_column(_LABEL_COLUMN)) is None or not input_columns:
        raise make_error("Give it 'label', and 'image' or 'text' (with 'text_pair' for pairs).")
    if modality is None or modality not in input_columns:
        if len(input_columns) > 1:
            raise make_error("Keep either the image column or the text column.")
        [modality] = input_columns
    input_column = input_columns[modality]
    pair_column = find_column(_PAIR_COLUMN) if modality == "text" else None
    if normalize_name(input_column) != modality:
        # An alias may be only half of the input, as in QNLI's `question` and `sentence`.
        known_columns = (input_column, pair_column, label_column, find_column(_LABEL_NAME_COLUMN))
        input_type = schema.field(input_column).type
        if any(field.name not in known_columns and _is_same_kind(field.type, input_type) for field in schema):
            raise make_error(
                f"More than one could be the input. Rename the input column to {modality!r}, "
                "and the second text of a pair to 'text_pair'."
            )
    return _Columns(modality, input_column, pair_column, label_column)


def _is_same_kind(first: pa.DataType, second: pa.DataType) -> bool:
    string_types = (pa.string(), pa.large_string(), pa.string_view())
    return bool(first == second or (first in string_types and second in string_types))


def _parse_label(cell: object, path: Path) -> Label | None:
    """Return the label in a cell, or None if the row is unlabelled."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).strip() or None
    # A data frame stores a missing label as NaN, and then all other labels as floats.
    if cell is None or cell == _MISSING_LABEL or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, int | float) and cell % 1 == 0:
        return int(cell)
    raise SslwmError(f"{path} has {type(cell).__name__} labels. Give integers or strings.")
