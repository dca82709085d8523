"""The optimization loop that every trainer in the package uses."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sslwm.errors import SslwmError
from sslwm.training.checkpoints import CheckpointStore
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime

# Maps a step index to that step's scalar losses. A generator lets each graph be freed before the next.
type LossFunction = Callable[[int], Iterable[Tensor]]


@dataclass(frozen=True)
class LoopConfig:
    """The length, learning-rate schedule and gradient handling of one run.

    Attributes:
        steps: Number of optimizer steps.
        warmup_fraction: Fraction of the steps over which the learning rate rises linearly to its peak.
        decay_fraction: Final fraction of the steps over which it falls linearly to zero.
        max_grad_norm: Limit on the L2 norm of an optimizer's gradients, or None for no clipping.
        data_parallel: Whether gradients are averaged over the runtime's processes.
        check_finite: Whether a NaN or infinite loss raises an SslwmError.
        description: The run's label in progress output and errors.
    """

    steps: int
    warmup_fraction: float = 0.0
    decay_fraction: float = 0.0
    max_grad_norm: float | None = None
    data_parallel: bool = False
    check_finite: bool = False
    description: str = "Training"

    def get_learning_rate_scale(self, step: int) -> float:
        """Return the learning rate at `step` as a fraction of the peak rate."""
        warmup = (step + 1) / (self.warmup_fraction * self.steps) if self.warmup_fraction else 1
        decay = (1 - step / self.steps) / self.decay_fraction if self.decay_fraction else 1
        return min(warmup, 1, decay)


@dataclass(frozen=True)
class CheckpointConfig:
    """Where and how often the loop saves `module` and the optimizers, so that a run can resume.

    Attributes:
        store: The store that holds the checkpoint.
        name: The checkpoint's name. The caller deletes it after saving the run's result.
        module: The module whose state dict holds everything that training changes.
        interval_seconds: Minimum wall time between two checkpoints.
        step_multiple: Checkpoints are saved only before steps whose index is a multiple of this.
    """

    store: CheckpointStore
    name: str
    module: nn.Module
    interval_seconds: float = 60.0
    step_multiple: int = 1


@torch.enable_grad()
def run_training_loop(
    optimizers: Optimizer | Sequence[Optimizer],
    compute_losses: LossFunction,
    config: LoopConfig,
    *,
    after_step: Callable[[int], object] | None = None,
    runtime: Runtime | None = None,
    progress: Progress | None = None,
    checkpoint: CheckpointConfig | None = None,
) -> float:
    """Run `config.steps` optimizer steps, from the saved checkpoint if there is one.

    Args:
        optimizers: Each parameter group's `lr` is its peak learning rate. With one optimizer, the gradients
            of all of a step's losses are summed into one update. With several, `compute_losses` yields one
            loss for each, in order, and each update is applied before the next loss is computed. A loss
            produces gradients only for its own optimizer's parameters.
        compute_losses: Yields the losses of a step. For a resumed run to equal an uninterrupted one, its
            randomness must be seeded by the step index.
        config: The step count, schedule and gradient handling.
        after_step: Called with the step index after its updates, for example to clamp a parameter.
        runtime: Supplies the clock and the other processes. `config.data_parallel` requires it.
        progress: Where progress is shown. The default shows none.
        checkpoint: Makes the run resumable.

    Returns:
        The seconds that the steps took, including those before an interruption.
    """
    if config.data_parallel and runtime is None:
        raise ValueError("data_parallel=True requires a runtime, but runtime is None.")
    optimizers = [optimizers] if isinstance(optimizers, Optimizer) else optimizers
    progress = progress or Progress(enabled=False)
    read_clock = runtime.read_clock if runtime else time.monotonic
    peak_rates = [[group["lr"] for group in optimizer.param_groups] for optimizer in optimizers]

    first_step, elapsed_seconds = _restore_checkpoint(checkpoint, optimizers, runtime)
    if first_step:
        progress.log_message(f"Continuing from step {first_step} of {config.steps}.")
    start_time, save_time = read_clock() - elapsed_seconds, time.monotonic()
    for step in progress.track(range(first_step, config.steps), config.description):
        if (
            checkpoint
            and step % checkpoint.step_multiple == 0
            and time.monotonic() - save_time >= checkpoint.interval_seconds
        ):
            _save_checkpoint(checkpoint, optimizers, step, read_clock() - start_time)
            save_time = time.monotonic()
        losses = compute_losses(step)
        loss_groups: Iterable[Iterable[Tensor]] = (
            [losses] if len(optimizers) == 1 else ([loss] for loss in losses)
        )
        for optimizer, rates, loss_group in zip(optimizers, peak_rates, loss_groups, strict=True):
            for group, peak_rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = peak_rate * config.get_learning_rate_scale(step)
            _update_parameters(optimizer, loss_group, step, config, runtime)
        if after_step:
            after_step(step)
    return read_clock() - start_time


def _update_parameters(
    optimizer: Optimizer, losses: Iterable[Tensor], step: int, config: LoopConfig, runtime: Runtime | None
) -> None:
    """Accumulate the gradients of `losses`, average and clip them, and take one optimizer step."""
    parameters = [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    ]
    optimizer.zero_grad()
    for loss in losses:
        if config.check_finite and not loss.isfinite():
            raise SslwmError(
                f"{config.description} diverged: loss={loss.item()} at step {step}. Lower the learning rate."
            )
        torch.autograd.backward(loss, inputs=parameters)
    if runtime and config.data_parallel:
        runtime.average_gradients(parameters)
    if config.max_grad_norm is not None:
        nn.utils.clip_grad_norm_(parameters, config.max_grad_norm)
    optimizer.step()
    # Gradients take as much memory as the parameters, and a trained model is often deep-copied.
    optimizer.zero_grad()


def _save_checkpoint(
    checkpoint: CheckpointConfig, optimizers: Sequence[Optimizer], step: int, elapsed_seconds: float
) -> None:
    state = {
        "model": checkpoint.module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        "step": step,
        "seconds": elapsed_seconds,
    }
    checkpoint.store.save(checkpoint.name, state)


def _restore_checkpoint(
    checkpoint: CheckpointConfig | None, optimizers: Sequence[Optimizer], runtime: Runtime | None
) -> tuple[int, float]:
    """Load the saved state, if any. Return the index of the next step and the seconds spent so far."""
    if checkpoint is None:
        return 0, 0.0
    store, name = checkpoint.store, checkpoint.name
    state = runtime.run_on_main(lambda: store.load(name)) if runtime else store.load(name)
    if state is None:
        return 0, 0.0
    checkpoint.module.load_state_dict(state["model"])
    for optimizer, optimizer_state in zip(optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(optimizer_state)
    return state["step"], state["seconds"]
