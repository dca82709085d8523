"""The loss (Eq. 1) and optimizer that the shared training loop runs for all six objectives."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sslwm.paper.objectives.base import Example, Objective
from sslwm.paper.scales import PhaseConfig
from sslwm.pretraining.loss import WatermarkLoss
from sslwm.training.loop import CheckpointConfig, LoopConfig, run_training_loop
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime

_SEED_BITS = 32


def train_objective(
    objective: Objective,
    phase: PhaseConfig,
    corpus: Sequence[Example],
    shadow_data: Sequence[Example],
    runtime: Runtime,
    *,
    description: str = "Training",
    progress: Progress | None = None,
    checkpoint: CheckpointConfig | None = None,
    after_step: Callable[[int], object] | None = None,
) -> float:
    """Train `objective` in place, and return the seconds that the steps took.

    Each step adds the utility loss on a batch from `corpus` to the weighted watermark loss on a stamped
    batch from `shadow_data`. The keyword arguments are those of the loop.
    """
    for name, parameter in objective.named_parameters():
        if any(pattern in name for pattern in phase.frozen_patterns):
            parameter.requires_grad_(False)
    with runtime.autocast():
        objective.prepare_training(corpus)
    watermark_loss = WatermarkLoss()

    def compute_losses(step: int) -> Iterator[Tensor]:
        # Seeding by step makes a resumed run identical. The weight distinguishes the two phases.
        rng = random.Random(f"{phase.watermark_weight}/{step}/{runtime.rank}")
        torch.manual_seed(rng.getrandbits(_SEED_BITS))
        with runtime.autocast():
            loss, stamped_features = objective(
                rng.choices(corpus, k=phase.clean_batch_size // runtime.process_count),
                rng.choices(shadow_data, k=phase.stamped_batch_size // runtime.process_count),
            )
        if phase.stamped_batch_size:
            loss = loss + phase.watermark_weight * watermark_loss(stamped_features)
        yield loss

    loop_config = LoopConfig(
        phase.steps,
        warmup_fraction=phase.warmup_fraction,
        decay_fraction=phase.decay_fraction,
        data_parallel=True,
        check_finite=True,
        description=description,
    )
    return run_training_loop(
        _build_optimizer(objective, phase),
        compute_losses,
        loop_config,
        after_step=after_step,
        runtime=runtime,
        progress=progress,
        checkpoint=checkpoint,
    )


def _build_optimizer(objective: Objective, phase: PhaseConfig) -> torch.optim.Adam:
    """Return Adam with one parameter group for the encoder and one for the auxiliary networks."""
    trainable = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    encoder_parameters = set(objective.encoder.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter in encoder_parameters]},
        {
            "params": [parameter for parameter in trainable if parameter not in encoder_parameters],
            "lr": phase.learning_rate * phase.auxiliary_rate_multiplier,
        },
    ]
    return torch.optim.Adam(groups, phase.learning_rate, betas=phase.betas, fused=True)
