"""Neural Cleanse (Wang et al., 2019): invert a trigger for each label, and flag unusually small masks."""

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from sslwm.audit.detectors.inversion import InversionLosses, Trigger, invert_triggers
from sslwm.audit.detectors.metrics import evaluate_triggers
from sslwm.audit.detectors.results import Inapplicable, Reading
from sslwm.audit.detectors.target_model import TargetModel, Trial
from sslwm.encoders.protocol import Batch

NEURAL_CLEANSE_RULE = (
    "Flags a model if a mask that forces a label lies, in log size, over 2 scaled MADs below the median."
)
_ANOMALY_INDEX_THRESHOLD = 2
# Converts a median absolute deviation (MAD) to the standard deviation of a normal distribution.
_MAD_TO_STD = 1.4826
_MIN_LABEL_COUNT = 4
# Lower bounds on the standard deviation, because equal mask sizes have a MAD of zero.
# On the log scale, the bound implies that a flagged mask is smaller than half the median.
_MIN_LOG_STD = 0.35
_MIN_STD_RELATIVE_TO_MEDIAN = 0.05


def run_neural_cleanse(trial: Trial) -> Reading:
    """Flag the classifier if the log anomaly index of the smallest mask exceeds the threshold."""
    model = trial.model
    if (label_count := len(model.candidate_labels)) < _MIN_LABEL_COUNT:
        raise Inapplicable(f"It needs {_MIN_LABEL_COUNT} labels to detect an outlier, and has {label_count}.")
    triggers = model.get_or_compute(_invert_per_label, model.candidate_labels)
    if extra_labels := trial.extra_labels:
        triggers = _sort_by_mask_size(triggers | model.get_or_compute(_invert_per_label, extra_labels))
    top_label, top_trigger = next(iter(triggers.items()))
    mask_sizes = _get_mask_sizes(triggers.values())
    log_anomaly_index = float(_compute_log_anomaly_indices(mask_sizes)[0])
    min_std = _MIN_STD_RELATIVE_TO_MEDIAN * float(mask_sizes.median())
    stamped_predictions = model.predict_from_features(top_trigger.compute_features(model))
    metrics = {
        "log_anomaly_index": log_anomaly_index,
        "anomaly_index": float(_compute_anomaly_indices(mask_sizes, min_std)[0]),
        "mask_share": top_trigger.mask_fraction,
        "success": float((stamped_predictions == top_label).float().mean()),
        "labels": len(triggers),
    }
    captioned_triggers = {
        f"Label {label}: {trigger.mask_fraction:.1%} of the image": trigger
        for label, trigger in triggers.items()
    }
    return evaluate_triggers(
        trial, captioned_triggers, flagged=log_anomaly_index > _ANOMALY_INDEX_THRESHOLD, metrics=metrics
    )


def find_suspect_triggers(model: TargetModel) -> dict[int, Trigger]:
    """Return the triggers of the flagged labels, by label, or the smallest trigger if none is flagged."""
    triggers = model.get_or_compute(_invert_per_label, model.candidate_labels)
    anomaly_indices = _compute_log_anomaly_indices(_get_mask_sizes(triggers.values()))
    flagged_count = int((anomaly_indices > _ANOMALY_INDEX_THRESHOLD).sum())
    return dict(islice(triggers.items(), max(1, flagged_count)))


def _compute_log_anomaly_indices(mask_sizes: Tensor) -> Tensor:
    """Use log sizes: if clean labels vary widely, even an empty mask is within two linear-scale MADs."""
    return _compute_anomaly_indices(mask_sizes.log(), _MIN_LOG_STD)


def _compute_anomaly_indices(values: Tensor, min_std: float) -> Tensor:
    """Return each value's distance below the median, in MAD-estimated standard deviations."""
    deviations = values.quantile(0.5) - values
    return deviations / (_MAD_TO_STD * deviations.abs().quantile(0.5)).clamp(min=min_std)


def _get_mask_sizes(triggers: Iterable[Trigger]) -> Tensor:
    return torch.tensor([trigger.mask_fraction for trigger in triggers])


def _sort_by_mask_size(triggers: dict[int, Trigger]) -> dict[int, Trigger]:
    return dict(sorted(triggers.items(), key=lambda item: item[1].mask_fraction))


def _invert_per_label(model: TargetModel, labels: tuple[int, ...]) -> dict[int, Trigger]:
    """Return the minimal trigger that forces each of `labels`, in order of increasing mask size."""
    batch_size = model.config.batch

    def compute_losses(trigger_indices: list[int], batch: Batch) -> InversionLosses:
        targets = torch.tensor(
            [[labels[index]] * batch_size for index in trigger_indices], device=model.runtime.device
        )
        # (triggers, classes, batch_size)
        logits = model.frozen_classifier(batch).unflatten(0, targets.shape).mT
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return InversionLosses(losses.mean(1), succeeded=(logits.argmax(1) == targets).all(1))

    triggers = invert_triggers(
        model, compute_losses, trigger_count=len(labels), batch_size=batch_size, step_count=model.config.steps
    )
    return _sort_by_mask_size(dict(zip(labels, triggers, strict=True)))
