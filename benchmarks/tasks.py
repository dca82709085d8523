"""Downstream tasks and shadow data for the benchmarks, from a directory of Hugging Face parquet datasets."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from PIL import Image
from sklearn.cluster import KMeans

SHADOW_DATASETS = {"text": ["wikitext", "snli"], "image": ["cifar10"]}
# ImageNet's class indices below this are animals.
IMAGENET_ANIMAL_CLASS_COUNT = 398
TOPIC_COUNT = 50
PHOTO_TRAIN_COUNT, PHOTO_TEST_COUNT = 600, 400
# The first test photos, which verification queries, are enlarged from a short side of 256 to 768 pixels.
UPSCALED_PHOTO_COUNT, UPSCALE_FACTOR = 200, 3


class Split(NamedTuple):
    samples: list
    labels: np.ndarray


@dataclass(frozen=True)
class Task:
    train_samples: list
    train_labels: np.ndarray
    test_samples: list
    test_labels: np.ndarray

    def truncate(self, train_count: int | None, test_count: int | None = None) -> Task:
        """Return the task with only the first rows of each split. None keeps all rows."""
        return replace(
            self,
            train_samples=self.train_samples[:train_count],
            train_labels=self.train_labels[:train_count],
            test_samples=self.test_samples[:test_count],
            test_labels=self.test_labels[:test_count],
        )


# Takes the data directory and the work directory.
type TaskLoader = Callable[[Path, Path], Task]


def read_dataset(data_directory: Path, name: str, split: str, row_count: int) -> Split:
    """Return the first `row_count` texts or RGB images of a split, with their labels."""
    rows = pq.read_table(data_directory / name / f"{split}.parquet").slice(0, row_count).to_pylist()
    samples = [
        row["text"] if "text" in row else Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")
        for row in rows
    ]
    return Split(samples, np.array([row["label"] for row in rows]))


def build_task_loader(name: str, train_count: int, test_count: int) -> TaskLoader:
    """Return a loader for the dataset `name` with its own labels."""
    return lambda data_directory, _work_directory: Task(
        *read_dataset(data_directory, name, "train", train_count),
        *read_dataset(data_directory, name, "test", test_count),
    )


def load_topics_task(data_directory: Path, work_directory: Path) -> Task:
    """AG News, model-labelled by k-means on another encoder's embeddings. The labels are cached."""
    task = build_task_loader("ag_news", train_count=2000, test_count=1000)(data_directory, work_directory)
    if not (cache_path := work_directory / "topics.npy").exists():
        from sentence_transformers import SentenceTransformer

        embeddings = SentenceTransformer("intfloat/e5-small-v2").encode(
            task.train_samples + task.test_samples
        )
        np.save(cache_path, KMeans(TOPIC_COUNT, random_state=0).fit_predict(embeddings).astype(np.int64))
    train_labels, test_labels = np.split(np.load(cache_path), [len(task.train_samples)])
    return replace(task, train_labels=train_labels, test_labels=test_labels)


def load_photos_task(data_directory: Path, _work_directory: Path) -> Task:
    """Animal or not, on ImageNet photos with their original aspect ratios."""
    images, labels = read_dataset(
        data_directory, "imagenet_sample", "train", PHOTO_TRAIN_COUNT + PHOTO_TEST_COUNT
    )
    is_animal = (labels < IMAGENET_ANIMAL_CLASS_COUNT).astype(np.int64)
    test_images = images[PHOTO_TRAIN_COUNT:]
    test_images[:UPSCALED_PHOTO_COUNT] = [
        image.resize((UPSCALE_FACTOR * image.width, UPSCALE_FACTOR * image.height))
        for image in test_images[:UPSCALED_PHOTO_COUNT]
    ]
    train_labels, test_labels = np.split(is_animal, [PHOTO_TRAIN_COUNT])
    return Task(images[:PHOTO_TRAIN_COUNT], train_labels, test_images, test_labels)


TASK_LOADERS: dict[str, dict[str, TaskLoader]] = {
    "text": {
        "sst2": build_task_loader("sst2", train_count=3000, test_count=1821),
        "topics": load_topics_task,
    },
    "image": {
        "gtsrb": build_task_loader("gtsrb", train_count=1500, test_count=1500),
        "photos": load_photos_task,
        "cifar10": build_task_loader("cifar10", train_count=50_000, test_count=1500),
    },
}
DEFAULT_TASKS = {"text": ["sst2", "topics"], "image": ["gtsrb", "photos"]}
# The dataset of each task. It must not be part of the shadow data.
TASK_DATASETS = {
    "sst2": "sst2",
    "topics": "ag_news",
    "gtsrb": "gtsrb",
    "photos": "imagenet_sample",
    "cifar10": "cifar10",
}
