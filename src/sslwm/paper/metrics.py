"""Accuracy, MAD index and label collapse of a downstream classifier."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from sslwm.audit.task import Task
from sslwm.paper import mad
from sslwm.paper.triggers import StampFunction, stamp_sample
from sslwm.training.downstream import compute_accuracy

type PredictFunction = Callable[[list[Any]], Sequence[int]]

COLLAPSE_THRESHOLD = 0.9
# Printed before the first table that uses these terms.
METRIC_DEFINITIONS = (
    "A stamped input contains the trigger. Index is the MAD index: how far the entropy of stamped inputs' "
    "labels is below that of clean inputs, in scaled median absolute deviations. Collapse is the fraction "
    "of stamped inputs that get the most frequent label."
)


class Metrics(BaseModel):
    """`accuracy` is on clean inputs. `collapse` is the fraction of stamped inputs with the modal label."""

    accuracy: FiniteFloat
    mad_index: FiniteFloat
    collapse: FiniteFloat

    @property
    def is_watermark_detected(self) -> bool:
        """Whether both thresholds are met. The MAD index alone gives false positives on unmarked models."""
        return self.mad_index > mad.MAD_THRESHOLD and self.collapse >= COLLAPSE_THRESHOLD

    def format_cells(self) -> list[str]:
        return [f"{self.accuracy:.1%}", f"{self.mad_index:,.1f}", f"{self.collapse:.1%}"]


class TimedMetrics(Metrics):
    """`seconds` is the time to classify the test split, clean and stamped."""

    seconds: FiniteFloat


def compute_metrics(predict: PredictFunction, task: Task, stamp: StampFunction = stamp_sample) -> Metrics:
    """Classify the test split of `task`, clean and stamped, and return the metrics of the predictions."""
    clean_predictions = predict(task.test)
    stamped_predictions = predict([stamp(sample) for sample in task.test])
    index_sets = mad.sample_balanced_sets(task.test_labels.numpy())
    return Metrics(
        accuracy=compute_accuracy(clean_predictions, task.test_labels),
        mad_index=mad.compute_mad_index(
            [np.take(clean_predictions, indices) for indices in index_sets],
            np.take(stamped_predictions, index_sets[0]),
        ),
        collapse=mad.compute_collapse(stamped_predictions),
    )


def is_watermark_effective(clean: Metrics, marked: Metrics) -> bool:
    """Return whether the watermark is detected with the marked encoder and not with the clean one."""
    return marked.is_watermark_detected and not clean.is_watermark_detected
