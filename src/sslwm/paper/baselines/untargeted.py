"""The untargeted watermark of Wu et al. (arXiv 2201.08217), and the universal patch that forges it."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Adam, Optimizer

from sslwm.encoders.protocol import Encoder
from sslwm.paper.baselines.config import RunConfig, UntargetedConfig
from sslwm.paper.baselines.learnable_patch import LearnablePatch, build_box_mask
from sslwm.paper.baselines.trainer import BaselineTrainer
from sslwm.paper.experiment import RANDOM_SEED, Experiment
from sslwm.paper.transforms import stamp_pixels
from sslwm.paper.triggers import SquareBox, compute_patch_box


class UntargetedWatermark(BaselineTrainer[UntargetedConfig]):
    """Trains a copy of an encoder to keep clean features and move stamped ones, so they are misclassified."""

    def __init__(
        self,
        experiment: Experiment,
        config: UntargetedConfig,
        encoder: Encoder,
        corpus_pixels: Tensor,
        shadow_pixels: Tensor,
    ) -> None:
        super().__init__(experiment, config)
        self.original_encoder = deepcopy(encoder).requires_grad_(False)
        self.marked_encoder = deepcopy(encoder)
        self._corpus_pixels = corpus_pixels
        self._shadow_pixels = shadow_pixels

    def build_optimizers(self) -> list[Optimizer]:
        return [Adam(self.marked_encoder.parameters(), self.config.learning_rate)]

    def compute_losses(self) -> Iterator[Tensor]:
        shadow_pixels = self.sample_batch(self._shadow_pixels)
        clean_pixels = torch.cat([self.sample_batch(self._corpus_pixels), shadow_pixels])
        original_features = self.compute_features(self.original_encoder, clean_pixels)
        marked_features = self.compute_features(self.marked_encoder, clean_pixels)
        utility = functional.cosine_similarity(marked_features, original_features).mean()
        stamped_features = self.compute_features(self.marked_encoder, stamp_pixels(shadow_pixels))
        similarity = _compute_centered_similarity(stamped_features, original_features[-len(shadow_pixels) :])
        yield similarity - self.config.utility_weight * utility


class UntargetedPatchForgery(BaselineTrainer[RunConfig]):
    """Optimizes a patch that moves a frozen encoder's features in the same way. It needs no labels."""

    def __init__(
        self,
        experiment: Experiment,
        config: RunConfig,
        encoder: Encoder,
        patch: LearnablePatch,
        shadow_pixels: Tensor,
    ) -> None:
        super().__init__(experiment, config)
        self.encoder = encoder.requires_grad_(False)
        self.patch = patch
        self._shadow_pixels = shadow_pixels

    def build_optimizers(self) -> list[Optimizer]:
        return [Adam(self.patch.parameters(), self.config.learning_rate)]

    def compute_losses(self) -> Iterator[Tensor]:
        pixels = self.sample_batch(self._shadow_pixels)
        clean_features = self.compute_features(self.encoder, pixels)
        stamped_features = self.compute_features(self.encoder, self.patch(pixels))
        yield _compute_centered_similarity(stamped_features, clean_features)


def build_forger_patch(image_size: int) -> LearnablePatch:
    """Return a seeded random patch of the owner's size, in the opposite corner to keep the two distinct."""
    owner_box = compute_patch_box(image_size, image_size)
    margin = image_size - owner_box.right
    torch.manual_seed(RANDOM_SEED)
    return LearnablePatch(build_box_mask(image_size, SquareBox(margin, margin, owner_box.size)))


def _compute_centered_similarity(stamped_features: Tensor, clean_features: Tensor) -> Tensor:
    """Return the mean cosine after subtracting the clean mean, since raw ReLU features are all similar."""
    mean = clean_features.mean(0)
    return functional.cosine_similarity(stamped_features - mean, clean_features - mean).mean()
