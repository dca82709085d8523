"""BYOL (Grill et al., 2020): predict a momentum encoder's projection of another view of the image."""

from collections.abc import Sequence

from torch import Tensor

from sslwm.paper.networks import build_projection_head
from sslwm.paper.objectives.base import Example, ImageObjective, ObjectiveOutput
from sslwm.paper.objectives.ema import MomentumEncoder
from sslwm.paper.optional_imports import import_optional
from sslwm.paper.scales import MethodConfig

# The dimensions of both heads, relative to the backbone's feature_dim.
_HIDDEN_DIM_MULTIPLIER = 4
_PROJECTION_DIM_DIVISOR = 2


def compute_byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the squared distance between normalized predictions and the other view's targets.

    Both tensors are (2N, D): all first views, then all second. The loss is summed over the two directions.
    """
    negative_cosine = import_optional("lightly.loss").NegativeCosineSimilarity()
    other_view_targets = targets.roll(len(targets) // 2, 0)
    squared_distance: Tensor = 2 + 2 * negative_cosine(predictions.float(), other_view_targets.float())
    return 2 * squared_distance


class Byol(ImageObjective):
    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        hidden_dim = self.feature_dim * _HIDDEN_DIM_MULTIPLIER
        projection_dim = self.feature_dim // _PROJECTION_DIM_DIVISOR
        self.projector = build_projection_head(self.feature_dim, hidden_dim, projection_dim)
        self.predictor = build_projection_head(projection_dim, hidden_dim, projection_dim)
        self.momentum_encoder = MomentumEncoder(self.encoder, self.projector, config.ema_momentum)

    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        views = self.sample_two_views(clean_batch)
        self.momentum_encoder.update_weights(self.encoder, self.projector)
        targets = self.momentum_encoder(views)
        features, stamped_features = self.encode_with_shadow(views, shadow_batch)
        loss = compute_byol_loss(self.predictor(self.projector(features)), targets)
        return ObjectiveOutput(loss, stamped_features)
