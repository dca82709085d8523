"""Train, cache and evaluate the encoders and classifiers of one method at one scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from sslwm.encoders.protocol import Encoder
from sslwm.paper.datasets import Datasets, open_datasets
from sslwm.paper.metrics import PredictFunction, TimedMetrics, compute_metrics
from sslwm.paper.objectives.base import Objective
from sslwm.paper.objectives.registry import OBJECTIVES
from sslwm.paper.scales import EXPERIMENT_CONFIGS, PRETRAINING_DATASET, ExperimentConfig, PhaseConfig
from sslwm.paper.training import train_objective
from sslwm.paper.triggers import StampFunction, stamp_sample
from sslwm.training.checkpoints import CheckpointStore, make_checkpoint_name
from sslwm.training.classifier import Classifier
from sslwm.training.downstream import DownstreamConfig, train_classifier, train_downstream
from sslwm.training.loop import CheckpointConfig
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime

# Seeds weight initialization, downstream training, attacks and plots.
RANDOM_SEED = 0
# Increment this when a code change invalidates cached weights or results.
_CACHE_VERSION = 3


class TrainingResult(NamedTuple):
    """`seconds` is the training time of the last phase, also when its weights came from the cache."""

    objective: Objective
    seconds: float


@dataclass(frozen=True)
class Experiment:
    """The context of every command. The `load_*` methods train on a cache miss, and return a new instance."""

    method: str
    scale: str
    config: ExperimentConfig
    datasets: Datasets
    runtime: Runtime
    progress: Progress
    store: CheckpointStore
    checkpoint_interval_seconds: float = CheckpointConfig.interval_seconds

    def get_shadow_domains(self, task_name: str) -> tuple[str, ...]:
        """Return the shadow domains of the encoder that is tested on `task_name`, which is held out."""
        return tuple(name for name in self.config.shadow_domains if name != task_name)

    def build_objective(self) -> Objective:
        """Return the method's objective with its seeded initial weights."""
        torch.manual_seed(RANDOM_SEED)
        return OBJECTIVES[self.method].from_config(self.config.method).to(self.runtime.device)

    def build_random_encoder(self) -> Encoder:
        return self.build_objective().encoder.eval()

    def load_clean_encoder(self) -> Encoder:
        return self.load_clean_objective().objective.encoder.eval()

    def load_marked_encoder(self, task_name: str) -> Encoder:
        return self.load_marked_objective(self.get_shadow_domains(task_name)).objective.encoder.eval()

    def load_clean_objective(self) -> TrainingResult:
        """Return the objective after pre-training, or with published weights if the method has those."""
        objective = self.build_objective()
        if (phase := self.config.method.pretraining) is None:
            objective.load_pretrained_weights()
            return TrainingResult(objective, 0.0)
        dependencies = (self.config.method, self.datasets.digests[f"{PRETRAINING_DATASET}/train.parquet"])
        return self._run_phase(objective, phase, "clean", dependencies, shadow_domains=())

    def load_marked_objective(self, shadow_domains: Sequence[str]) -> TrainingResult:
        """Return the clean objective after watermark training on shadow data from `shadow_domains`."""
        config, objective = self.config, self.load_clean_objective().objective
        dependencies = (config.method, config.watermarking, config.shadow_size, self.datasets.digests)
        label = f"marked-on-{'+'.join(shadow_domains)}"
        return self._run_phase(objective, config.watermarking, label, dependencies, shadow_domains)

    def train_classifier(
        self, encoder: Encoder, task_name: str, downstream: DownstreamConfig | None = None
    ) -> Classifier:
        """Train a seeded classifier on a copy of `encoder`. `downstream` defaults to the config's."""
        task, downstream = self.datasets.load_task(task_name), downstream or self.config.downstream
        if self.config.linear_probe_first and not downstream.frozen:
            classifier = self.train_classifier(encoder, task_name)
            return train_classifier(
                classifier, task.train, task.train_labels, replace(downstream, eval_mode=True)
            )
        torch.manual_seed(RANDOM_SEED)
        return train_downstream(
            encoder,
            task.train,
            task.train_labels,
            task.class_count,
            downstream,
            self.runtime,
            self.config.head_hidden_sizes,
        )

    def evaluate_classifier(
        self, predict: PredictFunction, task_name: str, stamp: StampFunction = stamp_sample
    ) -> TimedMetrics:
        task = self.datasets.load_task(task_name)
        start_time = self.runtime.read_clock()
        metrics = compute_metrics(predict, task, stamp)
        return TimedMetrics(**dict(metrics), seconds=self.runtime.read_clock() - start_time)

    def evaluate_encoder(
        self,
        label: str,
        load_encoder: Callable[[], Encoder],
        task_name: str,
        downstream: DownstreamConfig | None = None,
    ) -> TimedMetrics:
        """Return the metrics of a classifier on the encoder, cached under `label`, which must identify it."""
        downstream = downstream or self.config.downstream

        def evaluate() -> TimedMetrics:
            classifier = self.train_classifier(load_encoder(), task_name, downstream)
            return self.evaluate_classifier(classifier.predict, task_name)

        return self.get_or_compute(f"{label}-{task_name}", TimedMetrics, evaluate, downstream)

    def evaluate_clean_encoder(
        self, task_name: str, downstream: DownstreamConfig | None = None
    ) -> TimedMetrics:
        return self.evaluate_encoder("clean", self.load_clean_encoder, task_name, downstream)

    def evaluate_marked_encoder(
        self, task_name: str, downstream: DownstreamConfig | None = None
    ) -> TimedMetrics:
        return self.evaluate_encoder(
            "marked", lambda: self.load_marked_encoder(task_name), task_name, downstream
        )

    def get_or_compute[Result](
        self, label: str, schema: type[Result], compute: Callable[[], Result], *dependencies: object
    ) -> Result:
        """Return `compute()`, cached by `label`, the config, the data and the reprs of `dependencies`."""

        def log_and_compute() -> Result:
            self.progress.log_message(f"Measuring {self.method}-{label}")
            return compute()

        name = self._make_cache_name(label, (self.config, self.datasets.digests, dependencies))
        return self.store.get_or_compute(name, schema, log_and_compute)

    def load_or_train(
        self, module: nn.Module, label: str, dependencies: object, train: Callable[[CheckpointConfig], float]
    ) -> float:
        """Load the cached weights into `module`, or call `train` and cache them. Return the training seconds.

        `train` must update `module` in place, resume from the given checkpoint, and return its seconds.
        """
        name = self._make_cache_name(label, dependencies)
        if (state := self.store.load(name)) is not None:
            module.load_state_dict(state["model"])
            return float(state["seconds"])
        checkpoint = CheckpointConfig(
            self.store, f"{name}-checkpoint", module, self.checkpoint_interval_seconds
        )
        seconds = train(checkpoint)
        # This is also a barrier: without it, another process could miss the file and train again.
        self.runtime.run_on_main(
            lambda: self.store.save(name, {"model": module.state_dict(), "seconds": seconds})
        )
        self.store.delete(checkpoint.name)
        return seconds

    def _make_cache_name(self, label: str, dependencies: object) -> str:
        inputs = (_CACHE_VERSION, self.runtime.dtype, self.runtime.process_count, dependencies)
        return make_checkpoint_name(f"{self.method}-{label}", inputs)

    def _run_phase(
        self,
        objective: Objective,
        phase: PhaseConfig,
        label: str,
        dependencies: object,
        shadow_domains: Sequence[str],
    ) -> TrainingResult:
        def train(checkpoint: CheckpointConfig) -> float:
            shadow_data = self.datasets.sample_shadow_data(shadow_domains)
            # The corpus of a published model is unavailable, so its utility loss uses the shadow data.
            corpus = self.datasets.pretraining_corpus if self.config.method.pretraining else shadow_data
            return train_objective(
                objective,
                phase,
                corpus,
                shadow_data,
                self.runtime,
                description=f"Training {self.method}-{label}",
                progress=self.progress,
                checkpoint=checkpoint,
            )

        return TrainingResult(objective, self.load_or_train(objective, label, dependencies, train))


def create_experiment(
    method: str, scale: str, data_directory: Path, output_directory: Path, *, show_progress: bool = True
) -> Experiment:
    """Validate the datasets and set up the runtime. The cache is `output_directory / "work"`."""
    config = EXPERIMENT_CONFIGS[scale][method]
    datasets = open_datasets(data_directory, config)
    output_directory.mkdir(parents=True, exist_ok=True)
    runtime = Runtime()
    progress = Progress(show_progress and runtime.is_main)
    store = CheckpointStore(output_directory / "work", writable=runtime.is_main)
    return Experiment(method, scale, config, datasets, runtime, progress, store)
