"""The exponential moving average (EMA) network that computes the targets of MoCo and BYOL."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from sslwm.encoders.protocol import Encoder
from sslwm.paper.networks import encode_pixels
from sslwm.paper.optional_imports import import_optional


class MomentumEncoder(nn.Module):
    """A copy of an encoder and its projection head, updated by EMA instead of by gradients."""

    def __init__(self, encoder: Encoder, projector: nn.Module, momentum: float) -> None:
        super().__init__()
        self.encoder = deepcopy(encoder)
        self.projector = deepcopy(projector)
        self._momentum = momentum
        self.requires_grad_(False)

    def update_weights(self, encoder: Encoder, projector: nn.Module) -> None:
        """Set each parameter to `momentum * current + (1 - momentum) * online`."""
        update_momentum = import_optional("lightly.models.utils").update_momentum
        update_momentum(encoder, self.encoder, self._momentum)
        update_momentum(projector, self.projector, self._momentum)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """Return the projections, shaped (N, D), of `pixels`, shaped (N, 3, H, W)."""
        projections: Tensor = self.projector(encode_pixels(self.encoder, pixels))
        return projections
