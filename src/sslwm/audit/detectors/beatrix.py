"""Beatrix (Ma et al., 2023): detect inputs whose Gram matrices are outliers in their predicted class."""

import torch
from torch import Tensor

from sslwm.audit.detectors.activations import get_trial_activations
from sslwm.audit.detectors.metrics import evaluate_scores
from sslwm.audit.detectors.results import Reading
from sslwm.audit.detectors.target_model import Trial

_MAX_GRAM_ORDER = 8
# The half-width of the normal range, in median absolute deviations.
_MAD_MULTIPLIER = 10
_MIN_REFERENCES_PER_CLASS, _MAX_REFERENCES_PER_CLASS = 10, 30
# Classes with too few reference samples share this group, which is fitted on samples of all classes.
_POOLED_GROUP = -1
# Added to each entry's scale as a fraction of the mean scale, because inactive channels have scale zero.
_SCALE_SMOOTHING = 0.01
_EPSILON = 1e-12


def run_beatrix(trial: Trial) -> Reading:
    """Score each sample by the mean relative distance of its Gram features from its class's normal range."""
    reference, clean, stamped = get_trial_activations(trial)
    activations = torch.cat([clean.values, stamped.values])
    predictions = torch.cat([clean.predictions, stamped.predictions])
    reference_counts = reference.predictions.bincount(minlength=trial.model.task.class_count)
    groups = predictions.where(reference_counts[predictions] >= _MIN_REFERENCES_PER_CLASS, _POOLED_GROUP)
    scores = torch.zeros(len(activations))
    for group in groups.unique():
        is_reference = (reference.predictions == group) | (group == _POOLED_GROUP)
        reference_indices = is_reference.nonzero()[:_MAX_REFERENCES_PER_CLASS, 0]
        is_member = groups == group
        scores[is_member] = _score_deviations(reference.values[reference_indices], activations[is_member])
    return evaluate_scores(*scores.tensor_split([len(clean.values)]))


def _score_deviations(reference_activations: Tensor, activations: Tensor) -> Tensor:
    """Score `activations` (samples, channels, positions) against those of one class. Returns (samples,)."""
    reference_grams = torch.stack([_compute_gram_features(sample) for sample in reference_activations], 1)
    median = reference_grams.median(1).values
    tolerance = _MAD_MULTIPLIER * (reference_grams - median[:, None]).abs().median(1).values
    scale = median.abs() + tolerance
    scale += _SCALE_SMOOTHING * scale.mean() + _EPSILON
    deviations = ((_compute_gram_features(sample) - median).abs() for sample in activations)
    return torch.stack([((deviation - tolerance).relu() / scale).mean() for deviation in deviations])


def _compute_gram_features(activations: Tensor) -> Tensor:
    """Map (channels, positions) to the concatenated upper triangles of the Gram matrices of every order."""
    channel_count, position_count = activations.shape
    max_magnitude = activations.abs().max() + _EPSILON
    # float64, because the 16th powers underflow in float32.
    powers = (activations / max_magnitude).double().expand(_MAX_GRAM_ORDER, -1, -1).cumprod(0)
    rows, columns = torch.triu_indices(channel_count, channel_count)
    grams = (powers @ powers.mT)[:, rows, columns] / position_count
    exponents = 1 / torch.arange(1, _MAX_GRAM_ORDER + 1)[:, None]
    return (grams.sign() * (grams.abs().log() * exponents).exp()).float().flatten() * max_magnitude**2
