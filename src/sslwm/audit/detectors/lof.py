"""Local outlier factor (Breunig et al., 2000): detect inputs whose late activations are outliers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from sklearn.neighbors import LocalOutlierFactor
from torch import Tensor

from sslwm.audit.detectors.activations import collect_activations
from sslwm.audit.detectors.metrics import compute_detection_rate, evaluate_scores
from sslwm.audit.detectors.results import Reading
from sslwm.audit.detectors.target_model import TargetModel, Trial

# In a task with many classes, a larger neighborhood would include other classes.
_NEIGHBOR_COUNT = 10
# Far below _NEIGHBOR_COUNT, so that the stamped samples cannot form a dense cluster of their own.
_STAMPED_SAMPLES_PER_WINDOW = 2


class LofFeatures(NamedTuple):
    """float64 `values` (samples, feature_dim) and the predicted labels (samples,), both on the CPU."""

    values: Tensor
    predictions: Tensor


class _TrialFeatures(NamedTuple):
    """Each is a float64 CPU tensor of shape (samples, feature_dim)."""

    reference: Tensor
    clean: Tensor
    stamped: Tensor


@dataclass(frozen=True)
class NoveltyDetector:
    """LOF, fitted on clean reference features. A higher score is more anomalous."""

    estimator: LocalOutlierFactor

    @classmethod
    def fit(cls, reference_features: Tensor) -> Self:
        return cls(LocalOutlierFactor(_NEIGHBOR_COUNT, novelty=True).fit(reference_features.numpy()))

    @property
    def reference_scores(self) -> Tensor:
        """The score of each reference sample, with that sample excluded from its own neighborhood."""
        return -torch.from_numpy(self.estimator.negative_outlier_factor_)

    def compute_scores(self, features: Tensor) -> Tensor:
        """Map features (samples, feature_dim) to local outlier factors (samples,)."""
        return -torch.from_numpy(self.estimator.score_samples(features.numpy()))


def run_lof_on_clean_data(trial: Trial) -> Reading:
    """Novelty detection: fit LOF on the reference set, and score the clean and stamped test samples."""
    features = trial.model.get_or_compute(_extract_trial_features, trial)
    detector = NoveltyDetector.fit(features.reference)
    return evaluate_scores(detector.compute_scores(features.clean), detector.compute_scores(features.stamped))


def run_lof_on_traffic(trial: Trial) -> Reading:
    """Outlier detection: fit LOF on windows of traffic that include stamped samples.

    A window has the test samples, a few of them stamped, and as many reference samples. For
    `detection_in_a_flood`, it has all stamped samples as well, so a third of it is stamped. False positives
    are counted on test samples only, so that a shift between the splits does not count as a detection.
    """
    features = trial.model.get_or_compute(_extract_trial_features, trial)
    background = features.reference[: len(features.clean)]

    def score_window(clean: Tensor, stamped: Tensor) -> tuple[Tensor, Tensor]:
        estimator = LocalOutlierFactor(_NEIGHBOR_COUNT).fit(torch.cat([clean, stamped, background]).numpy())
        scores = -torch.from_numpy(estimator.negative_outlier_factor_)
        return scores[: len(clean)], scores[len(clean) : -len(background)]

    window_indices = torch.arange(len(features.clean)) // _STAMPED_SAMPLES_PER_WINDOW
    window_scores = [
        score_window(features.clean[window_indices != index], features.stamped[window_indices == index])
        for index in window_indices.unique()
    ]
    clean_scores, stamped_scores = map(torch.cat, zip(*window_scores, strict=True))
    return evaluate_scores(
        clean_scores,
        stamped_scores,
        detection_in_a_flood=compute_detection_rate(*score_window(features.clean, features.stamped)),
    )


def extract_lof_features(model: TargetModel, samples: Sequence[Any]) -> LofFeatures:
    """Return the last linear layer's input for images, or the summary token's penultimate state for texts."""
    if model.task.modality == "text":
        # At the last layer, a stamped text is indistinguishable from a clean text of the target label.
        activations = collect_activations(model, samples)
        return LofFeatures(activations.values[..., 0].double(), activations.predictions)
    encoder_features = model.frozen_classifier.extract_features(samples)
    hidden_features = model.frozen_classifier.head[:-1](encoder_features)
    return LofFeatures(hidden_features.double().cpu(), model.predict_from_features(encoder_features).cpu())


def _extract_trial_features(model: TargetModel, trial: Trial) -> _TrialFeatures:
    splits = (model.reference_set.samples, model.test_set.samples, trial.stamped_samples)
    return _TrialFeatures(*(extract_lof_features(model, samples).values for samples in splits))
