"""Render an audit's report.html from its results."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from sslwm.audit.results import AttackResult, Audit
from sslwm.audit.threat_model import MAX_ACCURACY_DROP, is_drop_acceptable
from sslwm.lineup.pvalue import THRESHOLD
from sslwm.reports.rendering import render_page

# The vertical axis shows -log10 p, from 0 to this value.
_MAX_EVIDENCE = 20
_EVIDENCE_TICK_STEP = 3
# The horizontal axis shows asinh(accuracy_drop / _DROP_SCALE), which is linear near 0 and then logarithmic.
_DROP_SCALE = 0.02
_DROP_TICKS = (-0.3, -0.1, -0.03, -0.01, 0, 0.01, 0.03, 0.1, 0.3, 0.6, 1)
# It includes at least these drops, with a margin on each side in asinh units.
_MIN_DROP_RANGE = (0, 0.1)
_AXIS_MARGIN = 0.4
# In SVG user units.
_LINE_HEIGHT = 14
_CHARACTER_WIDTH = 6.6
_POINT_RADIUS = 4
# More labels than this would cover the points.
_MAX_LABELS = 10


class MetricFormat(NamedTuple):
    label: str
    format_spec: str = ".1%"


# By the keys of a detector reading's `figures`.
_METRIC_FORMATS = {
    "log_anomaly_index": MetricFormat("Anomaly index of the smallest mask, on log sizes", ".2f"),
    "anomaly_index": MetricFormat("The same on linear sizes, as published", ".2f"),
    "mask_share": MetricFormat("Smallest mask, as a fraction of the image"),
    "success": MetricFormat("Images that the inverted trigger sends to its label"),
    "labels": MetricFormat("Labels tried", ".0f"),
    "neurons": MetricFormat("Neurons tried", ".0f"),
    "cosine": MetricFormat("Mean cosine of new images under that mask", ".3f"),
    "jaccard": MetricFormat("Overlap with the true trigger's mask (Jaccard)", ".2f"),
    "effect_cosine": MetricFormat("Similarity to the true trigger's effect (cosine)", ".2f"),
    "above_clean_shadows": MetricFormat("Clean shadow models that score lower"),
    "auc": MetricFormat("AUC on held-out shadow models", ".2f"),
    "shadow_models": MetricFormat("Shadow models trained", ".0f"),
    "detection": MetricFormat("Stamped inputs detected"),
    "false_alarms": MetricFormat("False positives on clean inputs"),
    "detection_at_1_percent": MetricFormat("Detected at 1% false positives"),
    "detection_in_a_flood": MetricFormat("Detected when a third of the traffic is stamped"),
    "restored": MetricFormat("Changed predictions that sanitizing restores"),
    "clean_answers_changed": MetricFormat("Clean predictions that sanitizing changes"),
    "moved": MetricFormat("Predictions that the stamp changes"),
}


class PlotPoint(NamedTuple):
    """`label_position` is the (x, y) of the start of the attack's name, or None if it is not shown."""

    attack: AttackResult
    x: float
    y: float
    label_position: tuple[float, float] | None


class _TextBox(NamedTuple):
    """A region one line high, from `left` to `right` above the text baseline `y`."""

    left: float
    right: float
    y: float

    def overlaps(self, other: _TextBox) -> bool:
        return self.left < other.right and other.left < self.right and abs(self.y - other.y) < _LINE_HEIGHT


@dataclass(frozen=True)
class ScatterPlot:
    """Accuracy drop against -log10 p, in SVG coordinates. `x_min` and `x_max` are in asinh units."""

    left: ClassVar = 60
    right: ClassVar = 770
    top: ClassVar = 15
    bottom: ClassVar = 375
    evidence_ticks: ClassVar = range(0, _MAX_EVIDENCE + 1, _EVIDENCE_TICK_STEP)

    x_min: float
    x_max: float
    points: tuple[PlotPoint, ...] = ()

    @property
    def drop_ticks(self) -> list[float]:
        return [tick for tick in _DROP_TICKS if self.left <= self.get_x(tick) <= self.right]

    def get_x(self, accuracy_drop: float) -> float:
        fraction = (_scale_drop(accuracy_drop) - self.x_min) / (self.x_max - self.x_min)
        return round(self.left + (self.right - self.left) * fraction, 1)

    def get_y(self, p_value: float) -> float:
        return round(self.bottom + (self.bottom - self.top) * math.log10(p_value) / _MAX_EVIDENCE, 1)


def render_audit_report(audit: Audit) -> bytes:
    removals = audit.removals
    failed_attacks = [attack for attack in audit.attacks if attack not in removals]
    return render_page(
        "audit.html",
        audit=audit,
        plot=_build_plot(audit.attacks, labelled_attacks=removals[:_MAX_LABELS]),
        cheap_removals=[removal for removal in removals if is_drop_acceptable(removal.accuracy_drop)],
        failed_attacks=sorted(failed_attacks, key=lambda attack: -attack.p_value),
        completed_detectors=[detector for detector in audit.detectors if detector.readings],
        get_metric_format=_get_metric_format,
        max_drop=MAX_ACCURACY_DROP,
        threshold=THRESHOLD,
    )


def _build_plot(attacks: list[AttackResult], labelled_attacks: list[AttackResult]) -> ScatterPlot:
    """Place each label on the first line above its point where it overlaps no point or earlier label."""
    drops = [*_MIN_DROP_RANGE, *(attack.accuracy_drop for attack in attacks)]
    plot = ScatterPlot(_scale_drop(min(drops)) - _AXIS_MARGIN, _scale_drop(max(drops)) + _AXIS_MARGIN)
    points = [
        PlotPoint(attack, plot.get_x(attack.accuracy_drop), plot.get_y(attack.p_value), None)
        for attack in sorted(attacks, key=lambda attack: -attack.accuracy_drop)
    ]
    occupied = [_TextBox(x - _POINT_RADIUS, x + _POINT_RADIUS, y + _POINT_RADIUS) for _, x, y, _ in points]
    for index, point in enumerate(points):
        if point.attack in labelled_attacks:
            width = _CHARACTER_WIDTH * len(point.attack.name)
            left = min(point.x + _POINT_RADIUS, plot.right - width)
            box = _TextBox(left, left + width, point.y - _LINE_HEIGHT)
            while any(map(box.overlaps, occupied)):
                box = box._replace(y=box.y - _LINE_HEIGHT / 2)
            occupied.append(box)
            points[index] = point._replace(label_position=(round(box.left, 1), round(box.y, 1)))
    return replace(plot, points=tuple(points))


def _get_metric_format(name: str) -> MetricFormat:
    """Return a listed metric's format, or one derived from the name for a metric of a new detector."""
    return _METRIC_FORMATS.get(name, MetricFormat(name.replace("_", " ").capitalize(), ".3g"))


def _scale_drop(accuracy_drop: float) -> float:
    return math.asinh(accuracy_drop / _DROP_SCALE)
