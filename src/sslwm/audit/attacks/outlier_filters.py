"""Withhold the baseline's prediction for inputs that an outlier detector on the encoder's features flags."""

import statistics
from collections.abc import Callable

import torch

from sslwm.audit.detectors.lof import LofFeatures, NoveltyDetector, extract_lof_features
from sslwm.audit.detectors.metrics import compute_threshold
from sslwm.audit.threat_model import REFUSAL_LABEL, Service, Thief

# Fractions of the clean training inputs to flag, weakest first.
_FALSE_POSITIVE_RATES = (0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.08)


def refuse_outliers(thief: Thief) -> Service:
    return _serve_with_outlier_filter(thief, lambda: REFUSAL_LABEL)


def randomize_outlier_labels(thief: Thief) -> Service:
    """Give each flagged input a uniformly random label, which is drawn anew for every query."""
    return _serve_with_outlier_filter(thief, lambda: int(torch.randint(thief.task.class_count, ())))


def _serve_with_outlier_filter(thief: Thief, predict_outlier: Callable[[], int]) -> Service:
    """Serve the baseline behind the `lof-clean` detector, at a searched false positive rate."""
    model = thief.target_model
    detector = NoveltyDetector.fit(extract_lof_features(model, model.reference_set.samples).values)
    test_features = extract_lof_features(model, thief.task.test)

    def build_service(false_positive_rate: float) -> Service:
        threshold = compute_threshold(detector.reference_scores, false_positive_rate)

        def flag_outliers(features: LofFeatures) -> list[bool]:
            return (detector.compute_scores(features.values) > threshold).tolist()

        def filter_predictions(features: LofFeatures) -> list[int]:
            return [
                predict_outlier() if is_outlier else label
                for label, is_outlier in zip(
                    features.predictions.tolist(), flag_outliers(features), strict=True
                )
            ]

        return Service(
            lambda samples: filter_predictions(extract_lof_features(model, samples)),
            f"{statistics.fmean(flag_outliers(test_features)):.1%} of the test inputs are flagged",
            test_predictions=filter_predictions(test_features),
        )

    return thief.search_strength(_FALSE_POSITIVE_RATES, build_service)
