"""An image task that a small CNN learns in seconds: an image's class is its mean hue, under noise."""

import colorsys
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from sslwm.audit.task import Task
from sslwm.encoders.protocol import ImageEncoder

CLASS_COUNT, IMAGE_SIZE = 6, 32
CLASS_COLORS = 255 * np.array(
    [colorsys.hsv_to_rgb(label / CLASS_COUNT, 0.4, 0.6) for label in range(CLASS_COUNT)]
)


def make_split(sample_count, seed):
    rng, labels = np.random.default_rng(seed), np.arange(sample_count) % CLASS_COUNT
    noise = rng.normal(0, 30, (sample_count, 4, 4, 3))
    grids = (CLASS_COLORS[labels, None, None] + noise).clip(0, 255).astype(np.uint8)
    images = [
        Image.fromarray(grid).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC) for grid in grids
    ]
    return images, torch.from_numpy(labels)


def make_task():
    return Task(*make_split(480, 0), *make_split(120, 1))


def make_image_cell(image):
    """Return an image in the form in which Hugging Face datasets store it."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def write_task(directory, row_count):
    directory.mkdir()
    for seed, split in enumerate(("train", "test")):
        images, labels = make_split(row_count, seed)
        table = pa.table({"image": list(map(make_image_cell, images)), "label": labels.tolist()})
        pq.write_table(table, directory / f"{split}.parquet")
    return directory


def make_encoder():
    layers = []
    for in_channels, out_channels, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 96, 2)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 2 + stride, stride, 1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ]
    return ImageEncoder(
        nn.Sequential(*layers), lambda image: 4 * to_tensor(image.resize((IMAGE_SIZE, IMAGE_SIZE))) - 2
    )
