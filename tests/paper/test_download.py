"""torchvision and `datasets` read local files here, so these tests use no network."""

import datasets
import pytest
from PIL import Image
from torchvision.datasets import GTSRB

from sslwm.audit.task import read_split, read_task
from sslwm.constants import TextPair
from sslwm.errors import SslwmError
from sslwm.paper import download
from sslwm.paper.download import (
    DATASET_SOURCES,
    DatasetSource,
    HubLoader,
    TorchvisionLoader,
    download_dataset,
)
from sslwm.paper.scales import EXPERIMENT_CONFIGS

MAX_ROWS = 9


def test_every_dataset_has_a_source():
    configs = [config for by_method in EXPERIMENT_CONFIGS.values() for config in by_method.values()]
    names = {name for config in configs for name in config.tasks + config.shadow_domains}
    assert names == DATASET_SOURCES.keys()


def test_hub_dataset_is_converted_to_a_readable_task(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(download, "_ROW_GROUP_SIZE", 2)
    dataset = datasets.Dataset.from_dict(
        {"premise": list("abc"), "hypothesis": list("xyz"), "label": [1, -1, 0]}
    ).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    for split_name in ("train", "test"):
        dataset.to_parquet(tmp_path / "hub" / f"{split_name}.parquet")
    loader = HubLoader(
        str(tmp_path / "hub"), {"text": "premise", "text_pair": "hypothesis", "label": "label"}
    )
    monkeypatch.setitem(DATASET_SOURCES, "snli", DatasetSource(loader))
    download_dataset("snli", tmp_path)
    task = read_task(tmp_path / "snli", MAX_ROWS, MAX_ROWS)
    assert (task.test, task.test_labels.tolist()) == ([TextPair("a", "x"), TextPair("c", "z")], [1, 0])
    assert (tmp_path / "snli/classes.txt").read_text() == "no\nyes\n"
    dataset.rename_column("premise", "text").to_parquet(tmp_path / "direct" / "train.parquet")
    assert read_split(tmp_path / "direct" / "train.parquet", MAX_ROWS) == (["a", "c"], [1, 0])


def test_completed_split_is_kept_when_a_later_split_fails(tmp_path, monkeypatch):
    for label, color in enumerate(["red", "blue"]):
        (class_directory := tmp_path / f"gtsrb/GTSRB/Training/{label:05}").mkdir(parents=True)
        Image.new("RGB", (40, 30), color).save(class_directory / "sign.ppm")

    def load_split(split_name, _):
        if split_name != "train":
            raise OSError("connection reset")
        return TorchvisionLoader(GTSRB)(split_name, tmp_path)

    data_directory = tmp_path / "data"
    monkeypatch.setitem(DATASET_SOURCES, "gtsrb", DatasetSource(load_split))
    with pytest.raises(SslwmError, match=r"Cannot download the test split of gtsrb .*connection reset"):
        download_dataset("gtsrb", data_directory)
    assert {path.name for path in (data_directory / "gtsrb").iterdir()} == {"train.parquet", "classes.txt"}

    # Only the test split can be loaded now, so downloading the train split again would raise.
    DATASET_SOURCES["gtsrb"] = DatasetSource(load_split, {"train": "unavailable", "test": "train"})
    download_dataset("gtsrb", data_directory)
    images = read_task(data_directory / "gtsrb", MAX_ROWS, MAX_ROWS).train
    assert [image.getpixel((0, 0)) for image in images] == [(255, 0, 0), (0, 0, 255)]
