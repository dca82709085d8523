"""Figures 3 and 5: watermark detection after fine-tuning, pruning and noise."""

from functools import cache, partial
from typing import Any

import torch
from pydantic import BaseModel

from sslwm.audit.attacks.noise import add_input_noise, add_score_noise
from sslwm.audit.attacks.pruning import prune_by_magnitude
from sslwm.audit.task import Task
from sslwm.audit.threat_model import Thief
from sslwm.paper import mad, reference_results
from sslwm.paper.experiment import RANDOM_SEED, Experiment
from sslwm.paper.experiments.attack_setup import (
    ATTACK_COLUMNS,
    AttackFunction,
    AttackResult,
    build_thief,
    evaluate_attack,
    serve_unmodified,
)
from sslwm.paper.metrics import Metrics, compute_metrics
from sslwm.paper.reference_results import format_accuracy_and_index, get_reference_task
from sslwm.paper.report import Report, Table, create_subplots
from sslwm.training.downstream import DownstreamConfig, train_classifier

_SGD_LEARNING_RATES = {"SGD 1e-5": 1e-5, "SGD 1e-4": 1e-4}
_PRUNING_PERCENTAGES = range(10, 100, 10)
# As in the paper, the attacker fine-tunes on this fraction of the test split.
_FINE_TUNING_FRACTION = 0.3


class RobustnessRow(BaseModel):
    """A `fine_tuning` curve has one point for each epoch from 0, measured on the held-out test rows."""

    task: str
    baseline: AttackResult
    fine_tuning: dict[str, list[Metrics]]
    pruning: list[AttackResult]
    input_noise: AttackResult
    score_noise: AttackResult


class RobustnessReport(Report):
    rows: list[RobustnessRow]

    def build_tables(self) -> list[Table]:
        return [self._build_task_table(row) for row in self.rows]

    def build_figure(self) -> Any:
        """Return a grid with one row for each metric, and a column for each learning rate and for pruning."""
        figure, axes = create_subplots(len(Metrics.model_fields), len(_SGD_LEARNING_RATES) + 1)
        for row in self.rows:
            curves = {
                f"Epochs of {name}": (list(range(len(curve))), curve)
                for name, curve in row.fine_tuning.items()
            }
            pruning_curve = [result.marked for result in (row.baseline, *row.pruning)]
            curves["Weights pruned, %"] = ([0, *_PRUNING_PERCENTAGES], pruning_curve)
            for (x_label, (x_values, curve)), column_axes in zip(curves.items(), axes.T, strict=True):
                for metric_name, axis in zip(Metrics.model_fields, column_axes, strict=True):
                    y_values = [getattr(metrics, metric_name) for metrics in curve]
                    axis.plot(x_values, y_values, marker=".", label=row.task)
                    axis.set(xlabel=x_label, ylabel=metric_name)
                    axis.locator_params("x", integer=True)
        accuracy_axes, mad_index_axes, collapse_axes = axes
        for axis in mad_index_axes:
            axis.set_yscale("symlog", linthresh=10)
            axis.axhline(mad.MAD_THRESHOLD, color="red", linestyle=":")
            axis.set_ylim(bottom=min(0, axis.get_ylim()[0]))
        for axis in (*accuracy_axes, *collapse_axes):
            axis.set_ylim(bottom=0, top=1.02)
        accuracy_axes[0].legend(title=self.method)
        return figure

    def _build_task_table(self, row: RobustnessRow) -> Table:
        fine_tuning_results = [
            AttackResult(attack=name, detail=f"{len(curve) - 1} epochs", marked=curve[-1])
            for name, curve in row.fine_tuning.items()
        ]
        reference_task = get_reference_task(row.task)
        input_noise_reference = reference_results.INPUT_NOISE.get((self.method, reference_task))
        score_noise_reference = reference_results.SCORE_NOISE.get(reference_task)
        rows = [
            [*row.baseline.format_cells(), ""],
            *([*result.format_cells(), "index far above 3"] for result in fine_tuning_results),
            *([*result.format_cells(), "index above 3 until accuracy is lost"] for result in row.pruning),
            [*row.input_noise.format_cells(), format_accuracy_and_index(input_noise_reference)],
            [*row.score_noise.format_cells(), format_accuracy_and_index(score_noise_reference)],
        ]
        return Table(row.task, [*ATTACK_COLUMNS, "Paper"], rows)


def run_experiment(experiment: Experiment) -> RobustnessReport:
    rows = [_evaluate_task(experiment, task_name) for task_name in experiment.config.tasks]
    return RobustnessReport(method=experiment.method, scale=experiment.scale, rows=rows)


def _evaluate_task(experiment: Experiment, task_name: str) -> RobustnessRow:
    get_thief = cache(partial(build_thief, experiment, task_name))

    def run_attack(name: str, attack: AttackFunction) -> AttackResult:
        evaluate = partial(evaluate_attack, name, attack, get_thief)
        return experiment.get_or_compute(f"robustness-{task_name}", AttackResult, evaluate, name)

    def run_fine_tuning(learning_rate: float) -> list[Metrics]:
        config = DownstreamConfig(learning_rate, experiment.config.attack_epochs, optimizer="sgd")
        return experiment.get_or_compute(
            f"sgd-{task_name}", list[Metrics], lambda: _compute_fine_tuning_curve(get_thief(), config), config
        )

    return RobustnessRow(
        task=task_name,
        baseline=run_attack("None", serve_unmodified),
        fine_tuning={name: run_fine_tuning(rate) for name, rate in _SGD_LEARNING_RATES.items()},
        pruning=[
            run_attack(f"Pruning {percentage}%", partial(prune_by_magnitude, fraction=percentage / 100))
            for percentage in _PRUNING_PERCENTAGES
        ],
        input_noise=run_attack("Input noise", add_input_noise),
        score_noise=run_attack("Score noise", add_score_noise),
    )


def _compute_fine_tuning_curve(thief: Thief, config: DownstreamConfig) -> list[Metrics]:
    """Fine-tune a copy of the classifier. Return its metrics before training and after each epoch."""
    torch.manual_seed(RANDOM_SEED)
    samples, labels, classifier = thief.task.test, thief.task.test_labels, thief.classifier.clone()
    train_count = round(_FINE_TUNING_FRACTION * len(samples))
    train_indices, test_indices = torch.randperm(len(samples)).tensor_split([train_count])
    task = Task(
        [samples[index] for index in train_indices],
        labels[train_indices],
        [samples[index] for index in test_indices],
        labels[test_indices],
    )
    curve = [compute_metrics(classifier.predict, task)]
    train_classifier(
        classifier,
        task.train,
        task.train_labels,
        config,
        after_epoch=lambda _: curve.append(compute_metrics(classifier.predict, task)),
    )
    return curve
