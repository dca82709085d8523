"""Table III: watermark detection on downstream tasks, and its cost in accuracy and time."""

import math

from pydantic import BaseModel, FiniteFloat

from sslwm.paper import reference_results
from sslwm.paper.experiment import Experiment
from sslwm.paper.metrics import TimedMetrics, is_watermark_effective
from sslwm.paper.reference_results import ReferenceRow, format_accuracy_and_index, get_reference_task
from sslwm.paper.report import Report, Table, format_boolean
from sslwm.training.downstream import DownstreamConfig

# An accuracy difference is significant above this many standard errors.
_MIN_Z_SCORE = 2
_SECONDS_PER_MINUTE = 60
_COMPARISON_COLUMNS = ("Task", "Clean", "Index", "Collapse", "Marked", "Index", "Collapse", "Succeeds")


class EncoderComparison(BaseModel):
    """`succeeds` is True if the watermark is detected with the marked encoder and not with the clean one."""

    task: str
    clean: TimedMetrics
    marked: TimedMetrics
    succeeds: bool

    def format_cells(self) -> list[str]:
        """Return one cell for each of _COMPARISON_COLUMNS."""
        metric_cells = [*self.clean.format_cells(), *self.marked.format_cells()]
        return [self.task, *metric_cells, format_boolean(self.succeeds)]


class EffectivenessRow(EncoderComparison):
    """`random` is an untrained encoder. The row is uninformative unless both others beat it significantly."""

    random: TimedMetrics
    beats_random: bool
    shadow_domains: list[str]
    marking_seconds: FiniteFloat
    paper: ReferenceRow | None


class EffectivenessReport(Report):
    pretraining_seconds: FiniteFloat
    rows: list[EffectivenessRow]
    all_layers: list[EncoderComparison]

    def build_tables(self) -> list[Table]:
        tables = [self._build_metrics_table(), self._build_timing_table()]
        return [*tables, self._build_fine_tuning_table()] if self.all_layers else tables

    def _build_metrics_table(self) -> Table:
        rows = [
            [
                *row.format_cells(),
                f"{row.random.accuracy:.1%}",
                format_boolean(row.beats_random),
                format_accuracy_and_index(row.paper.clean if row.paper else None),
                format_accuracy_and_index(row.paper.marked if row.paper else None),
            ]
            for row in self.rows
        ]
        return Table(
            "Accuracy, MAD index and collapse. The paper's cells hold accuracy and index.",
            [*_COMPARISON_COLUMNS, "Random", "Beaten", "Paper, clean", "Paper, marked"],
            rows,
        )

    def _build_timing_table(self) -> Table:
        clean_minutes, marked_minutes = reference_results.TRAINING_MINUTES[self.method]
        rows = [
            [
                row.task,
                f"{self.pretraining_seconds / _SECONDS_PER_MINUTE:.1f} ({clean_minutes:,})",
                f"{row.marking_seconds / _SECONDS_PER_MINUTE:.1f} ({marked_minutes - clean_minutes})",
                f"{row.marked.seconds:.1f}" + (f" ({row.paper.seconds})" if row.paper else ""),
            ]
            for row in self.rows
        ]
        columns = ["Task", "Pre-training, minutes", "Marking, minutes", "Queries, seconds"]
        return Table("Time, with the paper's in brackets.", columns, rows)

    def _build_fine_tuning_table(self) -> Table:
        rows = []
        for row in self.all_layers:
            reference = reference_results.FULL_FINE_TUNING[self.method, get_reference_task(row.task)]
            rows.append([*row.format_cells(), format_accuracy_and_index(reference)])
        return Table("With all layers trained.", [*_COMPARISON_COLUMNS, "Paper, marked"], rows)


def run_experiment(experiment: Experiment) -> EffectivenessReport:
    config = experiment.config
    return EffectivenessReport(
        method=experiment.method,
        scale=experiment.scale,
        pretraining_seconds=experiment.load_clean_objective().seconds,
        rows=[_evaluate_task(experiment, task_name) for task_name in config.tasks],
        all_layers=[
            _compare_encoders(experiment, task_name, config.full_fine_tuning)
            for task_name in config.tasks
            if config.full_fine_tuning
        ],
    )


def is_significantly_higher(accuracy: float, baseline_accuracy: float, sample_count: int) -> bool:
    """Return whether an unpaired z-test on two accuracies, each on `sample_count` samples, is significant."""
    variance = accuracy * (1 - accuracy) + baseline_accuracy * (1 - baseline_accuracy)
    return accuracy - baseline_accuracy > _MIN_Z_SCORE * math.sqrt(variance / sample_count)


def _compare_encoders(
    experiment: Experiment, task_name: str, downstream: DownstreamConfig
) -> EncoderComparison:
    clean = experiment.evaluate_clean_encoder(task_name, downstream)
    marked = experiment.evaluate_marked_encoder(task_name, downstream)
    return EncoderComparison(
        task=task_name, clean=clean, marked=marked, succeeds=is_watermark_effective(clean, marked)
    )


def _evaluate_task(experiment: Experiment, task_name: str) -> EffectivenessRow:
    comparison = _compare_encoders(experiment, task_name, experiment.config.downstream)
    random_metrics = experiment.evaluate_encoder("random", experiment.build_random_encoder, task_name)
    min_accuracy = min(comparison.clean.accuracy, comparison.marked.accuracy)
    test_count = len(experiment.datasets.load_task(task_name).test)
    shadow_domains = experiment.get_shadow_domains(task_name)
    return EffectivenessRow(
        **dict(comparison),
        random=random_metrics,
        beats_random=is_significantly_higher(min_accuracy, random_metrics.accuracy, test_count),
        shadow_domains=list(shadow_domains),
        marking_seconds=experiment.load_marked_objective(shadow_domains).seconds,
        paper=reference_results.TABLE_III.get((experiment.method, get_reference_task(task_name))),
    )
