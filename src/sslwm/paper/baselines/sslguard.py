"""SSLGuard (Cong et al., CCS 2022): a private decoder maps stamped images' features to a secret vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import SGD, Adam, Optimizer

from sslwm.encoders.protocol import Encoder
from sslwm.paper.baselines.config import SslGuardConfig
from sslwm.paper.baselines.learnable_patch import LearnablePatch, build_box_mask
from sslwm.paper.baselines.trainer import (
    BaselineTrainer,
    load_held_out_pixels,
    load_unlabeled_pixels,
    sample_rows,
)
from sslwm.paper.experiment import RANDOM_SEED, Experiment
from sslwm.paper.networks import encode_pixels
from sslwm.paper.scales import PRETRAINING_DATASET
from sslwm.paper.triggers import SquareBox, compute_patch_box


@dataclass(frozen=True)
class MaskConfig:
    """The trigger replaces `fraction` of an image's values, in a corner square or at random positions."""

    layout: Literal["corner", "scattered"]
    fraction: float

    def build_mask(self, image_size: int) -> Tensor:
        """Return the trigger's mask, shaped (3, `image_size`, `image_size`)."""
        if self.layout == "scattered":
            return torch.rand(3, image_size, image_size) < self.fraction
        size, corner = round(image_size * self.fraction**0.5), compute_patch_box(image_size, image_size)
        return build_box_mask(image_size, SquareBox(corner.right - size, corner.bottom - size, size))


# The trigger size in the SSL-WM paper's comparison.
CORNER_MASK = MaskConfig("corner", 1 / 64)
# SSLGuard's own trigger.
SCATTERED_MASK = MaskConfig("scattered", 0.35)


class SslGuard(BaselineTrainer[SslGuardConfig]):
    """Alternately updates a shadow encoder, the key (trigger and decoder) and the marked encoder."""

    def __init__(
        self,
        experiment: Experiment,
        config: SslGuardConfig,
        *,
        original_encoder: Encoder,
        marked_encoder: Encoder,
        shadow_encoder: Encoder,
        corpus_pixels: Tensor,
        private_pixels: Tensor,
        trigger: LearnablePatch,
        secret: Tensor,
        decoder: nn.Module,
    ) -> None:
        super().__init__(experiment, config)
        self.original_encoder = original_encoder.requires_grad_(False)
        self.marked_encoder = marked_encoder
        self.shadow_encoder = shadow_encoder
        self._corpus_pixels = corpus_pixels
        self._private_pixels = private_pixels
        self.trigger = trigger
        self.secret = nn.Buffer(secret)
        self.decoder = decoder

    def build_optimizers(self) -> list[Optimizer]:
        config = self.config
        return [
            SGD(self.shadow_encoder.parameters(), config.shadow_learning_rate, config.sgd_momentum),
            Adam([*self.trigger.parameters(), *self.decoder.parameters()], config.key_learning_rate),
            SGD(self.marked_encoder.parameters(), config.learning_rate, config.sgd_momentum),
        ]

    def compute_losses(self) -> Iterator[Tensor]:
        clean_pixels = self.sample_batch(self._corpus_pixels)
        private_pixels = self.sample_batch(self._private_pixels)
        original_features = self.compute_features(self.original_encoder, clean_pixels)
        marked_features = self.compute_features(self.marked_encoder, clean_pixels)

        # The shadow encoder simulates an attacker who extracts the marked encoder.
        shadow_features = self.compute_features(self.shadow_encoder.train(), clean_pixels)
        yield -functional.cosine_similarity(shadow_features, marked_features.detach()).mean()

        # The key must decode stamped images under the marked and shadow encoders, and nothing else.
        stamped_pixels = self.trigger(private_pixels)
        positives = [
            self.compute_features(encoder, stamped_pixels)
            for encoder in (self.marked_encoder, self.shadow_encoder.eval())
        ]
        negatives = [
            original_features,
            marked_features.detach(),
            shadow_features.detach(),
            self.compute_features(self.original_encoder, stamped_pixels),
        ]
        yield self._compute_decoding_loss(positives, negatives)

        # The marked encoder must fit the updated key and preserve the original features.
        stamped_features = self.compute_features(self.marked_encoder, self.trigger(private_pixels).detach())
        utility = functional.cosine_similarity(marked_features, original_features).mean()
        yield self._compute_decoding_loss([stamped_features], [marked_features]) - utility

    @torch.no_grad()
    def compute_watermark_rate(self, encoder: Encoder) -> float:
        """Return SSLGuard's statistic: the fraction of stamped private images that decode to the secret."""
        batches = self._private_pixels.to(encoder.device).split(self.config.batch_size)
        features = torch.cat([self.compute_features(encoder, self.trigger(batch)) for batch in batches])
        return (self._compute_secret_similarity(features) > self.config.match_threshold).float().mean().item()

    def _compute_secret_similarity(self, features: Tensor) -> Tensor:
        return functional.cosine_similarity(self.decoder(features), self.secret)

    def _compute_decoding_loss(self, positives: Sequence[Tensor], negatives: Sequence[Tensor]) -> Tensor:
        """Return a loss that aligns decoded `positives` with the secret and makes `negatives` orthogonal."""
        terms = [-self._compute_secret_similarity(features) for features in positives]
        terms += [self._compute_secret_similarity(features).square() for features in negatives]
        return torch.stack([term.mean() for term in terms]).sum()


def build_sslguard(experiment: Experiment, config: SslGuardConfig, mask_config: MaskConfig) -> SslGuard:
    """Load the clean encoder and the training images, and return SSLGuard with a seeded initialization."""
    original_encoder, marked_encoder = experiment.load_clean_encoder(), experiment.load_clean_encoder()
    shadow_encoder = experiment.build_random_encoder()
    corpus_pixels = load_unlabeled_pixels(experiment, PRETRAINING_DATASET)
    torch.manual_seed(RANDOM_SEED)
    trigger = LearnablePatch(mask_config.build_mask(experiment.config.method.input_size))
    secret = torch.randn(1, config.secret_dim)
    example_pixels = sample_rows(corpus_pixels, 1).to(original_encoder.device)
    widths = (encode_pixels(original_encoder, example_pixels).shape[1], *config.decoder_hidden_sizes)
    hidden_layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return SslGuard(
        experiment,
        config,
        original_encoder=original_encoder,
        marked_encoder=marked_encoder,
        shadow_encoder=shadow_encoder,
        corpus_pixels=corpus_pixels,
        private_pixels=load_held_out_pixels(experiment),
        trigger=trigger,
        secret=secret,
        decoder=nn.Sequential(*hidden_layers, nn.Linear(widths[-1], config.secret_dim)),
    )
