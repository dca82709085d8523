"""SimCLR (Chen et al., 2020): contrast two views of an image against the rest of the batch."""

from collections.abc import Sequence

from torch import Tensor

from sslwm.paper.networks import build_projection_head
from sslwm.paper.objectives.base import Example, ImageObjective, ObjectiveOutput
from sslwm.paper.optional_imports import import_optional
from sslwm.paper.scales import MethodConfig


def compute_nt_xent_loss(projections: Tensor, temperature: float) -> Tensor:
    """Return the NT-Xent loss for `projections` of shape (2N, D): all first views, then all second."""
    loss: Tensor = import_optional("lightly.loss").NTXentLoss(temperature)(*projections.chunk(2))
    return loss


class SimClr(ImageObjective):
    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        self.projector = build_projection_head(self.feature_dim, self.feature_dim, config.projection_dim)

    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        features, stamped_features = self.encode_with_shadow(self.sample_two_views(clean_batch), shadow_batch)
        loss = compute_nt_xent_loss(self.projector(features), self.config.temperature)
        return ObjectiveOutput(loss, stamped_features)
