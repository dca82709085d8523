"""The base class of the baselines and forgeries, which connects them to the shared training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sslwm.encoders.protocol import Encoder
from sslwm.paper.baselines.config import RunConfig
from sslwm.paper.experiment import Experiment
from sslwm.paper.networks import encode_pixels
from sslwm.paper.transforms import convert_to_pixels
from sslwm.training.loop import CheckpointConfig, LoopConfig, run_training_loop


class BaselineTrainer[Config: RunConfig](nn.Module, ABC):
    """Trains in eval mode, so that BatchNorm cannot give stamped batches statistics of their own."""

    def __init__(self, experiment: Experiment, config: Config) -> None:
        super().__init__()
        self.experiment = experiment
        self.config = config

    @abstractmethod
    def build_optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def compute_losses(self) -> Iterator[Tensor]:
        """Yield one loss for each optimizer, in order. Each update is applied before the next is computed."""

    def fit(self, label: str, *dependencies: object) -> Self:
        """Train, resume or load the run that `label`, the configs, the data and `dependencies` identify."""
        experiment = self.experiment
        self.to(experiment.runtime.device).eval()

        def compute_seeded_losses(step: int) -> Iterator[Tensor]:
            torch.manual_seed(step)
            return self.compute_losses()

        def train(checkpoint: CheckpointConfig) -> float:
            return run_training_loop(
                self.build_optimizers(),
                compute_seeded_losses,
                LoopConfig(self.config.steps, description=f"Training {experiment.method}-{label}"),
                runtime=experiment.runtime,
                progress=experiment.progress,
                checkpoint=checkpoint,
            )

        inputs = (experiment.config, experiment.datasets.digests, self.config, dependencies)
        experiment.load_or_train(self, label, inputs, train)
        return self

    def sample_batch(self, rows: Tensor) -> Tensor:
        """Return `batch_size` random rows on the runtime's device."""
        return sample_rows(rows, self.config.batch_size).to(self.experiment.runtime.device)

    def compute_features(self, encoder: Encoder, pixels: Tensor) -> Tensor:
        """Return fp32 features, shaped (N, feature_dim), computed in the runtime's precision."""
        with self.experiment.runtime.autocast():
            return encode_pixels(encoder, pixels).float()


def sample_rows(rows: Tensor, row_count: int) -> Tensor:
    """Return at most `row_count` random rows, without replacement."""
    return rows[torch.randperm(len(rows))[:row_count]]


def load_unlabeled_pixels(experiment: Experiment, dataset_name: str) -> Tensor:
    """Return at most `shadow_size` training images of the dataset, shaped (N, 3, H, W), on the CPU."""
    examples = experiment.datasets.sample_examples(dataset_name, experiment.config.shadow_size)
    image_size = experiment.config.method.input_size
    return torch.stack([convert_to_pixels(example.sample, image_size) for example in examples])


def load_held_out_pixels(experiment: Experiment) -> Tensor:
    """Return the images to stamp, from the first shadow domain that is not a downstream task."""
    config = experiment.config
    dataset_name = next(name for name in config.shadow_domains if name not in config.tasks)
    return load_unlabeled_pixels(experiment, dataset_name)
