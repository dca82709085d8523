"""Detector metrics: detection rate at a fixed false positive rate, and similarity to the true trigger."""

from itertools import islice

import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

from sslwm.audit.detectors.differentiable_preprocessing import get_image_size
from sslwm.audit.detectors.inversion import TRIGGER_RESOLUTION, Trigger
from sslwm.audit.detectors.results import Picture, Reading
from sslwm.audit.detectors.target_model import Trial
from sslwm.constants import LIVE_SIZE

DETECTION_RATE_RULE = "Flags a model if, at 5% false alarms, it catches most stamped inputs."
_FALSE_POSITIVE_RATE = 0.05
_STRICT_FALSE_POSITIVE_RATE = 0.01
_DETECTION_RATE_THRESHOLD = 0.5
# The fraction of a trigger cell that a stamp must cover for the cell to count as part of the true mask.
_MIN_CELL_COVERAGE = 0.5
_MAX_PICTURES = 3
_PICTURE_SIZE = 128


def compute_threshold(clean_scores: Tensor, false_positive_rate: float = _FALSE_POSITIVE_RATE) -> float:
    """Return a score that at most `false_positive_rate` of `clean_scores` exceed, even with ties."""
    return float(clean_scores.double().quantile(1 - false_positive_rate, interpolation="higher"))


def compute_detection_rate(
    clean_scores: Tensor, scores: Tensor, false_positive_rate: float = _FALSE_POSITIVE_RATE
) -> float:
    """Return the fraction of `scores` above the threshold that is calibrated on `clean_scores`."""
    return int((scores > compute_threshold(clean_scores, false_positive_rate)).sum()) / len(scores)


def evaluate_scores(clean_scores: Tensor, stamped_scores: Tensor, **extra_metrics: float) -> Reading:
    """Build the reading of an input-level detector from anomaly scores. Higher means more suspicious."""
    detection_rate = compute_detection_rate(clean_scores, stamped_scores)
    metrics = {
        "detection": detection_rate,
        "false_alarms": compute_detection_rate(clean_scores, clean_scores),
        "detection_at_1_percent": compute_detection_rate(
            clean_scores, stamped_scores, _STRICT_FALSE_POSITIVE_RATE
        ),
    }
    return Reading(flagged=detection_rate > _DETECTION_RATE_THRESHOLD, figures=metrics | extra_metrics)


def evaluate_triggers(
    trial: Trial, triggers: dict[str, Trigger], *, flagged: bool, metrics: dict[str, float]
) -> Reading:
    """Build the reading of an inversion-based detector. It never contains a picture of a true trigger.

    `triggers` maps captions to inverted triggers, the most suspicious first. That one is compared with
    the true triggers, and its similarities are appended to `metrics`.
    """
    top_trigger, image_size = next(iter(triggers.values())), get_image_size(trial.model)
    true_masks = [_measure_true_mask(trial, image_size, index) for index in range(LIVE_SIZE)]
    similarities = {
        "jaccard": max(compute_jaccard(top_trigger.mask.cpu(), true_mask) for true_mask in true_masks),
        "effect_cosine": _compute_effect_cosine(trial, top_trigger),
    }
    background = Image.new("RGB", (_PICTURE_SIZE, _PICTURE_SIZE), "grey")
    pictures = [
        Picture.from_image(trigger.stamp(background), caption)
        for caption, trigger in islice(triggers.items(), _MAX_PICTURES)
    ]
    return Reading(flagged=flagged, figures=metrics | similarities, pictures=pictures)


def compute_jaccard(soft_mask: Tensor, true_mask: Tensor) -> float:
    """Return the IoU of the boolean `true_mask`, with k true cells, and the top k cells of `soft_mask`."""
    true_cells = true_mask.flatten()
    top_indices = soft_mask.flatten().topk(int(true_cells.sum())).indices
    top_cells = torch.zeros_like(true_cells).index_fill(0, top_indices, True)
    return float(jaccard_score(true_cells, top_cells, zero_division=0))


def _measure_true_mask(trial: Trial, image_size: int, sample_index: int) -> Tensor:
    """Return the cells that `trial.stamp` covers, as booleans (1, TRIGGER_RESOLUTION, TRIGGER_RESOLUTION).

    A pixel is covered if stamping reduces the difference between a black and a white image there.
    """
    black, white = (
        to_tensor(trial.stamp(Image.new("RGB", (image_size, image_size), color), sample_index))
        for color in ("black", "white")
    )
    covered_pixels = (white - black < 1).any(0, keepdim=True).float()
    return functional.adaptive_avg_pool2d(covered_pixels, TRIGGER_RESOLUTION) >= _MIN_CELL_COVERAGE


def _compute_effect_cosine(trial: Trial, trigger: Trigger) -> float:
    """Return the cosine between the feature shifts caused by `trigger` and by the nearest true trigger.

    Unlike the Jaccard similarity, it is high for an equivalent trigger at another position.
    """
    clean_mean = trial.model.test_features.mean(0)
    inverted_shift = trigger.compute_features(trial.model).mean(0, keepdim=True) - clean_mean
    cosines = torch.cosine_similarity(trial.stamped_features - clean_mean, inverted_shift)
    # The median of the top 1 / LIVE_SIZE of the samples, which carry the nearest live trigger.
    return float(cosines.quantile(1 - 0.5 / LIVE_SIZE))
