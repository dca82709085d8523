"""Image conversion, stamping and augmentation. `pixels` are floats in [0, 1], shaped (N, 3, H, W).

The augmentations draw independent parameters for each image and run on the whole batch. torchvision draws
one set for each call, and calling it per image is about 15 times slower on a CPU at 32 pixels.
"""

import math

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import to_pil_image, to_tensor

from sslwm.paper.triggers import compute_patch_box, render_patch

# SimCLR's augmentation parameters for CIFAR-10.
_ASPECT_RATIO_RANGE = (3 / 4, 4 / 3)
_FLIP_PROBABILITY = 0.5
_JITTER_PROBABILITY = 0.8
_GRAYSCALE_PROBABILITY = 0.2
# Largest relative change of brightness, contrast and saturation.
_JITTER_STRENGTH = 0.4
# Largest hue shift, as a fraction of the color circle.
_MAX_HUE_SHIFT = 0.1
_RGB_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def resize_to_square(image: Image.Image, image_size: int) -> Image.Image:
    """Center-crop and resize `image` to `image_size` x `image_size` pixels."""
    size = (image_size, image_size)
    return image if image.size == size else ImageOps.fit(image, size)


def convert_to_pixels(image: Image.Image, image_size: int) -> Tensor:
    """Return an RGB image as a tensor of shape (3, `image_size`, `image_size`)."""
    pixels: Tensor = to_tensor(resize_to_square(image, image_size))
    return pixels


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Return a tensor of shape (3, H, W) as an RGB image, rounded to the nearest 8-bit values."""
    image: Image.Image = to_pil_image(pixels.detach().mul(255).round().byte())
    return image


def stamp_pixels(pixels: Tensor) -> Tensor:
    """Return a copy of the batch with the paper's patch on every image."""
    box = compute_patch_box(pixels.shape[3], pixels.shape[2])
    patch = convert_to_pixels(render_patch(box.size), box.size)
    stamped = pixels.clone()
    stamped[:, :, box.top : box.bottom, box.left : box.right] = patch
    return stamped


def apply_random_crop(pixels: Tensor, min_area_fraction: float, horizontal_flip: bool) -> Tensor:
    """Crop each image at random and resize it back. With `horizontal_flip`, also flip it at random."""
    batch_size = len(pixels)
    areas = _sample_uniform(min_area_fraction, 1, batch_size)
    min_log_ratio, max_log_ratio = map(math.log, _ASPECT_RATIO_RANGE)
    aspect_ratios = _sample_uniform(min_log_ratio, max_log_ratio, batch_size).exp()
    scales = torch.stack([areas * aspect_ratios, areas / aspect_ratios], 1).sqrt().clamp(max=1)
    centers = _sample_uniform(-1, 1, batch_size, 2) * (1 - scales)
    if horizontal_flip:
        scales[:, 0] *= torch.where(torch.rand(batch_size) < _FLIP_PROBABILITY, -1, 1)
    affine_matrices = torch.cat([scales.diag_embed(), centers[:, :, None]], 2).to(pixels)
    grid = functional.affine_grid(affine_matrices, list(pixels.shape), align_corners=False)
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def apply_color_jitter(pixels: Tensor) -> Tensor:
    """Apply random color jitter and random grayscale, as one affine color transform for each image."""
    batch_size = len(pixels)
    is_jittered = torch.rand(batch_size) < _JITTER_PROBABILITY
    is_colored = torch.rand(batch_size) >= _GRAYSCALE_PROBABILITY
    jitter = _sample_uniform(-_JITTER_STRENGTH, _JITTER_STRENGTH, 3, batch_size)
    brightness, contrast, saturation = 1 + jitter * is_jittered
    hue_angles = _sample_uniform(-_MAX_HUE_SHIFT, _MAX_HUE_SHIFT, batch_size) * 2 * math.pi * is_jittered
    # In YIQ, saturation scales the chroma plane and hue rotates it.
    chroma = torch.polar(saturation * is_colored, hue_angles)
    yiq_matrices = torch.eye(3).repeat(batch_size, 1, 1)
    rotations = torch.stack([chroma.real, -chroma.imag, chroma.imag, chroma.real], 1)
    yiq_matrices[:, 1:, 1:] = rotations.view(batch_size, 2, 2)
    rgb_matrices = _RGB_TO_YIQ.inverse() @ yiq_matrices @ _RGB_TO_YIQ * (brightness * contrast)[:, None, None]
    offsets = pixels.mean((1, 2, 3)) * (brightness * (1 - contrast)).to(pixels)
    jittered = torch.baddbmm(offsets[:, None, None], rgb_matrices.to(pixels), pixels.flatten(2))
    return jittered.clamp(0, 1).view_as(pixels)


def _sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)
