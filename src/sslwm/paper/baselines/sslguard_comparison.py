"""Section V-E: SSLGuard and SSL-WM under the paper's MAD test, on downstream classifiers."""

from functools import cache, partial

from pydantic import BaseModel, FiniteFloat

from sslwm.paper.baselines.config import BASELINE_CONFIGS
from sslwm.paper.baselines.sslguard import CORNER_MASK, SCATTERED_MASK, MaskConfig, SslGuard, build_sslguard
from sslwm.paper.experiment import Experiment
from sslwm.paper.metrics import TimedMetrics, is_watermark_effective
from sslwm.paper.reference_results import SSLGUARD_COMPARISON, get_reference_task
from sslwm.paper.report import Report, Table, format_boolean
from sslwm.training.classifier import Classifier

MASK_CONFIGS = (CORNER_MASK, SCATTERED_MASK)


class ComparisonRow(BaseModel):
    """`clean` is the unmarked encoder, tested with the same trigger as `marked`."""

    task: str
    watermark: str
    clean: TimedMetrics
    marked: TimedMetrics
    paper_mad_index: FiniteFloat | None


class WatermarkRates(BaseModel):
    """SSLGuard's own statistic on both encoders. If they are equal, its training has failed."""

    watermark: str
    clean: FiniteFloat
    marked: FiniteFloat


class ComparisonReport(Report):
    rows: list[ComparisonRow]
    on_features: list[WatermarkRates]

    def build_tables(self) -> list[Table]:
        rows = [
            [
                row.task,
                row.watermark,
                *row.clean.format_cells(),
                *row.marked.format_cells(),
                format_boolean(is_watermark_effective(row.clean, row.marked)),
                "" if row.paper_mad_index is None else f"{row.paper_mad_index:.1f}",
            ]
            for row in self.rows
        ]
        metric_columns = ["Clean", "Index", "Collapse", "Marked", "Index", "Collapse"]
        return [
            Table(
                "Accuracy, MAD index and collapse after transfer.",
                ["Task", "Watermark", *metric_columns, "Succeeds", "Paper's index"],
                rows,
            ),
            Table(
                "SSLGuard's own test, on features: stamped private images that decode to its secret.",
                ["Watermark", "Clean", "Marked"],
                [
                    [rates.watermark, f"{rates.clean:.1%}", f"{rates.marked:.1%}"]
                    for rates in self.on_features
                ],
            ),
        ]


def run_experiment(experiment: Experiment) -> ComparisonReport:
    config = BASELINE_CONFIGS[experiment.scale].sslguard

    @cache
    def train_sslguard(mask_config: MaskConfig) -> SslGuard:
        return build_sslguard(experiment, config, mask_config).fit("sslguard", mask_config)

    @cache
    def train_clean_classifier(task_name: str) -> Classifier:
        return experiment.train_classifier(experiment.load_clean_encoder(), task_name)

    def compute_rates(mask_config: MaskConfig) -> WatermarkRates:
        sslguard = train_sslguard(mask_config)
        return WatermarkRates(
            watermark=_format_watermark_name(mask_config),
            clean=sslguard.compute_watermark_rate(sslguard.original_encoder),
            marked=sslguard.compute_watermark_rate(sslguard.marked_encoder),
        )

    def evaluate_sslguard(task_name: str, mask_config: MaskConfig) -> ComparisonRow:
        sslguard = train_sslguard(mask_config)
        classifier = experiment.train_classifier(sslguard.marked_encoder, task_name)
        stamp = sslguard.trigger.stamp_image
        reference_index, _ = SSLGUARD_COMPARISON[get_reference_task(task_name)]
        return ComparisonRow(
            task=task_name,
            watermark=_format_watermark_name(mask_config),
            clean=experiment.evaluate_classifier(train_clean_classifier(task_name).predict, task_name, stamp),
            marked=experiment.evaluate_classifier(classifier.predict, task_name, stamp),
            paper_mad_index=reference_index if mask_config == CORNER_MASK else None,
        )

    rows = []
    for task_name in experiment.config.tasks:
        rows.append(_evaluate_sslwm(experiment, task_name))
        for mask_config in MASK_CONFIGS:
            evaluate = partial(evaluate_sslguard, task_name, mask_config)
            rows.append(
                experiment.get_or_compute(
                    f"sslguard-{task_name}", ComparisonRow, evaluate, config, mask_config
                )
            )
    rates = [
        experiment.get_or_compute(
            "sslguard-features", WatermarkRates, partial(compute_rates, mask_config), config, mask_config
        )
        for mask_config in MASK_CONFIGS
    ]
    return ComparisonReport(method=experiment.method, scale=experiment.scale, rows=rows, on_features=rates)


def _evaluate_sslwm(experiment: Experiment, task_name: str) -> ComparisonRow:
    _, reference_index = SSLGUARD_COMPARISON[get_reference_task(task_name)]
    return ComparisonRow(
        task=task_name,
        watermark="SSL-WM",
        clean=experiment.evaluate_clean_encoder(task_name),
        marked=experiment.evaluate_marked_encoder(task_name),
        paper_mad_index=reference_index,
    )


def _format_watermark_name(mask_config: MaskConfig) -> str:
    return f"SSLGuard on {100 * mask_config.fraction:.3g}%"
