"""Load tasks and unlabeled examples from a data directory, which has one subdirectory for each dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from sslwm.audit.task import Task, read_split, read_task
from sslwm.errors import SslwmError
from sslwm.files import hash_file
from sslwm.paper.objectives.base import Example
from sslwm.paper.scales import PRETRAINING_DATASET, PRETRAINING_DATASET_SIZE, ExperimentConfig
from sslwm.paper.transforms import resize_to_square
from sslwm.samples.parquet_reader import ParquetTable
from sslwm.samples.source import open_samples
from sslwm.samples.tables import ReadOptions

_SAMPLING_SEED = b"paper"


@dataclass(frozen=True)
class Datasets:
    """The datasets that `config` uses. `digests` maps each file's relative path to its SHA-256."""

    directory: Path
    config: ExperimentConfig
    digests: dict[str, str]
    _task_cache: dict[str, Task] = field(default_factory=dict, repr=False)

    @cached_property
    def pretraining_corpus(self) -> list[Example]:
        return self.sample_examples(PRETRAINING_DATASET, PRETRAINING_DATASET_SIZE)

    def load_task(self, name: str) -> Task:
        """Return the labeled splits of dataset `name`, within the config's row limits. They are cached."""
        if name not in self._task_cache:
            config = self.config
            stride = config.tiny_imagenet_class_stride if name == "tiny_imagenet" else 1
            task = read_task(
                self.directory / name, config.max_train_rows * stride, config.max_test_rows * stride
            )
            self._task_cache[name] = Task(
                *self._select_classes(task.train, task.train_labels, stride),
                *self._select_classes(task.test, task.test_labels, stride),
            )
        return self._task_cache[name]

    def sample_examples(self, name: str, max_count: int) -> list[Example]:
        """Return a deterministic random sample of at most `max_count` training inputs of dataset `name`."""
        path = self._get_train_path(name)
        if not self.config.method.uses_captions:
            samples = open_samples(path).draw(max_count, _SAMPLING_SEED)
            return [Example(self._resize_sample(sample)) for sample in samples]
        classes_path = path.with_name("classes.txt")
        class_names = classes_path.read_text(encoding="utf-8").splitlines()
        captions: dict[int | str, str] = {
            label: f"a photo of a {class_name}" for label, class_name in enumerate(class_names)
        }
        samples, labels = read_split(path, max_count)
        if (unnamed_label := next((label for label in labels if label not in captions), None)) is not None:
            raise SslwmError(
                f"{classes_path} has {len(class_names)} class names, and none for label {unnamed_label!r}. "
                "Write one name per line, in label order from 0."
            )
        return [
            Example(self._resize_sample(sample), captions[label])
            for sample, label in zip(samples, labels, strict=True)
        ]

    def sample_shadow_data(self, domains: Sequence[str]) -> list[Example]:
        """Return `shadow_size` examples, split equally. Larger domains make up a small one's shortfall."""
        examples: list[Example] = []
        for index, name in enumerate(sorted(domains, key=self._count_train_rows)):
            remaining_count = self.config.shadow_size - len(examples)
            examples += self.sample_examples(name, remaining_count // (len(domains) - index))
        return examples

    def _get_train_path(self, name: str) -> Path:
        return self.directory / name / "train.parquet"

    def _count_train_rows(self, name: str) -> int:
        return ParquetTable(self._get_train_path(name), ReadOptions()).count_rows()

    def _select_classes(self, samples: list[Any], labels: Tensor, stride: int) -> tuple[list[Any], Tensor]:
        """Return the resized samples of every `stride`-th class, and their labels renumbered from 0."""
        indices = (labels % stride == 0).nonzero()[:, 0]
        return [self._resize_sample(samples[index]) for index in indices], labels[indices] // stride

    def _resize_sample(self, sample: Any) -> Any:
        """Resize an image to the encoder's input size, so that it is stamped at that resolution."""
        return (
            resize_to_square(sample, self.config.method.input_size) if isinstance(sample, Image) else sample
        )


def open_datasets(directory: Path, config: ExperimentConfig) -> Datasets:
    """Hash the files that `config` needs. Raise SslwmError if any is missing."""
    paths = [f"{name}/train.parquet" for name in (*config.shadow_domains, *config.tasks)]
    paths += [f"{name}/test.parquet" for name in config.tasks]
    paths += [f"{name}/classes.txt" for name in config.shadow_domains if config.method.uses_captions]
    paths = list(dict.fromkeys(paths))
    if missing_paths := [path for path in paths if not (directory / path).is_file()]:
        raise SslwmError(
            f"The data directory {directory} lacks {', '.join(missing_paths)}. "
            "Check --data, or run `sslwm paper download`."
        )
    return Datasets(directory, config, {path: hash_file(directory / path).hex() for path in paths})
