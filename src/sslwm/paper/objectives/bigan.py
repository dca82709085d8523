"""BiGAN (Donahue et al., 2017): adversarial matching of (x, encoder(x)) and (generator(z), z) pairs."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.paper.networks import BIGAN_NEGATIVE_SLOPE
from sslwm.paper.objectives.base import Example, ImageObjective, ObjectiveOutput
from sslwm.paper.scales import MethodConfig

_LATENT_DIM = 64
# Three stride-2 convolutions map between a 32-pixel image and a feature map of this size.
_FEATURE_MAP_SIZE = 4
_PIXEL_MEAN, _PIXEL_STD = 0.5, 0.25


def _build_generator(channels: int) -> nn.Sequential:
    """Return a network from latents, shaped (N, _LATENT_DIM), to pixels, shaped (N, 3, 32, 32)."""
    shape = (channels, _FEATURE_MAP_SIZE, _FEATURE_MAP_SIZE)
    layers: list[nn.Module] = [nn.Linear(_LATENT_DIM, math.prod(shape)), nn.Unflatten(1, shape)]
    for in_channels, out_channels in pairwise((channels, channels // 2, channels // 4, 3)):
        layers += [
            nn.BatchNorm2d(in_channels),
            nn.ReLU(),
            nn.ConvTranspose2d(in_channels, out_channels, kernel_size=4, stride=2, padding=1),
        ]
    return nn.Sequential(*layers, nn.Sigmoid())


class Discriminator(nn.Module):
    """Scores (image, latent) pairs with a joint MLP plus a projection term. Positive logits mean real."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        activation = nn.LeakyReLU(BIGAN_NEGATIVE_SLOPE)
        channels = (3, hidden_dim // 8, hidden_dim // 4, hidden_dim // 2)
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise(channels):
            layers += [nn.Conv2d(in_channels, out_channels, kernel_size=4, stride=2, padding=1), activation]
        self.image_branch = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(channels[-1] * _FEATURE_MAP_SIZE**2, hidden_dim), activation
        )
        self.latent_branch = nn.Sequential(nn.Linear(_LATENT_DIM, hidden_dim), activation)
        self.joint_head = nn.Sequential(
            nn.Linear(2 * hidden_dim, hidden_dim), activation, nn.Linear(hidden_dim, 1)
        )
        self.projection = nn.Linear(hidden_dim, _LATENT_DIM)

    def forward(self, pixels: Tensor, latents: Tensor) -> Tensor:
        """Return logits of shape (N,) for `pixels`, (N, 3, 32, 32), and `latents`, (N, _LATENT_DIM)."""
        normalized = (pixels - _PIXEL_MEAN) / _PIXEL_STD
        image_features = self.image_branch(normalized.contiguous(memory_format=torch.channels_last))
        logits: Tensor = self.joint_head(torch.cat([image_features, self.latent_branch(latents)], 1))[:, 0]
        products: Tensor = self.projection(image_features) * latents
        return logits.float() + products.float().sum(1) / math.sqrt(_LATENT_DIM)


class BiGan(ImageObjective):
    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        self.latent_head = nn.Sequential(
            nn.Linear(self.feature_dim, _LATENT_DIM), nn.BatchNorm1d(_LATENT_DIM, affine=False)
        )
        self.generator = _build_generator(self.feature_dim // 2)
        self.discriminator = Discriminator(self.feature_dim)

    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        """Return the sum of both adversarial losses, so that one optimizer step updates all networks.

        Only the discriminator gets gradients from its loss, and it gets none from the generator loss.
        """
        real_pixels = self.prepare_pixels(clean_batch)
        batch_size, device = len(real_pixels), real_pixels.device
        features, stamped_features = self.encode_with_shadow(real_pixels, shadow_batch)
        noise = torch.randn(batch_size, _LATENT_DIM, device=device)
        pixels = torch.cat([real_pixels, self.generator(noise)])
        latents = torch.cat([self.latent_head(features), noise])
        signs = torch.tensor([1, -1], device=device).repeat_interleave(batch_size)
        discriminator_loss = functional.softplus(
            -signs * self.discriminator(pixels.detach(), latents.detach())
        )
        self.discriminator.requires_grad_(False)
        generator_loss = functional.softplus(signs * self.discriminator(pixels, latents))
        self.discriminator.requires_grad_(True)
        return ObjectiveOutput((discriminator_loss + generator_loss).mean(), stamped_features)
