"""Collecting the gate layers' inputs on clean and stamped images, optionally with perturbed weights."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from sslwm.embedding.image.augmentation import PATCHES_PER_IMAGE, AugmentationParams, ImageAugmenter
from sslwm.training.hooks import HookedEncoder, PreHooks, Weights
from sslwm.training.layers import count_positions, flatten_positions, gather_windows
from sslwm.triggers.image import Patch

_CLEAN_IMAGE_COUNT = 12
# The positions nearest to a patch's center, among which a gate may choose.
_POSITIONS_PER_PATCH = 4


@dataclass(frozen=True)
class ActivationBatch:
    """One layer's inputs.

    Attributes:
        clean_inputs: The layer's whole input for a batch of clean images.
        patch_windows: Shape (patches, positions, window_size). The windows nearest to each patch.
        trigger_indices: Shape (patches,).
    """

    clean_inputs: Tensor
    patch_windows: Tensor
    trigger_indices: Tensor


@dataclass(frozen=True)
class PositionGrid:
    """Maps a layer's positions to image coordinates.

    Attributes:
        layer: A linear layer or convolution.
        prefix_token_count: The class and register tokens that precede the square grid.
        centers: Shape (grid positions, 2). Each receptive field's center as (y, x) in [0, 1].
    """

    layer: nn.Module
    prefix_token_count: int
    centers: Tensor

    @classmethod
    def measure(cls, encoder: HookedEncoder, layer_name: str, pixels: Tensor) -> Self:
        layer = encoder.modules[layer_name]
        position_count = count_positions(layer, *encoder.capture_inputs([layer_name], {"pixels": pixels}))
        grid_size = math.isqrt(position_count)
        coordinates = (torch.arange(grid_size, device=encoder.runtime.device) + 0.5) / grid_size
        centers = torch.cartesian_prod(coordinates, coordinates)
        if isinstance(layer, nn.Conv2d):
            # Padded strides shift receptive fields by up to half a cell. That matters because patches on
            # enlarged thumbnails are always centered on a position.
            middle = grid_size // 2 * (grid_size + 1)
            centers += _find_receptive_field_center(encoder, layer_name, middle, pixels) - centers[middle]
        return cls(layer, position_count - grid_size**2, centers)

    def gather_nearest_windows(self, patch_centers: Tensor, inputs: Tensor) -> Tensor:
        """Return (patches, positions, window_size) from `inputs`, whose images hold the patches in order."""
        image_indices = torch.arange(len(patch_centers), device=inputs.device)[:, None] // PATCHES_PER_IMAGE
        nearest = torch.cdist(patch_centers, self.centers).argsort()[:, :_POSITIONS_PER_PATCH]
        position_count = self.prefix_token_count + len(self.centers)
        return gather_windows(
            self.layer, inputs, image_indices * position_count + self.prefix_token_count + nearest
        )


@dataclass(frozen=True)
class ActivationCollector:
    """Collects the inputs of the layers in `grids`, by name and in execution order, at one image size."""

    encoder: HookedEncoder
    augmenter: ImageAugmenter
    grids: dict[str, PositionGrid]

    @classmethod
    def from_layers(
        cls, encoder: HookedEncoder, layer_names: Sequence[str], augmenter: ImageAugmenter
    ) -> Self:
        pixels = augmenter.sample_clean_batch(image_count=2, rng=random.Random(0))["pixels"]
        return cls(
            encoder, augmenter, {name: PositionGrid.measure(encoder, name, pixels) for name in layer_names}
        )

    def collect_activations(
        self,
        patches: Sequence[Patch],
        trigger_indices: list[int],
        max_weight_noise: float,
        rng: random.Random,
    ) -> list[ActivationBatch]:
        """Stamp each of `trigger_indices` once, and return one batch for each layer."""
        encoder, dtype, layer_names = self.encoder, self.encoder.runtime.dtype, list(self.grids)
        # Fine-tuning fits BatchNorm to one dataset, so all images then share their parameters.
        params = AugmentationParams.sample(rng) if max_weight_noise and encoder.batch_norms else None
        clean_batch = self.augmenter.sample_clean_batch(_CLEAN_IMAGE_COUNT, rng, params)
        stamped_batch, patch_centers = self.augmenter.sample_stamped_batch(
            [patches[index] for index in trigger_indices], rng, params
        )
        clean_inputs: list[Tensor] = []

        def run_clean(pre_hooks: PreHooks, weights: Weights | None) -> None:
            clean_inputs.extend(encoder.capture_inputs(layer_names, clean_batch, pre_hooks, weights))

        weights = encoder.perturb_weights(max_weight_noise, rng, run_clean) if max_weight_noise else None
        # Refitting BatchNorm has already run the clean batch.
        if not clean_inputs:
            run_clean({}, weights)
        stamped_inputs = encoder.capture_inputs(layer_names, stamped_batch, weights=weights)
        indices = torch.tensor(trigger_indices, device=patch_centers.device)
        return [
            ActivationBatch(
                clean.to(dtype), grid.gather_nearest_windows(patch_centers, stamped.to(dtype)), indices
            )
            for grid, clean, stamped in zip(self.grids.values(), clean_inputs, stamped_inputs, strict=True)
        ]


@torch.enable_grad()
def _find_receptive_field_center(
    encoder: HookedEncoder, layer_name: str, position: int, pixels: Tensor
) -> Tensor:
    """Return the center, as (y, x) in [0, 1], of the pixels with a nonzero gradient at `position`."""
    pixels = pixels.clone().requires_grad_()
    outputs = encoder.run({"pixels": pixels}, until=layer_name)["states"]
    energy = flatten_positions(encoder.modules[layer_name], outputs)[:, position].square().sum()
    [gradients] = torch.autograd.grad(energy, pixels)
    coordinates = gradients.flatten(0, 1).any(0).nonzero()
    return (coordinates.amin(0) + coordinates.amax(0) + 1) / (2 * pixels.shape[-1])
