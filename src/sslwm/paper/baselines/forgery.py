"""Section VI: false ownership claims against the untargeted watermark, the MAD test and the line-up."""

from functools import cache, partial
from typing import Literal

from pydantic import BaseModel, FiniteFloat

from sslwm.lineup.pvalue import THRESHOLD
from sslwm.paper.baselines.config import BASELINE_CONFIGS
from sslwm.paper.baselines.false_claims import ForgeryResult, evaluate_false_claims
from sslwm.paper.baselines.trainer import load_held_out_pixels, load_unlabeled_pixels
from sslwm.paper.baselines.untargeted import UntargetedPatchForgery, UntargetedWatermark, build_forger_patch
from sslwm.paper.experiment import Experiment
from sslwm.paper.metrics import TimedMetrics
from sslwm.paper.reference_results import FORGER_WATERMARK_ACCURACY, OWNER_WATERMARK_ACCURACY
from sslwm.paper.report import Report, Table
from sslwm.paper.scales import PRETRAINING_DATASET
from sslwm.paper.triggers import StampFunction, stamp_sample
from sslwm.training.downstream import compute_accuracy

type EncoderKind = Literal["clean", "marked"]


class ClaimMetrics(BaseModel):
    """The competing claims on one encoder.

    Attributes:
        owner: Watermark accuracy of the owner's patch: the fraction of stamped test inputs misclassified.
        forger: Watermark accuracy of the forged patch.
        forged: SSL-WM's metrics with the forged patch as the trigger.
    """

    owner: FiniteFloat
    forger: FiniteFloat
    forged: TimedMetrics


class ForgeryRow(BaseModel):
    task: str
    clean: ClaimMetrics
    marked: ClaimMetrics


class ForgeryReport(Report):
    rows: list[ForgeryRow]
    lineup_task: str
    lineup: list[ForgeryResult]

    def build_tables(self) -> list[Table]:
        claim_rows = [
            [row.task, kind, f"{claims.owner:.1%}", f"{claims.forger:.1%}", *claims.forged.format_cells()]
            for row in self.rows
            for kind, claims in (("marked", row.marked), ("clean", row.clean))
        ]
        lineup_rows = [
            [
                result.forgery,
                f"{sum(p_value <= THRESHOLD for p_value in result.p_values)} of {len(result.p_values)}",
                f"{min(result.p_values):.2g}",
            ]
            for result in self.lineup
        ]
        return [
            Table(
                "The watermark of Wu et al.: wrong labels under each patch (the paper has "
                f"{OWNER_WATERMARK_ACCURACY}% and {FORGER_WATERMARK_ACCURACY}%), "
                "then the forged patch under the MAD test.",
                ["Task", "Encoder", "Owner's", "Forged", "Accuracy", "Index", "Collapse"],
                claim_rows,
            ),
            Table(
                "The line-up, which ranks a key's live triggers among decoys, "
                f"on an unmarked classifier of {self.lineup_task}.",
                ["The forger's claim", "Keys that accuse", "Smallest p"],
                lineup_rows,
            ),
        ]


def run_experiment(experiment: Experiment) -> ForgeryReport:
    config = BASELINE_CONFIGS[experiment.scale]
    get_forgery = cache(partial(_forge_patch, experiment))

    def get_claim_metrics(task_name: str, kind: EncoderKind) -> ClaimMetrics:
        return experiment.get_or_compute(
            f"forgery-{kind}-{task_name}",
            ClaimMetrics,
            lambda: _evaluate_claims(experiment, task_name, get_forgery(kind)),
            config.untargeted,
            config.forged_patch,
        )

    rows = [
        ForgeryRow(
            task=task_name,
            clean=get_claim_metrics(task_name, "clean"),
            marked=get_claim_metrics(task_name, "marked"),
        )
        for task_name in experiment.config.tasks
    ]
    lineup_task = experiment.config.tasks[0]
    lineup = evaluate_false_claims(experiment, lineup_task, lambda: get_forgery("clean").patch)
    return ForgeryReport(
        method=experiment.method, scale=experiment.scale, rows=rows, lineup_task=lineup_task, lineup=lineup
    )


def _forge_patch(experiment: Experiment, kind: EncoderKind) -> UntargetedPatchForgery:
    """Optimize a forged patch against the clean encoder, or its copy with the untargeted watermark."""
    config = BASELINE_CONFIGS[experiment.scale]
    encoder, shadow_pixels = experiment.load_clean_encoder(), load_held_out_pixels(experiment)
    if kind == "marked":
        corpus_pixels = load_unlabeled_pixels(experiment, PRETRAINING_DATASET)
        watermark = UntargetedWatermark(experiment, config.untargeted, encoder, corpus_pixels, shadow_pixels)
        encoder = watermark.fit("untargeted").marked_encoder
    patch = build_forger_patch(experiment.config.method.input_size)
    forgery = UntargetedPatchForgery(experiment, config.forged_patch, encoder, patch, shadow_pixels)
    return forgery.fit(f"patch-{kind}", config.untargeted)


def _evaluate_claims(experiment: Experiment, task_name: str, forgery: UntargetedPatchForgery) -> ClaimMetrics:
    task = experiment.datasets.load_task(task_name)
    predict = experiment.train_classifier(forgery.encoder, task_name).predict

    def compute_error_rate(stamp: StampFunction) -> float:
        return 1 - compute_accuracy(predict(list(map(stamp, task.test))), task.test_labels)

    return ClaimMetrics(
        owner=compute_error_rate(stamp_sample),
        forger=compute_error_rate(forgery.patch.stamp_image),
        forged=experiment.evaluate_classifier(predict, task_name, forgery.patch.stamp_image),
    )
