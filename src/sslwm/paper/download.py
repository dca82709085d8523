"""Download the standard datasets with torchvision and `datasets`, and convert them to Parquet."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from io import BytesIO
from itertools import batched, chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from PIL.Image import Image
from torchvision.datasets import CIFAR10, GTSRB, STL10

from sslwm.errors import SslwmError, describe_error
from sslwm.paper.optional_imports import import_optional

_ROW_GROUP_SIZE = 2000
_MIN_PARAGRAPH_WORDS = 10
_GTSRB_CLASS_COUNT = 43


class Split(NamedTuple):
    """`class_names` is empty for an unlabeled dataset."""

    rows: Iterable[dict[str, Any]]
    class_names: list[str]


class SplitLoader(Protocol):
    def __call__(self, split_name: str, download_directory: Path, /) -> Split: ...


@dataclass(frozen=True)
class HubLoader:
    """Streams a Hugging Face Hub dataset. `columns` maps output column names to the dataset's."""

    repository: str
    columns: dict[str, str]
    config_name: str | None = None
    max_rows: int | None = None

    def __call__(self, split_name: str, download_directory: Path) -> Split:
        dataset = import_optional("datasets").load_dataset(
            self.repository, self.config_name, split=split_name, streaming=True
        )
        label_names = dataset.features["label"].names if "label" in self.columns else []
        rows = ({name: row[source_name] for name, source_name in self.columns.items()} for row in dataset)
        # WikiText has a row for each heading and each empty line.
        rows = (row for row in rows if label_names or len(row["text"].split()) >= _MIN_PARAGRAPH_WORDS)
        return Split(islice(rows, self.max_rows), [name.partition(",")[0] for name in label_names])


@dataclass(frozen=True)
class TorchvisionLoader:
    dataset_class: Any

    def __call__(self, split_name: str, download_directory: Path) -> Split:
        options = {"train": split_name == "train"} if self.dataset_class is CIFAR10 else {"split": split_name}
        dataset = self.dataset_class(download_directory, download=True, **options)
        if self.dataset_class is GTSRB:
            class_names = [f"traffic sign of type {label}" for label in range(_GTSRB_CLASS_COUNT)]
        else:
            class_names = dataset.classes
        return Split(({"image": image, "label": label} for image, label in dataset), class_names)


@dataclass(frozen=True)
class DatasetSource:
    """`splits` maps the name of each output split to its name in the source."""

    load_split: SplitLoader
    splits: dict[str, str] = field(default_factory=lambda: {"train": "train", "test": "test"})


_IMAGE_COLUMNS = {"image": "image", "label": "label"}
DATASET_SOURCES = {
    "cifar10": DatasetSource(TorchvisionLoader(CIFAR10)),
    "stl10": DatasetSource(TorchvisionLoader(STL10)),
    "gtsrb": DatasetSource(TorchvisionLoader(GTSRB)),
    "cinic10": DatasetSource(HubLoader("flwrlabs/cinic10", _IMAGE_COLUMNS)),
    "tiny_imagenet": DatasetSource(
        HubLoader("zh-plus/tiny-imagenet", _IMAGE_COLUMNS), {"train": "train", "test": "valid"}
    ),
    "imagenet_sample": DatasetSource(
        HubLoader("ILSVRC/imagenet-1k", _IMAGE_COLUMNS, max_rows=3000), {"train": "validation"}
    ),
    "wikitext": DatasetSource(
        HubLoader("Salesforce/wikitext", {"text": "text"}, "wikitext-103-raw-v1"), {"train": "train"}
    ),
    "snli": DatasetSource(
        HubLoader("stanfordnlp/snli", {"text": "premise", "text_pair": "hypothesis", "label": "label"})
    ),
    "mrpc": DatasetSource(
        HubLoader("nyu-mll/glue", {"text": "sentence1", "text_pair": "sentence2", "label": "label"}, "mrpc")
    ),
    "sst2": DatasetSource(
        HubLoader("stanfordnlp/sst2", {"text": "sentence", "label": "label"}),
        {"train": "train", "test": "validation"},
    ),
    "imdb": DatasetSource(HubLoader("stanfordnlp/imdb", {"text": "text", "label": "label"})),
}


def download_dataset(name: str, data_directory: Path) -> None:
    """Write the splits that are missing from `data_directory / name`. Existing files are not modified."""
    source, dataset_directory = DATASET_SOURCES[name], data_directory / name
    dataset_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=dataset_directory) as temporary_directory:
        for split_name, source_split_name in source.splits.items():
            if (path := dataset_directory / f"{split_name}.parquet").exists():
                continue
            temporary_path = Path(temporary_directory) / path.name
            try:
                split = source.load_split(source_split_name, Path(temporary_directory))
                _write_parquet(split.rows, temporary_path)
            except SslwmError:
                raise
            except Exception as error:  # Neither library has a common base class for its errors.
                raise SslwmError(
                    f"Cannot download the {split_name} split of {name} ({describe_error(error)}). "
                    f"Repeat the command, or create {path} yourself."
                ) from error
            if split.class_names and not (classes_path := dataset_directory / "classes.txt").exists():
                classes_path.write_text("\n".join(split.class_names) + "\n", encoding="utf-8")
            temporary_path.rename(path)


def _write_parquet(rows: Iterable[dict[str, Any]], path: Path) -> None:
    """Stream `rows` to `path`, holding one row group in memory at a time."""
    encoded_rows = ({column: _encode_value(value) for column, value in row.items()} for row in rows)
    tables = (pa.Table.from_pylist(group) for group in batched(encoded_rows, _ROW_GROUP_SIZE, strict=False))
    first_table = next(tables)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _encode_value(value: Any) -> Any:
    """Return an image as PNG bytes in the struct layout of `datasets`, and any other value unchanged."""
    if not isinstance(value, Image):
        return value
    value.convert("RGB").save(buffer := BytesIO(), "PNG")
    return {"bytes": buffer.getvalue(), "path": ""}
