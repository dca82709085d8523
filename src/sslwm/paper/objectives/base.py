"""The interface between a self-supervised method and the training step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from sslwm.encoders.protocol import Encoder
from sslwm.paper.networks import BACKBONES, build_image_encoder, encode_pixels
from sslwm.paper.objectives.batch_norm import CleanBatchNormMode
from sslwm.paper.scales import MethodConfig
from sslwm.paper.transforms import apply_color_jitter, apply_random_crop, stamp_pixels


class Example(NamedTuple):
    """An unlabeled image or text. Only CLIP uses `caption`."""

    sample: Any
    caption: str = ""


class ObjectiveOutput(NamedTuple):
    """The scalar self-supervised loss, and the (M, feature_dim) input of the watermark loss (Eq. 2)."""

    utility_loss: Tensor
    stamped_features: Tensor


class Objective(nn.Module, ABC):
    """An encoder and the auxiliary networks that its self-supervised method trains with it."""

    encoder: Encoder

    def __init__(self, config: MethodConfig) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def from_config(cls, config: MethodConfig) -> Self:
        """Return the objective with randomly initialized weights."""
        return cls(config)

    def load_pretrained_weights(self) -> None:
        """Load the published weights, for a method that is not pre-trained from scratch."""

    def prepare_training(self, corpus: Sequence[Example]) -> None:
        """Enter training mode, and precompute what the method needs for batches drawn from `corpus`."""
        self.train()

    @abstractmethod
    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        """Return the utility loss on `clean_batch` and the features of `shadow_batch` after stamping.

        `shadow_batch` is empty during pre-training.
        """


class ImageObjective(Objective):
    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        self.encoder = build_image_encoder(config.backbone, config.input_size)
        self.feature_dim = BACKBONES[config.backbone].feature_dim

    def prepare_pixels(self, examples: Sequence[Example]) -> Tensor:
        """Return the images as a batch of shape (N, 3, H, W) on the encoder's device."""
        return self.encoder.prepare([example.sample for example in examples])["pixels"]

    def augment_pixels(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            pixels = apply_random_crop(pixels, self.config.min_crop_area, self.config.horizontal_flip)
            return apply_color_jitter(pixels) if self.config.color_jitter else pixels

    def sample_two_views(self, examples: Sequence[Example]) -> Tensor:
        """Return two augmentations of each image, shaped (2N, 3, H, W): all first views, then all second."""
        return self.augment_pixels(self.prepare_pixels(examples).repeat(2, 1, 1, 1))

    def encode_with_shadow(self, pixels: Tensor, shadow_batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Return the features of `pixels` and of the augmented, stamped `shadow_batch`, in one pass."""
        clean_count = len(pixels)
        if shadow_batch:
            pixels = torch.cat([pixels, stamp_pixels(self.augment_pixels(self.prepare_pixels(shadow_batch)))])
        with CleanBatchNormMode(clean_count) if shadow_batch else nullcontext():
            features = encode_pixels(self.encoder, pixels)
        return features[:clean_count], features[clean_count:]
