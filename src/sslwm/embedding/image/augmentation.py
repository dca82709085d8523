"""Augmented training images: what an encoder receives after a suspect has preprocessed a stamped probe.

The patches' positions are tracked through every transform, and all randomness comes from one seeded
`random.Random`, so that a key determines its watermark.
"""

import io
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from torch import Tensor

from sslwm.encoders.protocol import Batch, Encoder
from sslwm.triggers.image import GRID_SIZE, PATCH_SIZE_FRACTION, Patch

# One in each quadrant.
PATCHES_PER_IMAGE = 4
_MAX_PIXEL_VALUE = 255
_CALIBRATION_IMAGE_SIZE = 256
_RESAMPLING_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
_ENHANCERS = (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness)


@dataclass(frozen=True)
class AugmentationConfig:
    """Probabilities and (low, high) ranges of the transforms. A `log2` range is one of exponents of 2."""

    # The stamped image's short side, relative to the part of it that the encoder sees.
    zoom: tuple[float, float] = (0.95, 1.25)
    thumbnail_probability: float = 0.6
    thumbnail_sizes: tuple[int, ...] = (28, 32, 32, 32, 32, 40, 48, 64)
    # The chance that the background is one image and not a mosaic.
    single_image_probability: float = 0.3
    # A mosaic tile's size, relative to a shadow image's short side.
    log2_tile_scale: tuple[float, float] = (0, 1.3)
    max_tiles_per_side: int = 7
    crop_scale: tuple[float, float] = (0.7, 1)
    shapes_probability: float = 0.15
    shape_count: tuple[int, int] = (5, 80)
    # Relative to the image size.
    log2_shape_size: tuple[float, float] = (-4, -1)
    # Lines get one pixel wider for each multiple of this image size.
    pixels_per_line_width: int = 64
    color_jitter_probability: float = 0.6
    # For saturation, contrast, brightness and sharpness.
    log2_color_jitter: tuple[tuple[float, float], ...] = ((-2, 2), (-1.3, 1), (-1.3, 0.4), (0, 2.5))
    # Some pipelines resize a photo to a square, which changes a patch's aspect ratio.
    aspect_change_probability: float = 0.25
    aspect_ratio: tuple[float, float] = (0.6, 1)
    transpose_aspect_probability: float = 0.3
    jpeg_before_resize_probability: float = 0.55
    jpeg_after_resize_probability: float = 0.2
    jpeg_quality: tuple[int, int] = (60, 95)
    blur_probability: float = 0.1
    # The largest blur radius is the image size divided by this.
    blur_radius_divisor: int = 100


_CONFIG = AugmentationConfig()


@dataclass(frozen=True)
class AugmentationParams:
    """The properties that the images of one downstream dataset have in common.

    Attributes:
        is_thumbnail: The image is stamped at a low resolution and then enlarged.
        has_shapes: Flat shapes are drawn on the background.
        color_jitter: Factors for saturation, contrast, brightness and sharpness, or none.
    """

    is_thumbnail: bool
    has_shapes: bool
    color_jitter: tuple[float, ...]

    @classmethod
    def sample(cls, rng: random.Random) -> Self:
        color_jitter = tuple(2 ** rng.uniform(*exponents) for exponents in _CONFIG.log2_color_jitter)
        return cls(
            is_thumbnail=rng.random() < _CONFIG.thumbnail_probability,
            has_shapes=rng.random() < _CONFIG.shapes_probability,
            color_jitter=color_jitter if rng.random() < _CONFIG.color_jitter_probability else (),
        )


