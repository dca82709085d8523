"""Small synthetic datasets under the real datasets' names, and a tiny BERT for their vocabulary."""

import random
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from transformers import BertConfig, BertForMaskedLM, BertTokenizer

CLASS_COUNT = 4
TINY_IMAGENET_CLASS_COUNT = 20
IMAGE_SIZE = 32
WORDS = [f"w{index}" for index in range(40)]
IMAGE_DATASETS = ("cifar10", "gtsrb", "tiny_imagenet", "imagenet_sample", "stl10", "cinic10")
TEXT_DATASETS = ("wikitext", "snli", "mrpc", "imdb", "sst2")


def make_grating_image(label, rng):
    """Return a noisy sinusoidal grating whose orientation encodes `label`."""
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] / IMAGE_SIZE
    angle = np.pi * label / CLASS_COUNT
    wave = np.sin(rng.uniform(15, 30) * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 6))
    pixels = rng.uniform(70, 180, 3) + 60 * wave[..., None] + rng.normal(0, 8, (IMAGE_SIZE, IMAGE_SIZE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def make_image_rows(row_count, seed, label_count=CLASS_COUNT):
    rng, rows = np.random.default_rng(seed), []
    for index in range(row_count):
        make_grating_image(index % CLASS_COUNT, rng).save(buffer := BytesIO(), "PNG")
        rows.append({"image": {"bytes": buffer.getvalue(), "path": ""}, "label": index % label_count})
    return rows


def make_text_rows(row_count, seed, with_pairs):
    """Return rows of two classes, which use disjoint halves of WORDS."""
    rng = random.Random(seed)
    return [
        {"text": " ".join(rng.choices(WORDS[index % 2 :: 2], k=rng.randint(5, 12))), "label": index % 2}
        | ({"text_pair": " ".join(rng.choices(WORDS, k=5))} if with_pairs else {})
        for index in range(row_count)
    ]


def write_datasets(directory):
    for seed, name in enumerate((*IMAGE_DATASETS, *TEXT_DATASETS)):
        (directory / name).mkdir()
        for split, row_count in (("train", 20 if name == "imagenet_sample" else 120), ("test", 80)):
            if name in IMAGE_DATASETS:
                label_count = TINY_IMAGENET_CLASS_COUNT if name == "tiny_imagenet" else CLASS_COUNT
                rows = make_image_rows(row_count, [seed, row_count], label_count)
            else:
                rows = make_text_rows(row_count, f"{seed}/{split}", with_pairs=name in ("snli", "mrpc"))
            pq.write_table(pa.Table.from_pylist(rows), directory / name / f"{split}.parquet")
        class_names = [f"{name} {label}\n" for label in range(TINY_IMAGENET_CLASS_COUNT)]
        (directory / name / "classes.txt").write_text("".join(class_names))


def write_tiny_bert(directory):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bb", "##b", *WORDS]
    config = BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    BertForMaskedLM(config).save_pretrained(directory)
    BertTokenizer({token: index for index, token in enumerate(vocabulary)}).save_pretrained(directory)
