"""A differentiable approximation of an image encoder's preprocessing, for optimizing input pixels."""

import statistics
from dataclasses import dataclass

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image, to_tensor

from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.detectors.target_model import TargetModel
from sslwm.encoders.protocol import Batch

_MAX_IMAGE_SIZE = 256
# Calibration intensities. They leave headroom on both sides for the overshoot of bicubic resizing.
_LOW_INTENSITY, _HIGH_INTENSITY = 48 / 255, 208 / 255
# Mean absolute difference from the real preprocessing, for intensities in [0, 1].
_MAX_APPROXIMATION_ERROR = 0.02


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Convert `pixels` (3, height, width) in [0, 1] to an RGB image, rounding to the nearest 8-bit value."""
    image: Image.Image = to_pil_image((255 * pixels).round().byte())
    return image


@dataclass(frozen=True, eq=False)
class DifferentiablePreprocessor:
    """Resizing, cropping and normalization as one separable affine map.

    Attributes:
        row_weights: Vertical resampling matrix, of shape (image_size, output_height).
        column_weights: Horizontal resampling matrix, of shape (image_size, output_width).
        scale: Normalization factor, of shape (3, output_height, output_width).
        offset: Normalized value of a black pixel, of the same shape.
    """

    row_weights: Tensor
    column_weights: Tensor
    scale: Tensor
    offset: Tensor

    def __call__(self, images: Tensor) -> Batch:
        """Map `images` (batch, 3, image_size, image_size) in [0, 1] to the encoder's input."""
        resampled = self.row_weights.T @ images @ self.column_weights
        return {"pixels": resampled.clamp(0, 1) * self.scale + self.offset}


def get_image_size(model: TargetModel) -> int:
    """Return the resolution at which detectors optimize pixels: the median short side of the samples."""
    short_sides = (min(image.size) for image in model.reference_set.samples)
    return min(_MAX_IMAGE_SIZE, int(statistics.median_low(short_sides)))


def sample_images(model: TargetModel, image_count: int) -> Tensor:
    """Return random reference images in [0, 1], of shape (image_count, 3, image_size, image_size)."""
    images = model.get_or_compute(_stack_reference_images)
    return images[torch.randperm(len(images))[:image_count]]


def get_preprocessor(model: TargetModel) -> DifferentiablePreprocessor:
    """Return the cached approximation of the encoder's preprocessing, or raise `Inapplicable`."""
    return model.get_or_compute(_fit_preprocessor)


def _stack_reference_images(model: TargetModel) -> Tensor:
    size = (get_image_size(model),) * 2
    images = [to_tensor(ImageOps.fit(image.convert("RGB"), size)) for image in model.reference_set.samples]
    return torch.stack(images).to(model.runtime.device)


def _fit_preprocessor(model: TargetModel) -> DifferentiablePreprocessor:
    """Measure the real preprocessing's response to uniform images, and to each single row and column."""
    image_size = get_image_size(model)

    def preprocess(pixels: Tensor) -> Tensor:
        image = convert_to_image(pixels.expand(3, image_size, image_size))
        return model.frozen_classifier.prepare([image])["pixels"][0]

    low_response = preprocess(torch.tensor(_LOW_INTENSITY))
    high_response = preprocess(torch.tensor(_HIGH_INTENSITY))
    if len(low_response) != 3:
        raise Inapplicable(f"It needs RGB input, and the encoder takes {len(low_response)} channels.")

    def measure_response(impulse: Tensor) -> Tensor:
        return (preprocess(impulse) - low_response) / (high_response - low_response)

    impulses = _LOW_INTENSITY + (_HIGH_INTENSITY - _LOW_INTENSITY) * torch.eye(image_size)
    scale = (high_response - low_response) / (_HIGH_INTENSITY - _LOW_INTENSITY)
    preprocessor = DifferentiablePreprocessor(
        row_weights=torch.stack([measure_response(row.view(-1, 1)).mean((0, 2)) for row in impulses]),
        column_weights=torch.stack([measure_response(row.view(1, -1)).mean((0, 1)) for row in impulses]),
        scale=scale,
        offset=low_response - _LOW_INTENSITY * scale,
    )
    example = model.get_or_compute(_stack_reference_images)[:1]
    error = float(((preprocessor(example)["pixels"] - preprocess(example[0])) / scale).abs().mean())
    # Written with `not`, so that a NaN error is rejected too.
    if not error < _MAX_APPROXIMATION_ERROR:
        raise Inapplicable(
            "The encoder's preprocessing does more than resize, crop and normalize: its linear approximation "
            f"has a mean absolute error of {error:.3f}, and the limit is {_MAX_APPROXIMATION_ERROR}."
        )
    return preprocessor
