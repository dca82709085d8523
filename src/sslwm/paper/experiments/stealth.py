"""Figure 4 and Tables IV and V: backdoor detectors on CIFAR-10, and the removal attacks that use them."""

from functools import cache, partial
from typing import Any

from PIL import Image

from sslwm.audit.attacks import backdoor_defenses
from sslwm.audit.detectors.registry import DETECTORS, run_detectors
from sslwm.audit.detectors.results import DetectorResult, Reading
from sslwm.paper import reference_results
from sslwm.paper.experiment import Experiment
from sslwm.paper.experiments.attack_setup import (
    ATTACK_COLUMNS,
    AttackFunction,
    AttackResult,
    build_thief,
    evaluate_attack,
    serve_unmodified,
)
from sslwm.paper.report import Report, Table, create_subplots
from sslwm.paper.scales import DETECTOR_CONFIGS, UNLEARNING_CONFIGS
from sslwm.paper.triggers import stamp_sample

_TASK_NAME = "cifar10"
# The detector statistics that the paper reports.
_REFERENCE_STATISTICS = ("anomaly_index", "jaccard")
_PREVIEW_IMAGE_SIZE = (128, 128)
_REMOVAL_ATTACKS: dict[str, AttackFunction] = {
    "None": serve_unmodified,
    "Neural Cleanse unlearning": backdoor_defenses.unlearn_neural_cleanse_triggers,
    "Neural Cleanse pruning": backdoor_defenses.prune_neural_cleanse_neurons,
    "Februus": backdoor_defenses.sanitize_with_februus,
    "DECREE unlearning": backdoor_defenses.unlearn_decree_triggers,
}


class StealthReport(Report):
    detectors: list[DetectorResult]
    removals: list[AttackResult]

    def build_tables(self) -> list[Table]:
        references = reference_results.STEALTH[self.method]
        detector_rows = [
            [
                result.title,
                result.outcome,
                *map(_format_reading, result.readings.values()),
                references.get(result.name, ""),
            ]
            for result in self.detectors
            if result.readings
        ]
        removal_rows = [
            [*result.format_cells(), references.get(result.attack, "")] for result in self.removals
        ]
        detector_columns = ["Detector", "Outcome", "Marked", "Unmarked", "Planted", "Paper"]
        return [
            Table(
                "Detectors. Planted is a control with an ordinary backdoor.", detector_columns, detector_rows
            ),
            Table("Removals", [*ATTACK_COLUMNS, "Paper"], removal_rows),
        ]

    def build_figure(self) -> Any:
        """Return the true patch next to the first image that each detector made of the marked model."""
        images = {"The true patch": stamp_sample(Image.new("RGB", _PREVIEW_IMAGE_SIZE, "grey"))}
        for result in self.detectors:
            if result.readings and (pictures := result.readings["marked"].pictures):
                images[f"{result.title} on {self.method}"] = pictures[0].image
        figure, axes = create_subplots(1, len(images))
        for (title, image), axis in zip(images.items(), axes[0], strict=True):
            axis.imshow(image)
            axis.set(title=title, xticks=[], yticks=[])
        return figure


def run_experiment(experiment: Experiment) -> StealthReport:
    get_thief = cache(partial(build_thief, experiment, _TASK_NAME))
    get_control = cache(lambda: experiment.train_classifier(experiment.load_clean_encoder(), _TASK_NAME))
    configs = DETECTOR_CONFIGS[experiment.scale], UNLEARNING_CONFIGS[experiment.scale]

    def run_detector(name: str) -> DetectorResult:
        target_model = get_thief().target_model
        return next(
            run_detectors(target_model, get_control(), lambda sample, _: stamp_sample(sample), [name])
        )

    return StealthReport(
        method=experiment.method,
        scale=experiment.scale,
        detectors=[
            experiment.get_or_compute(name, DetectorResult, partial(run_detector, name), configs)
            for name, detector in DETECTORS.items()
            if detector.modality != "text"
        ],
        removals=[
            experiment.get_or_compute(
                "removal", AttackResult, partial(evaluate_attack, name, attack, get_thief), name, configs
            )
            for name, attack in _REMOVAL_ATTACKS.items()
        ],
    )


def _format_reading(reading: Reading) -> str:
    """Return the detector's decision statistic, which is its first, and those that the paper reports."""
    return ", ".join(
        f"{name.replace('_', ' ')} {value:.3g}"
        for index, (name, value) in enumerate(reading.figures.items())
        if index == 0 or name in _REFERENCE_STATISTICS
    )
