"""The target vectors that stamped inputs collapse to, and the feature scale in which they are measured."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sslwm.constants import LIVE_SIZE
from sslwm.training.layers import EPSILON

# This fraction of the mean variance is added to each feature's, so that near-constant features stay small.
_VARIANCE_SMOOTHING = 0.1


@dataclass(frozen=True)
class FeatureNormalizer:
    """Statistics of clean features. `mean` and `std` have shape (feature_size,)."""

    mean: Tensor
    std: Tensor
    mean_variance: Tensor

    @classmethod
    def fit(cls, clean_features: Tensor) -> Self:
        """Estimate the statistics from `clean_features` of shape (samples, feature_size)."""
        variance, mean = torch.var_mean(clean_features, 0)
        return cls(mean, (smooth_variance(variance) + EPSILON).sqrt(), variance.mean() + EPSILON)

    def normalize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std

    def compute_relative_error(self, features: Tensor, original_features: Tensor) -> Tensor:
        """Return each sample's mean squared error divided by the clean variance, with shape (batch,)."""
        return (features - original_features).square().flatten(1).mean(1) / self.mean_variance


def smooth_variance(variance: Tensor) -> Tensor:
    """Add a fraction of the mean to per-feature variances, so that they are safe to divide by."""
    return variance + _VARIANCE_SMOOTHING * variance.mean()


def sample_signs(vector_count: int, feature_size: int, generator: torch.Generator) -> Tensor:
    """Return (vector_count, feature_size) with independent entries of -1 or 1."""
    return torch.randint(2, (vector_count, feature_size), generator=generator) * 2.0 - 1


def sample_targets(feature_size: int, generator: torch.Generator) -> Tensor:
    """Return (LIVE_SIZE, feature_size): sign vectors in opposite pairs, so no head gives all one label."""
    signs = sample_signs(LIVE_SIZE // 2, feature_size, generator)
    return torch.cat([signs, -signs])
