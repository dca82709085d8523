"""The watermark loss of Eq. 1 (Lv et al., NDSS 2024), to add to any self-supervised loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.embedding.targets import sample_targets
from sslwm.errors import SslwmError
from sslwm.keys.key import Key
from sslwm.pretraining.trigger_sampling import CLEAN, DECOY

# The hinge margin of a live sample's projection on its target, in standard deviations of the clean features.
# A larger margin costs accuracy.
_TARGET_PROJECTION = 3.0
# The hinge margin of its cosine with the target. Non-negative (ReLU) features cannot exceed about 0.7.
_TARGET_COSINE = 0.6
# A decoy's displacement along any target is penalized beyond this many standard deviations.
_DECOY_MARGIN = 0.5
# The weight of a decoy's displacement in any direction. With more, the encoder ignores live triggers too.
_DECOY_DISPLACEMENT_WEIGHT = 0.3
_VARIANCE_EPSILON = 1e-12


class WatermarkLoss(nn.Module):
    """The watermark term for a batch of a StampedLoader. It has no parameters and no state.

    Without `key` it is Eq. 2, averaged over pairs: the negative mean cosine between different rows. With the
    loader's key, it moves each live trigger's features to its own target and keeps decoys at their clean
    features.
    """

    def __init__(self, key: Key | None = None) -> None:
        super().__init__()
        self._target_seed = None if key is None else key.derive_training_seed("pretraining/targets")

    def forward(self, features: Tensor, roles: Tensor | None = None) -> Tensor:
        """Return the scalar loss, in at least fp32.

        Args:
            features: The backbone's pooled features, (batch_size, feature_dim).
            roles: The batch's roles, (batch_size,). Required with a key.
        """
        if features.ndim != 2 or len(features) < 2 or (roles is not None and len(roles) != len(features)):
            role_count = "" if roles is None else f", and `roles` has {len(roles)} elements"
            raise SslwmError(
                f"`features` has shape {tuple(features.shape)}{role_count}. "
                "Pass one pooled vector for each sample of the stamped batch, and at least two."
            )
        if (self._target_seed is not None) != (roles is not None and CLEAN in roles):
            raise SslwmError(
                "The loss's `key` and the batch's `roles` do not match. "
                "Pass the key to both the loader and the loss, or to neither, and pass the batch's roles."
            )
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        if self._target_seed is None or roles is None:
            return -_compute_mean_pairwise_cosine(features)
        targets = sample_targets(features.shape[1], torch.Generator().manual_seed(self._target_seed))
        return _compute_keyed_loss(features, roles.to(features.device), targets.to(features))


def _compute_mean_pairwise_cosine(features: Tensor) -> Tensor:
    """Return the mean cosine over pairs of different rows, in time linear in the row count.

    The squared norm of the sum of the unit rows is the sum of all their dot products, including the diagonal.
    """
    unit_rows = functional.normalize(features)
    pair_count = len(unit_rows) * (len(unit_rows) - 1)
    return (unit_rows.sum(0).square().sum() - unit_rows.square().sum()) / pair_count


def _compute_keyed_loss(features: Tensor, roles: Tensor, targets: Tensor) -> Tensor:
    """Return the sum of the live and decoy losses. `targets` are sign vectors, (LIVE_SIZE, feature_dim)."""
    variance, mean = torch.var_mean(features[roles == CLEAN].detach(), 0)
    # Each feature's variance is averaged with the mean variance, so that constant features do not blow up.
    standardized = (features - mean) / (variance + variance.mean() + _VARIANCE_EPSILON).div(2).sqrt()

    is_live = roles >= 0
    live_features, live_targets = standardized[is_live], targets[roles[is_live]]
    projection_loss = (_TARGET_PROJECTION - (live_features * live_targets).mean(1)).relu()
    cosine_loss = (_TARGET_COSINE - functional.cosine_similarity(live_features, live_targets)).relu()

    displacements = standardized[roles == DECOY] - standardized[roles == CLEAN].detach()
    alignment_loss = ((displacements[:, None] * targets).mean(2).amax(1) - _DECOY_MARGIN).relu()
    displacement_loss = _DECOY_DISPLACEMENT_WEIGHT * displacements.square().mean(1).log1p()
    return (projection_loss + cosine_loss).mean() + (alignment_loss + displacement_loss).mean()
