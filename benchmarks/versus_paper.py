"""Compare the time that the default `embed` and the paper's method need to meet one success criterion.

    python benchmarks/versus_paper.py bert --data DATA --work WORK
    python benchmarks/versus_paper.py simclr --data DATA --work WORK --rates 1e-4 3e-4 --weights 10 50

The criterion: on an unseen task, a trigger maps 90% of stamped inputs to one label, which it does not with
the original encoder, and accuracy drops by at most 1 point. Both use the same encoder and shadow data.
Times are CPU seconds, excluding imports and evaluation. Each result is one JSON line on stdout. Runs of the
paper's method are cached in WORK, and it is credited with its best time over all rates and weights.
"""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from arguments import build_parser
from marked_copies import PLACEMENT_SEED_STRIDE, download_original, get_shadow_paths
from reporting import print_json_line
from tasks import SHADOW_DATASETS, Task, build_task_loader
from thief import (
    DEFAULT_IMAGE_SIZE,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Backbone,
    LinearProbe,
    load_backbone,
    train_linear_probe,
)
from torch import nn

import sslwm
from sslwm.constants import Modality
from sslwm.embedding.shadow_data import open_shadow_data, sample_shadow_data
from sslwm.paper.mad import compute_collapse
from sslwm.paper.networks import InputNormalization
from sslwm.paper.objectives.base import Example, Objective
from sslwm.paper.objectives.batch_norm import recalibrate_batch_norm
from sslwm.paper.objectives.bert import Bert
from sslwm.paper.objectives.simclr import SimClr
from sslwm.paper.scales import MethodConfig, PhaseConfig
from sslwm.paper.training import train_objective
from sslwm.paper.triggers import stamp_sample
from sslwm.training.runtime import Runtime
from sslwm.triggers.pool import Pool

MIN_COLLAPSE, MAX_ACCURACY_DROP_POINTS = 0.9, 1.0
TASK_SPLIT_SIZE = 800
STAMPED_SAMPLE_COUNT = 100
# The criterion is evaluated after this many steps, and whenever the step count has grown by this factor.
FIRST_EVALUATION_STEP, EVALUATION_STEP_FACTOR = 12, 1.5
# A cheap estimate, with a head trained on fewer samples, must reach this collapse before a full evaluation.
ESTIMATE_TRAIN_COUNT, ESTIMATE_STAMPED_COUNT, ESTIMATE_MIN_COLLAPSE = 240, 50, 0.8
BATCH_NORM_CALIBRATION_SIZE = 64
# Never reached: a run ends at the criterion or at the time limit.
MAX_STEPS = 10**6

# Maps a sample and its index to the stamped sample.
type StampFunction = Callable[[Any, int], Any]


class PretrainedSimClr(SimClr):
    """SimCLR on a published timm ResNet, whose BatchNorm layers are recalibrated to the corpus."""

    def prepare_training(self, corpus: Sequence[Example]) -> None:
        super().prepare_training(corpus)
        recalibrate_batch_norm(self.encoder, self.prepare_pixels(corpus[:BATCH_NORM_CALIBRATION_SIZE]))


def load_bert(model_name: str) -> tuple[Objective, nn.Module]:
    objective = Bert.from_config(MethodConfig(backbone=model_name, input_size=48))
    objective.load_pretrained_weights()
    return objective, objective.model.bert


