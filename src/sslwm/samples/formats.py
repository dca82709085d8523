"""Classify files by name."""

import re
from enum import Enum, auto

from sslwm.samples.data_file import DECOMPRESSORS
from sslwm.samples.images import IMAGE_SUFFIXES

# Files that yield fewer samples than this are auxiliary if other data is present, as a logo or a note is.
MIN_SOURCE_SAMPLES = 8
_METADATA_STEMS = {"readme", "license", "licence", "classes", "labels", "metadata", "annotations"}
_DOCUMENTATION_NAME = re.compile(
    r"(readme|licen[cs]e|datasheet|data(set)?[-_]?card|changelog|citation|contributing|copying|notice)"
    r"([-_.][a-z]+)?(\.(txt|text|md))?"
    r"|(classes|labels|metadata|annotations|requirements)(\..+)?\.(txt|text|md)"
    r"|(dataset_dict|dataset_infos?|state)\.json"
)


class FileFormat(Enum):
    IMAGE = auto()
    TEXT = auto()
    CSV = auto()
    JSON = auto()
    PARQUET = auto()
    ARROW = auto()
    EXCEL = auto()
    TAR = auto()
    # A data format that has no reader. Such files are reported.
    UNSUPPORTED = auto()


_SUFFIXES = {
    FileFormat.IMAGE: IMAGE_SUFFIXES,
    FileFormat.TEXT: (".txt", ".text", ".md"),
    FileFormat.CSV: (".csv", ".tsv"),
    FileFormat.JSON: (".json", ".jsonl", ".ndjson"),
    FileFormat.PARQUET: (".parquet", ".pq"),
    FileFormat.ARROW: (".arrow", ".feather"),
    FileFormat.EXCEL: (".xlsx", ".xlsm"),
    FileFormat.TAR: (".tar", ".tgz"),
    FileFormat.UNSUPPORTED: (
        *(".xls", ".xlsb", ".ods", ".orc", ".avro", ".sqlite", ".tfrecord", ".tfrecords", ".mdb"),
        *(".npy", ".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".dcm", ".7z", ".rar", ".lz4", ".lzma", ".gzip"),
    ),
}
_FORMAT_BY_SUFFIX = {
    suffix: file_format for file_format, suffixes in _SUFFIXES.items() for suffix in suffixes
}
_COMPRESSIBLE_FORMATS = (FileFormat.TEXT, FileFormat.CSV, FileFormat.JSON, FileFormat.TAR)


def get_file_format(name: str) -> FileFormat | None:
    """Return the format that the suffixes of `name` indicate, with at most one layer of compression."""
    stem, suffix = _split_suffix(name)
    if suffix in _FORMAT_BY_SUFFIX or suffix not in DECOMPRESSORS:
        return _FORMAT_BY_SUFFIX.get(suffix)
    inner_suffix = _split_suffix(stem)[1]
    inner_format = _FORMAT_BY_SUFFIX.get(inner_suffix)
    is_supported = inner_format in _COMPRESSIBLE_FORMATS and inner_suffix not in DECOMPRESSORS
    return inner_format if is_supported else FileFormat.UNSUPPORTED


def remove_compression_suffix(name: str) -> str:
    stem, suffix = _split_suffix(name)
    return stem if suffix in DECOMPRESSORS else name


def is_documentation(base_name: str) -> bool:
    """Return whether `base_name` is a conventional name of a file that describes a dataset."""
    return bool(_DOCUMENTATION_NAME.fullmatch(base_name.lower()))


def is_metadata(base_name: str) -> bool:
    """Return whether `base_name` is a conventional name of a table that annotates other files."""
    return base_name.lower().partition(".")[0] in _METADATA_STEMS


def _split_suffix(name: str) -> tuple[str, str]:
    """Return the stem and the lowercase last suffix."""
    stem, dot, suffix = name.rpartition(".")
    return stem, dot + suffix.lower()
