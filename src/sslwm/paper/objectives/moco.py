"""MoCo v2 (Chen et al., 2020): contrast two views of an image against a queue of earlier keys.

The queue is not lightly's memory bank. That is absent from `state_dict`, so a resumed run would differ, and
it discards the keys that overflow its end when the batch size does not divide its size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.paper.networks import build_projection_head
from sslwm.paper.objectives.base import Example, ImageObjective, ObjectiveOutput
from sslwm.paper.objectives.ema import MomentumEncoder
from sslwm.paper.scales import MethodConfig


def compute_info_nce_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE for `queries` and positive `keys`, both (N, D), with negatives `queue`, (K, D).

    The rows of `keys` and `queue` must have unit norm.
    """
    queries = functional.normalize(queries.float())
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / temperature
    return -logits.log_softmax(1)[:, 0].mean()


class MoCo(ImageObjective):
    queue: Tensor

    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        self.projector = build_projection_head(self.feature_dim, self.feature_dim, config.projection_dim)
        self.momentum_encoder = MomentumEncoder(self.encoder, self.projector, config.ema_momentum)
        self.queue = nn.Buffer(functional.normalize(torch.randn(config.queue_size, config.projection_dim)))

    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        query_views, key_views = self.sample_two_views(clean_batch).chunk(2)
        self.momentum_encoder.update_weights(self.encoder, self.projector)
        keys = functional.normalize(self.momentum_encoder(key_views).float())
        features, stamped_features = self.encode_with_shadow(query_views, shadow_batch)
        loss = compute_info_nce_loss(self.projector(features), keys, self.queue, self.config.temperature)
        self.queue = torch.cat([keys, self.queue])[: self.config.queue_size]
        return ObjectiveOutput(loss, stamped_features)