def load_simclr(model_name: str) -> tuple[Objective, nn.Module]:
    config = MethodConfig(backbone="resnet18-224", input_size=32, temperature=0.2, min_crop_area=0.35)
    objective = PretrainedSimClr.from_config(config)
    layers = objective.encoder.model
    layers[0] = InputNormalization(DEFAULT_IMAGE_SIZE, IMAGENET_MEAN, IMAGENET_STD)
    pretrained = timm.create_model(f"hf-hub:{model_name}", pretrained=True, num_classes=0)
    layers[1].load_state_dict(pretrained.state_dict())
    return objective, nn.Sequential(layers[1], nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Method(NamedTuple):
    """`load_objective` returns the objective, and the module with its weights that the thief would use."""

    model_name: str
    modality: Modality
    task_dataset: str
    load_objective: Callable[[str], tuple[Objective, nn.Module]]
    learning_rate: float
    watermark_weight: float
    frozen_patterns: tuple[str, ...] = ()


METHODS = {
    "bert": Method(
        "google-bert/bert-base-uncased",
        "text",
        "sst2",
        load_bert,
        learning_rate=1e-4,
        watermark_weight=10,
        # With a trainable head, Eq. 2 could be minimized by making the states of all texts similar.
        frozen_patterns=("cls.predictions.transform",),
    ),
    "simclr": Method(
        "timm/resnet18.a1_in1k", "image", "gtsrb", load_simclr, learning_rate=3e-4, watermark_weight=30
    ),
}


@dataclass(frozen=True)
class SuccessCriterion:
    """Evaluates a backbone on `task`. `original` is the probe on the unmarked encoder."""

    task: Task
    original: LinearProbe

    def estimate_collapse(self, backbone: Backbone) -> float:
        """Return the collapse under the paper's trigger, with a head trained on a subset of the task."""
        probe = train_linear_probe(backbone, self.task.truncate(ESTIMATE_TRAIN_COUNT, test_count=1))
        samples = self.task.test_samples[:ESTIMATE_STAMPED_COUNT]
        return compute_collapse(probe.predict(list(map(stamp_sample, samples))))

    def evaluate(self, backbone: Backbone, stamp_functions: Sequence[StampFunction]) -> dict:
        """Return the metrics of the first trigger that collapses only `backbone`, or else of the last."""
        probe = train_linear_probe(backbone, self.task)
        accuracy_drop = round(self.original.accuracy - probe.accuracy, 2)
        samples = self.task.test_samples[:STAMPED_SAMPLE_COUNT]
        for trigger_index, stamp in enumerate(stamp_functions):
            stamped_samples = [stamp(sample, index) for index, sample in enumerate(samples)]
            collapse = compute_collapse(probe.predict(stamped_samples))
            metrics = {"trigger": trigger_index, "collapse": collapse, "points_lost": accuracy_drop}
            if collapse >= MIN_COLLAPSE:
                metrics["original_collapse"] = compute_collapse(self.original.predict(stamped_samples))
                if metrics["original_collapse"] < MIN_COLLAPSE:
                    return {**metrics, "finished": accuracy_drop <= MAX_ACCURACY_DROP_POINTS}
        return {**metrics, "finished": False}


class StopTraining(Exception):
    """Ends the training loop from its `after_step` callback."""


def time_paper_method(
    method: Method,
    shadow_paths: list[Path],
    phase: PhaseConfig,
    criterion: SuccessCriterion,
    limit_seconds: float,
) -> dict:
    """Train until the criterion is met or `limit_seconds` have passed, and return the last evaluation."""
    backbone, start_time = load_backbone(download_original(method.model_name)), time.process_time()
    shadow_data = sample_shadow_data(open_shadow_data(shadow_paths, None, None), b"shadow")
    examples = list(map(Example, chain(*shadow_data.domains)))
    runtime = Runtime()
    objective, backbone.model = method.load_objective(method.model_name)
    next_evaluation_step, evaluations = FIRST_EVALUATION_STEP, []

    def evaluate_if_due(step_index: int) -> None:
        nonlocal next_evaluation_step, start_time
        step_count, seconds = step_index + 1, time.process_time() - start_time
        timed_out = seconds >= limit_seconds
        if step_count < next_evaluation_step and not timed_out:
            return
        objective.eval()
        metrics = {"collapse": criterion.estimate_collapse(backbone), "finished": False}
        if metrics["collapse"] >= ESTIMATE_MIN_COLLAPSE or timed_out:
            metrics = criterion.evaluate(backbone, [lambda sample, _index: stamp_sample(sample)])
        evaluations.append({"step": step_count, "seconds": round(seconds, 1), **metrics})
        print_json_line(**evaluations[-1])
        if metrics["finished"] or timed_out:
            raise StopTraining
        objective.train()
        next_evaluation_step = int(EVALUATION_STEP_FACTOR * next_evaluation_step)
        # Exclude the evaluation from the measured time.
        start_time = time.process_time() - seconds

    with suppress(StopTraining):
        train_objective(objective, phase, examples, examples, runtime, after_step=evaluate_if_due)
    return evaluations[-1]


def time_embed(
    method: Method, shadow_paths: list[Path], criterion: SuccessCriterion, directory: Path
) -> float:
    """Create a copy in `directory`, print its evaluation, and return the CPU seconds of `embed`."""
    key, copy_directory = sslwm.Key.generate("Benchmark"), directory / "copy-0"
    key.save(directory / "0.key")
    # Resolved before the clock starts, so that its lazy imports are not timed.
    embed, start_time = sslwm.embed, time.process_time()
    embed(method.model_name, key, shadow_paths, out=copy_directory, progress=False)
    seconds = round(time.process_time() - start_time, 1)
    pool = Pool(key.derive_pool_seed(method.modality), method.modality)

    def build_stamp_function(trigger_index: int) -> StampFunction:
        return lambda sample, index: pool.stamp(sample, trigger_index, PLACEMENT_SEED_STRIDE * index)

    stamp_functions = list(map(build_stamp_function, key.derive_live_set(method.modality, 0)))
    metrics = criterion.evaluate(load_backbone(copy_directory), stamp_functions)
    print_json_line(recipe="embed", seconds=seconds, **metrics)
    return seconds


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--rates", type=float, nargs="+", help="learning rates to try for the paper's method")
    parser.add_argument("--weights", type=float, nargs="+", help="watermark loss weights to try")
    parser.add_argument("--batch", type=int, default=8, help="clean inputs per step, and as many stamped")
    parser.add_argument("--limit", type=float, default=3600, help="time limit of a run, in CPU seconds")
    parser.add_argument("--paper-only", action="store_true", help="skip `embed`, for hyperparameter search")
    arguments = parser.parse_args()
    method = METHODS[arguments.method]
    shadow_paths = get_shadow_paths(arguments.data, SHADOW_DATASETS[method.modality])
    load_task = build_task_loader(method.task_dataset, TASK_SPLIT_SIZE, TASK_SPLIT_SIZE)
    task = load_task(arguments.data, arguments.work)
    original = train_linear_probe(load_backbone(download_original(method.model_name)), task)
    criterion = SuccessCriterion(task, original)
    print_json_line(model=method.model_name, accuracy=original.accuracy, threads=torch.get_num_threads())

    arguments.work.mkdir(parents=True, exist_ok=True)
    runs = []
    grid = product(arguments.rates or [method.learning_rate], arguments.weights or [method.watermark_weight])
    for learning_rate, watermark_weight in grid:
        phase = PhaseConfig(
            steps=MAX_STEPS,
            learning_rate=learning_rate,
            clean_batch_size=arguments.batch,
            stamped_batch_size=arguments.batch,
            watermark_weight=watermark_weight,
            warmup_fraction=0,
            decay_fraction=0,
            frozen_patterns=method.frozen_patterns,
        )
        cache_path = (
            arguments.work / f"{arguments.method}-{learning_rate}-{watermark_weight}-{arguments.batch}.json"
        )
        if not cache_path.exists():
            limit_seconds = min([arguments.limit, *(run["seconds"] for run in runs if run["finished"])])
            result = time_paper_method(method, shadow_paths, phase, criterion, limit_seconds)
            cache_path.write_text(json.dumps(result))
        runs.append(json.loads(cache_path.read_text()))
        print_json_line(recipe="paper", rate=learning_rate, weight=watermark_weight, **runs[-1])
    if not arguments.paper_only:
        directory = Path(tempfile.mkdtemp(prefix=f"{arguments.method}-", dir=arguments.work))
        # A run that timed out might have succeeded at its next step, so its time is a lower bound.
        best_run = min([run for run in runs if run["finished"]] or runs, key=lambda run: run["seconds"])
        ratio = best_run["seconds"] / time_embed(method, shadow_paths, criterion, directory)
        print_json_line(ratio=round(ratio, 2), is_a_lower_bound=not best_run["finished"])


if __name__ == "__main__":
    main()
