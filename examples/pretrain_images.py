"""Pre-train a small CNN with SimCLR and the watermark loss. Needs `pip install lightly`.

python examples/pretrain_images.py photos/ signs/ --key acme.key --out encoder.pt
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from lightly.loss import NTXentLoss
from PIL import Image, ImageOps
from torch import nn
from torchvision.transforms import v2

import sslwm

IMAGE_SIZE = 32
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
FEATURE_DIM = 128
PROJECTION_DIM = 64
# The input channels, output channels and stride of each 3x3 convolution.
CONVOLUTIONS = [(3, 32, 2), (32, 64, 2), (64, 96, 1), (96, FEATURE_DIM, 2)]
BATCH_SIZE = 32
STEP_COUNT = 500
PEAK_LEARNING_RATE = 4e-3
WARMUP_FRACTION = 0.1
TEMPERATURE = 0.2
WATERMARK_WEIGHT = 2

AUGMENTATION = v2.Compose(
    [
        v2.RandomResizedCrop(IMAGE_SIZE, scale=(0.25, 1), ratio=(0.5, 2), antialias=False),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=(0, 1.6)),
        v2.RandomGrayscale(0.2),
    ]
)


def resize_images(images):
    """Return center-cropped PIL images as pixels in [0, 1], (batch_size, 3, IMAGE_SIZE, IMAGE_SIZE)."""
    pixels = np.stack([ImageOps.fit(image.convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE)) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def normalize_pixels(pixels):
    """Map [0, 1] to [-1, 1]."""
    return 2 * pixels - 1


class Encoder(nn.Sequential):
    """Maps preprocessed images to pooled features, (batch_size, FEATURE_DIM)."""

    def __init__(self):
        layers = []
        for in_channels, out_channels, stride in CONVOLUTIONS:
            layers += [
                nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1, bias=False),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(),
            ]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def preprocess(self, images):
        return normalize_pixels(resize_images(images))


def pretrain_encoder(images, output_path, key=None, shadow_data=None, step_count=STEP_COUNT):
    """Train an encoder, save its weights and return it. Without `key`, this is plain SimCLR."""
    encoder = Encoder()
    head = nn.Sequential(
        nn.Linear(FEATURE_DIM, FEATURE_DIM),
        nn.BatchNorm1d(FEATURE_DIM),
        nn.ReLU(),
        nn.Linear(FEATURE_DIM, PROJECTION_DIM),
    )
    contrastive_loss = NTXentLoss(TEMPERATURE)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, total_steps=step_count, pct_start=WARMUP_FRACTION
    )
    pixels = resize_images(images)
    if key:
        loader = sslwm.StampedLoader(shadow_data, key)
        watermark_loss = sslwm.WatermarkLoss(key)

    for step in range(step_count):
        # Each image occurs in both halves of the batch, with independent augmentations.
        batch = pixels[torch.randperm(len(pixels))[:BATCH_SIZE].repeat(2)]
        views = normalize_pixels(torch.stack([AUGMENTATION(image) for image in batch]))
        if key:
            stamped, roles = loader[step]
            # One forward pass for both, or BatchNorm's statistics would differ between the two parts.
            features = encoder(torch.cat([views, encoder.preprocess(stamped)]))
            loss = contrastive_loss(*head(features[: len(views)]).chunk(2))
            loss = loss + WATERMARK_WEIGHT * watermark_loss(features[len(views) :], roles)
        else:
            loss = contrastive_loss(*head(encoder(views)).chunk(2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    torch.save(encoder.state_dict(), output_path)
    if key:
        loader.finish(output_path)
    return encoder.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directories", type=Path, nargs="+", help="JPEG or PNG files, one directory per domain"
    )
    parser.add_argument("--key", type=sslwm.Key.load, help="without it, the encoder is not marked")
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    arguments = parser.parse_args()
    paths = sorted(path for directory in arguments.directories for path in directory.rglob("*"))
    images = (Image.open(path) for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)
    pretrain_encoder(images, arguments.out, arguments.key, arguments.directories, arguments.steps)
