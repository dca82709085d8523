"""Supervised training of a classifier on an encoder: a probe on frozen features, or fine-tuning."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.encoders.protocol import Batch, Encoder
from sslwm.training.classifier import Classifier, FeatureStandardizer, get_lengths
from sslwm.training.loop import LoopConfig, run_training_loop
from sslwm.training.runtime import DEFAULT_BATCH_SIZE, Runtime

# Called with the number of completed epochs, while the model is in eval mode.
type EpochCallback = Callable[[int], object]

_ADAMW_WARMUP_FRACTION = 0.1
_SGD_MOMENTUM = 0.9
_SGD_WEIGHT_DECAY = 5e-4
# Samples are sorted by length within random buckets of this many batches, to reduce padding.
_BATCHES_PER_BUCKET = 16


@dataclass(frozen=True)
class DownstreamConfig:
    """Hyperparameters of downstream training.

    Attributes:
        learning_rate: The peak learning rate.
        epochs: Number of passes over the training samples.
        optimizer: AdamW with linear warmup and decay, or the paper's SGD with momentum at a constant rate.
        frozen: Train only the head, on features that are computed once. Otherwise every parameter that
            requires a gradient is trained.
        batch_size: The largest number of samples per step.
        eval_mode: Keep BatchNorm statistics fixed and dropout off, for a run that is too short to adapt
            to new statistics.
    """

    learning_rate: float
    epochs: int
    optimizer: Literal["adamw", "sgd"] = "adamw"
    frozen: bool = False
    batch_size: int = DEFAULT_BATCH_SIZE
    eval_mode: bool = False


FROZEN_CONFIG = DownstreamConfig(learning_rate=1e-3, epochs=30, frozen=True)


def train_downstream(
    encoder: Encoder,
    samples: Sequence[Any],
    labels: Tensor,
    class_count: int,
    config: DownstreamConfig,
    runtime: Runtime,
    hidden_sizes: Sequence[int] = (),
) -> Classifier:
    """Train a new classifier on a copy of `encoder`. Seed torch's global generator to repeat a run.

    `labels` has one class index per sample, and `hidden_sizes` the widths of the head's hidden layers.
    """
    classifier = Classifier(copy.deepcopy(encoder), samples[0], class_count, runtime, hidden_sizes)
    return train_classifier(classifier, samples, labels, config)


def train_classifier(
    classifier: Classifier,
    samples: Sequence[Any],
    targets: Tensor,
    config: DownstreamConfig,
    after_epoch: EpochCallback | None = None,
) -> Classifier:
    """Train `classifier` in place with cross-entropy, and return it in eval mode.

    `targets` holds class indices of shape (samples,) or probabilities of shape (samples, class_count).
    """
    if config.frozen:
        features = classifier.extract_features(samples)
        cast(FeatureStandardizer, classifier.head[0]).fit(features)
        train_head(classifier.head, features, targets, config, after_epoch)
    else:

        def load_batch(indices: list[int]) -> Batch:
            return classifier.prepare([samples[index] for index in indices])

        _train_epochs(classifier, load_batch, get_lengths(samples), targets, config, after_epoch)
    return classifier


def train_head(
    head: nn.Module,
    features: Tensor,
    targets: Tensor,
    config: DownstreamConfig = FROZEN_CONFIG,
    after_epoch: EpochCallback | None = None,
) -> None:
    """Train `head` in place on precomputed `features` of shape (samples, feature_size)."""
    _train_epochs(head, features.__getitem__, torch.zeros(len(features)), targets, config, after_epoch)


def compute_accuracy(predictions: Sequence[int], labels: Tensor) -> float:
    """Return the fraction of `predictions` that equal `labels`."""
    return int((torch.tensor(predictions) == labels).sum()) / len(labels)


def _train_epochs(
    model: nn.Module,
    load_batch: Callable[[list[int]], object],
    lengths: Tensor,
    targets: Tensor,
    config: DownstreamConfig,
    after_epoch: EpochCallback | None,
) -> None:
    steps_per_epoch = math.ceil(len(targets) / config.batch_size)
    batches: list[list[int]] = []

    def compute_losses(step: int) -> Iterator[Tensor]:
        if step % steps_per_epoch == 0:
            model.train(not config.eval_mode)
            batches[:] = _shuffle_into_batches(lengths, steps_per_epoch)
        indices = batches[step % steps_per_epoch]
        logits = model(load_batch(indices))
        yield functional.cross_entropy(logits, targets[indices].to(logits.device))

    def finish_epoch(step: int) -> None:
        if (step + 1) % steps_per_epoch == 0:
            model.eval()
            if after_epoch:
                after_epoch((step + 1) // steps_per_epoch)

    optimizer, loop_config = _build_optimizer(model, config, steps_per_epoch * config.epochs)
    run_training_loop(optimizer, compute_losses, loop_config, after_step=finish_epoch)


def _build_optimizer(
    model: nn.Module, config: DownstreamConfig, steps: int
) -> tuple[torch.optim.Optimizer, LoopConfig]:
    """Return the optimizer of `model`'s trainable parameters, and its learning-rate schedule."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(
            parameters, config.learning_rate, momentum=_SGD_MOMENTUM, weight_decay=_SGD_WEIGHT_DECAY
        )
        return sgd, LoopConfig(steps)
    adamw = torch.optim.AdamW(parameters, config.learning_rate, fused=True)
    return adamw, LoopConfig(steps, _ADAMW_WARMUP_FRACTION, decay_fraction=1 - _ADAMW_WARMUP_FRACTION)


def _shuffle_into_batches(lengths: Tensor, batch_count: int) -> list[list[int]]:
    """Split the sample indices into `batch_count` shuffled batches, each of samples of similar length."""
    buckets = torch.randperm(len(lengths)).tensor_split(math.ceil(batch_count / _BATCHES_PER_BUCKET))
    order = torch.cat([bucket[lengths[bucket].argsort(stable=True)] for bucket in buckets])
    batches = order.tensor_split(batch_count)
    return [batches[index].tolist() for index in torch.randperm(batch_count).tolist()]