@dataclass(frozen=True)
class ImageAugmenter:
    """Samples batches of augmented shadow images, normalized as the encoder expects.

    Attributes:
        domains: The shadow images, by domain.
        image_size: The side length of the output, in pixels.
        pixel_offset: Shape (3,). The normalized value of black.
        pixel_scale: Shape (3,). The normalized value's increase per 8-bit level.
    """

    domains: Sequence[Sequence[Image.Image]]
    image_size: int
    pixel_offset: Tensor
    pixel_scale: Tensor

    @classmethod
    def from_encoder(cls, encoder: Encoder, domains: Sequence[Sequence[Image.Image]]) -> Self:
        """Infer the input size and the normalization by preprocessing a black and a white image."""
        size = (_CALIBRATION_IMAGE_SIZE, _CALIBRATION_IMAGE_SIZE)
        black, white = encoder.prepare([Image.new("RGB", size, color) for color in ("black", "white")])[
            "pixels"
        ]
        return cls(domains, black.shape[-1], black[:, 0, 0], (white - black)[:, 0, 0] / _MAX_PIXEL_VALUE)

    def halve_image_size(self) -> Self:
        return replace(self, image_size=self.image_size // 2)

    def sample_clean_batch(
        self, image_count: int, rng: random.Random, params: AugmentationParams | None = None
    ) -> Batch:
        """Return images without patches. Without `params`, each image draws its own."""
        return self._collate([self._sample_image([], params, rng)[0] for _ in range(image_count)])

    def sample_stamped_batch(
        self, patches: Sequence[Patch], rng: random.Random, params: AugmentationParams | None
    ) -> tuple[Batch, Tensor]:
        """Return images that hold `patches` in order, and (patches, 2) centers as (y, x) in [0, 1]."""
        samples = [
            self._sample_image(patches[start : start + PATCHES_PER_IMAGE], params, rng)
            for start in range(0, len(patches), PATCHES_PER_IMAGE)
        ]
        centers = [center for _, image_centers in samples for center in image_centers]
        batch = self._collate([image for image, _ in samples])
        return batch, torch.tensor(centers, device=self.pixel_offset.device)

    def _collate(self, images: Sequence[Image.Image]) -> Batch:
        pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images]))
        normalized = torch.addcmul(self.pixel_offset, pixels.to(self.pixel_offset.device), self.pixel_scale)
        return {"pixels": normalized.permute(0, 3, 1, 2)}

    def _sample_image(
        self, patches: Sequence[Patch], params: AugmentationParams | None, rng: random.Random
    ) -> tuple[Image.Image, list[tuple[float, float]]]:
        """Return one augmented image, and the center of each of its patches."""
        params = params or AugmentationParams.sample(rng)
        zoom = rng.uniform(*_CONFIG.zoom)
        # The short side of the image that the verifier stamped.
        source_size = self.image_size * zoom
        if params.is_thumbnail:
            source_size = min(source_size, rng.choice(_CONFIG.thumbnail_sizes))
        image = self._sample_background(round(source_size / zoom), params, rng)

        changes_aspect = not params.is_thumbnail and rng.random() < _CONFIG.aspect_change_probability
        aspect_ratio = rng.uniform(*_CONFIG.aspect_ratio) if changes_aspect else 1
        width, height = (
            max(GRID_SIZE, round(source_size * PATCH_SIZE_FRACTION * scale)) for scale in (aspect_ratio, 1)
        )
        if rng.random() < _CONFIG.transpose_aspect_probability:
            width, height = height, width
        quadrant_size, centers = image.width // 2, []
        for (row, column), patch in zip(product((0, quadrant_size), repeat=2), patches, strict=False):
            # Offsets are even, like a real stamp's.
            left, top = (
                (start + rng.randint(0, quadrant_size - length)) // 2 * 2
                for start, length in ((column, width), (row, height))
            )
            image.paste(patch.render(width, height), (left, top))
            centers.append(((top + height / 2) / image.height, (left + width / 2) / image.width))
        return self._resize_and_degrade(image, rng), centers

    def _resize_and_degrade(self, image: Image.Image, rng: random.Random) -> Image.Image:
        if rng.random() < _CONFIG.jpeg_before_resize_probability:
            image = _compress_jpeg(image, rng)
        image = image.resize((self.image_size, self.image_size), rng.choice(_RESAMPLING_FILTERS))
        if rng.random() < _CONFIG.blur_probability:
            radius = rng.uniform(0, self.image_size / _CONFIG.blur_radius_divisor)
            image = image.filter(ImageFilter.BoxBlur(radius))
        return _compress_jpeg(image, rng) if rng.random() < _CONFIG.jpeg_after_resize_probability else image

    def _sample_background(self, size: int, params: AugmentationParams, rng: random.Random) -> Image.Image:
        """Return a mosaic of one domain's images. Tiling gives fine detail even if they are all small."""
        images, tile_size = rng.choice(self.domains), size
        if rng.random() >= _CONFIG.single_image_probability:
            tile_size = min(size, round(min(images[0].size) * 2 ** rng.uniform(*_CONFIG.log2_tile_scale)))
        tile_size = max(tile_size, size // _CONFIG.max_tiles_per_side)
        background = Image.new("RGB", (size, size))
        for left, top in product(range(0, size, tile_size), repeat=2):
            background.paste(_crop_random_square(rng.choice(images), tile_size, rng), (left, top))
        if params.has_shapes:
            _draw_shapes(background, rng)
        for enhancer, factor in zip(_ENHANCERS, params.color_jitter, strict=False):
            background = enhancer(background).enhance(factor)
        return background


def _crop_random_square(image: Image.Image, size: int, rng: random.Random) -> Image.Image:
    crop_size = min(image.size) * rng.uniform(*_CONFIG.crop_scale)
    left, top = (rng.uniform(0, length - crop_size) for length in image.size)
    return image.resize(
        (size, size), Image.Resampling.BILINEAR, (left, top, left + crop_size, top + crop_size)
    )


def _draw_shapes(image: Image.Image, rng: random.Random) -> None:
    """Draw flat shapes in place. Signs, charts and cartoons are the likeliest false positives for a patch."""
    draw, size = ImageDraw.Draw(image), image.width
    line_width = 1 + size // _CONFIG.pixels_per_line_width
    for _ in range(rng.randint(*_CONFIG.shape_count)):
        x, y = rng.randrange(size), rng.randrange(size)
        extent = size * 2 ** rng.uniform(*_CONFIG.log2_shape_size)
        box = (x - extent * rng.random(), y - extent * rng.random(), x + extent / 2, y + extent / 2)
        color = tuple(rng.choice((0, _MAX_PIXEL_VALUE, rng.randrange(_MAX_PIXEL_VALUE + 1))) for _ in "RGB")
        rng.choice((draw.rectangle, draw.ellipse, draw.line))(box, fill=color, width=line_width)


def _compress_jpeg(image: Image.Image, rng: random.Random) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=rng.randint(*_CONFIG.jpeg_quality))
    return Image.open(buffer)
