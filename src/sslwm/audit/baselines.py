"""Ordinary downstream training of the copy: a linear probe, and fine-tuning at each learning rate."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from sslwm.audit.evaluation import seed_step
from sslwm.audit.settings import MAX_LEARNING_RATE, AuditOptions
from sslwm.audit.task import Task
from sslwm.audit.threat_model import Attack, Service
from sslwm.encoders.protocol import Encoder
from sslwm.training.checkpoints import CheckpointStore, make_checkpoint_name
from sslwm.training.classifier import Classifier
from sslwm.training.downstream import FROZEN_CONFIG, DownstreamConfig, compute_accuracy, train_downstream
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime

# The ratio between a learning rate that the search adds and the previous one, before rounding to one digit.
_LEARNING_RATE_FACTOR = 10 / 3
# An HMAC label. All baselines share it, so that they differ only in their configuration.
_SEED_LABEL = "plain use"


@dataclass(frozen=True)
class Baseline:
    """A trained baseline. Its weights stay in the checkpoint store until they are needed."""

    config: DownstreamConfig
    test_predictions: list[int]
    accuracy: float

    @property
    def name(self) -> str:
        return get_baseline_name(self.config)


@dataclass(frozen=True)
class BaselineTrainer:
    """Trains each baseline once, so that a continued audit attacks the same weights.

    `input_digests` identify `encoder` and `task`. They are part of each checkpoint's name.
    """

    encoder: Encoder
    task: Task
    options: AuditOptions
    runtime: Runtime
    store: CheckpointStore
    input_digests: tuple[str, ...]
    progress: Progress

    def train_all(self) -> list[Baseline]:
        """Return the linear probe, then the fine-tuned baselines by increasing learning rate.

        While the highest of several learning rates is the most accurate, a higher one is added.
        """
        probe, *fine_tuned = map(self._load_or_train, list_baseline_configs(self.options))
        while len(fine_tuned) > 1 and select_most_accurate(fine_tuned) is fine_tuned[-1]:
            config = fine_tuned[-1].config
            learning_rate = float(f"{config.learning_rate * _LEARNING_RATE_FACTOR:.0e}")
            if learning_rate > MAX_LEARNING_RATE:
                break
            fine_tuned.append(self._load_or_train(replace(config, learning_rate=learning_rate)))
        return [probe, *fine_tuned]

    def load_classifier(self, config: DownstreamConfig) -> Classifier:
        """Return the classifier of a baseline that `train_all` returned."""
        classifier = Classifier(
            deepcopy(self.encoder), self.task.train[0], self.task.class_count, self.runtime
        )
        classifier.load_state_dict(self.store.load(self._get_checkpoint_name(config), mmap=True)["weights"])
        return classifier

    def build_attack(self, config: DownstreamConfig) -> Attack:
        """Wrap a baseline as an attack, since ordinary training may remove a watermark too."""
        if config.frozen:
            summary = "Train a head only"
        else:
            summary = f"Fine-tune all layers, with AdamW at {_format_learning_rate(config)}"

        def serve(_: object) -> Service:
            predictions = self._load_or_train(config).test_predictions
            return Service(self.load_classifier(config).predict, test_predictions=predictions)

        return Attack(get_baseline_name(config), summary, serve, default=True)

    def _load_or_train(self, config: DownstreamConfig) -> Baseline:
        task, checkpoint_name = self.task, self._get_checkpoint_name(config)
        if (checkpoint := self.store.load(checkpoint_name, mmap=True)) is None:
            self.progress.log_message(f"Training {get_baseline_name(config)}")
            seed_step(self.options.seed, _SEED_LABEL)
            classifier = train_downstream(
                self.encoder, task.train, task.train_labels, task.class_count, config, self.runtime
            )
            checkpoint = {"weights": classifier.state_dict(), "predictions": classifier.predict(task.test)}
            self.store.save(checkpoint_name, checkpoint)
        predictions = checkpoint["predictions"]
        return Baseline(config, predictions, compute_accuracy(predictions, task.test_labels))

    def _get_checkpoint_name(self, config: DownstreamConfig) -> str:
        return make_checkpoint_name(get_baseline_name(config), (self.input_digests, self.options, config))


def list_baseline_configs(options: AuditOptions) -> list[DownstreamConfig]:
    """Return the linear probe's configuration, then one for each requested learning rate."""
    return [FROZEN_CONFIG] + [
        DownstreamConfig(learning_rate, options.epochs, batch_size=options.batch_size)
        for learning_rate in options.learning_rate
    ]


def select_most_accurate(baselines: list[Baseline]) -> Baseline:
    """Return the most accurate baseline, and the first of equally accurate ones."""
    return max(baselines, key=lambda baseline: baseline.accuracy)


def get_baseline_name(config: DownstreamConfig) -> str:
    return "frozen" if config.frozen else f"adamw-{_format_learning_rate(config)}"


def _format_learning_rate(config: DownstreamConfig) -> str:
    return np.format_float_scientific(config.learning_rate, trim="-", exp_digits=1)
