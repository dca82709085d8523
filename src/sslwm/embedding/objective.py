"""The training objective of a watermark: a watermark loss plus a weighted utility loss (SSL-WM, Eq. 1).

An objective learns one code for each of the LIVE_SIZE slots. A code is a vector that fixes the encoder's
output when it is added to a hidden state. Codes are trained on arbitrary inputs, so training never depends on
a live set, and a copy only has to emit a slot's code when it meets that slot's trigger.
"""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sslwm.encoders.protocol import Outputs
from sslwm.training.checkpoints import CheckpointStore
from sslwm.training.hooks import HookedEncoder, PreHooks, Weights
from sslwm.training.loop import CheckpointConfig, LoopConfig, run_training_loop
from sslwm.training.progress import Progress

CHECKPOINT_INTERVAL_SECONDS = 10.0
# One draw of perturbed weights serves this many steps. Checkpoints fall between draws, so resuming is exact.
_STEPS_PER_PERTURBATION = 16

# A decorator. On a CPU, the fused attention kernel's backward pass is several times slower on short inputs.
use_math_attention = sdpa_kernel(SDPBackend.MATH)


@dataclass(frozen=True)
class ObjectiveConfig:
    """Hyperparameters of watermark training with Adam.

    Attributes:
        steps: Number of optimizer steps.
        learning_rate: The peak learning rate.
        utility_weight: Final weight of the utility loss. The watermark loss has weight 1.
        target_norm: How far coded inputs are pushed from the clean mean, in clean standard deviations.
        max_weight_noise: The largest weight perturbation, relative to each layer's weight std.
        utility_warmup_fraction: Fraction of the steps over which the utility weight grows geometrically.
        initial_utility_scale: The utility weight's initial fraction. At full weight, no watermark is learned.
        warmup_fraction: Fraction of the steps over which the learning rate rises.
        decay_fraction: Final fraction of the steps over which the learning rate falls to zero.
        betas: Adam's moment decay rates.
        max_grad_norm: Limit on the gradient's L2 norm.
    """

    steps: int
    learning_rate: float
    utility_weight: float
    target_norm: float
    max_weight_noise: float
    utility_warmup_fraction: float = 0.01
    initial_utility_scale: float = 0.01
    warmup_fraction: float = 0.05
    decay_fraction: float = 0.6
    betas: tuple[float, float] = (0.9, 0.99)
    max_grad_norm: float = 1.0

    def get_utility_weight(self, step: int) -> float:
        remaining_warmup = max(0, 1 - step / self.steps / self.utility_warmup_fraction)
        return self.utility_weight * math.pow(self.initial_utility_scale, remaining_warmup)


class Losses(NamedTuple):
    """The two scalar terms of the objective."""

    watermark: Tensor
    utility: Tensor


class WatermarkObjective(nn.Module, ABC):
    """The trainable parameters of a watermark, and their losses on a frozen `encoder`."""

    def __init__(self, encoder: HookedEncoder, config: ObjectiveConfig) -> None:
        super().__init__()
        self.encoder, self.config = encoder, config

    @abstractmethod
    def run_clean(self, rng: random.Random, pre_hooks: PreHooks, weights: Weights | None = None) -> Outputs:
        """Run the unmarked encoder on a random batch of clean inputs."""

    @abstractmethod
    def compute_losses(
        self, rng: random.Random, perturbed_weights: Weights | None, micro_batch_count: int
    ) -> Losses:
        """Return the losses on one of a step's micro-batches. `perturbed_weights` affect only the first."""


def train_objective(
    objective: WatermarkObjective, seed: int, progress: Progress, store: CheckpointStore, checkpoint_name: str
) -> None:
    """Train `objective` in place, or resume. Odd steps use perturbed weights, to survive fine-tuning."""
    config, runtime = objective.config, objective.encoder.runtime
    micro_batch_count = runtime.accumulation_steps * runtime.process_count
    perturbed_weights: Weights | None = None

    def compute_losses(step: int) -> Iterator[Tensor]:
        nonlocal perturbed_weights
        rng = random.Random(f"{seed}/{step}/{runtime.rank}")
        if step % _STEPS_PER_PERTURBATION == 0:
            run_clean = partial(objective.run_clean, rng)
            perturbed_weights = objective.encoder.perturb_weights(config.max_weight_noise, rng, run_clean)
        for _ in range(runtime.accumulation_steps):
            losses = objective.compute_losses(rng, perturbed_weights if step % 2 else None, micro_batch_count)
            loss = losses.watermark + config.get_utility_weight(step) * losses.utility
            yield loss / runtime.accumulation_steps

    process_note = f", in {runtime.process_count} processes" if runtime.process_count > 1 else ""
    run_training_loop(
        torch.optim.Adam(objective.parameters(), config.learning_rate, config.betas, fused=True),
        compute_losses,
        LoopConfig(
            config.steps,
            config.warmup_fraction,
            config.decay_fraction,
            config.max_grad_norm,
            data_parallel=True,
            description=f"Training the weights that all copies share{process_note}",
        ),
        runtime=runtime,
        progress=progress,
        checkpoint=CheckpointConfig(
            store, checkpoint_name, objective, CHECKPOINT_INTERVAL_SECONDS, _STEPS_PER_PERTURBATION
        ),
    )
