"""Running an encoder, or its first layers, with temporary hooks and optionally perturbed weights."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sslwm.encoders.protocol import Batch, Encoder, Outputs, get_first_tensor
from sslwm.training.runtime import Runtime

# Tensors by state-dict name.
type Weights = dict[str, Tensor]
# By module name. A hook receives the module's first input, and may return a replacement.
type PreHooks = Mapping[str, Callable[[Tensor], Tensor | None]]
# By module name. A hook receives the module's first input and its output, and may return a new output.
type ForwardHooks = Mapping[str, Callable[[Tensor, Any], Tensor | None]]

# What models raise for an input size that they do not support.
INPUT_SIZE_ERRORS = (RuntimeError, AssertionError, ValueError)
# Weight noise is a slice of one buffer, at one of this many offsets. Fresh noise would cost more than a step.
_NOISE_OFFSET_COUNT = 2**16
# The weight of the batch variance when a perturbed model's BatchNorm is refitted.
_VARIANCE_MOMENTUM = 0.95


class _EarlyExit(Exception):
    """Ends a forward pass whose later layers are not needed."""


class HookedEncoder:
    """Runs `encoder` in the runtime's precision. Hooks and substituted weights last for one call.

    Args:
        encoder: A frozen encoder.
        runtime: The device and precision.
        dense_layers: The layers whose weights are cached in `runtime.dtype` and can be perturbed.
    """

    def __init__(self, encoder: Encoder, runtime: Runtime, dense_layers: Sequence[str]) -> None:
        self.encoder, self.runtime = encoder, runtime
        self.modules = dict(encoder.named_modules())
        self.batch_norms = {
            name: module for name, module in self.modules.items() if isinstance(module, nn.BatchNorm2d)
        }
        # Autocast would cast frozen weights again on every call.
        self._cast_weights = {
            f"{name}.weight": _cast_weight(encoder.get_parameter(f"{name}.weight"), runtime.dtype)
            for name in dense_layers
        }
        self._weight_stds = {name: float(weight.std()) for name, weight in self._cast_weights.items()}

    def load_weights(self, weights: Weights) -> None:
        """Overwrite the encoder's tensors permanently."""
        self.encoder.load_state_dict(weights, strict=False)
        for name in weights.keys() & self._cast_weights.keys():
            self._cast_weights[name].copy_(weights[name])

    def run(
        self,
        batch: Batch,
        *,
        pre_hooks: PreHooks | None = None,
        forward_hooks: ForwardHooks | None = None,
        until: str | None = None,
        weights: Weights | None = None,
    ) -> Outputs:
        """Return the encoder's outputs in float32, computed with `weights` if given.

        With `until`, the pass stops after that module, whose output is returned under the name "states".
        """
        outputs: Outputs = {}

        def exit_early(_module: nn.Module, _inputs: Any, result: Any) -> None:
            if (states := get_first_tensor(result)) is not None:
                outputs["states"] = states
            raise _EarlyExit

        with ExitStack() as handles, suppress(_EarlyExit), self.runtime.autocast():
            for name, pre_hook in (pre_hooks or {}).items():
                module = self.modules[name]
                handles.enter_context(module.register_forward_pre_hook(partial(_call_pre_hook, pre_hook)))
            for name, hook in (forward_hooks or {}).items():
                module = self.modules[name]
                handles.enter_context(module.register_forward_hook(partial(_call_forward_hook, hook)))
            if until:
                handles.enter_context(self.modules[until].register_forward_hook(exit_early))
            outputs |= functional_call(
                self.encoder, weights or self._cast_weights, (batch,), tie_weights=False
            )
        return {name: output.float() for name, output in outputs.items()}

    @torch.no_grad()
    def capture_inputs(
        self,
        names: Sequence[str],
        batch: Batch,
        pre_hooks: PreHooks | None = None,
        weights: Weights | None = None,
    ) -> list[Tensor]:
        """Return the input of each module in `names`, given in execution order, for a batch of images."""
        captured: dict[str, list[Tensor]] = {name: [] for name in names}

        def capture(name: str, inputs: Tensor) -> None:
            captured[name].append(inputs)
            if name == names[-1]:
                raise _EarlyExit

        hooks: PreHooks = {**(pre_hooks or {}), **{name: partial(capture, name) for name in names}}
        # A caller's hook may need the whole batch, for example to refit BatchNorm.
        for pixels in [batch["pixels"]] if pre_hooks else batch["pixels"].split(self.runtime.batch_size):
            self.run({"pixels": pixels}, pre_hooks=hooks, weights=weights)
        return [torch.cat(chunks) for chunks in captured.values()]

    @torch.no_grad()
    def perturb_weights(
        self, max_noise: float, rng: random.Random, run_clean: Callable[[PreHooks, Weights], object]
    ) -> Weights:
        """Return weights that simulate fine-tuning: Gaussian noise, and refitted BatchNorm statistics.

        Args:
            max_noise: The noise std, relative to each layer's weight std, is uniform in [0, max_noise).
            rng: The source of randomness.
            run_clean: Runs a clean batch with the given hooks and weights. It is called only with BatchNorm.
        """
        relative_std = max_noise * rng.random()
        weights = {}
        for name, weight in self._cast_weights.items():
            offset = rng.randrange(_NOISE_OFFSET_COUNT)
            noise = self._noise[offset : offset + weight.numel()].as_strided(weight.shape, weight.stride())
            weights[name] = torch.add(weight, noise, alpha=relative_std * self._weight_stds[name])

        def refit_statistics(name: str, inputs: Tensor) -> None:
            variance, mean = torch.var_mean(inputs.float(), (0, 2, 3))
            weights[f"{name}.running_mean"].copy_(mean)
            weights[f"{name}.running_var"].lerp_(variance, _VARIANCE_MOMENTUM)

        for name, batch_norm in self.batch_norms.items():
            weights |= {f"{name}.{field}": buffer.clone() for field, buffer in batch_norm.named_buffers()}
        if self.batch_norms:
            run_clean({name: partial(refit_statistics, name) for name in self.batch_norms}, weights)
        return weights

    @cached_property
    def _noise(self) -> Tensor:
        length = max(weight.numel() for weight in self._cast_weights.values()) + _NOISE_OFFSET_COUNT
        noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
        return noise.to(self.runtime.device, self.runtime.dtype)


def _cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    weight = weight.to(dtype)
    return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def _call_pre_hook(
    hook: Callable[[Tensor], Tensor | None], _module: nn.Module, inputs: tuple[Any, ...]
) -> Any:
    replacement = hook(inputs[0])
    return None if replacement is None else (replacement, *inputs[1:])


def _call_forward_hook(
    hook: Callable[[Tensor, Any], Tensor | None], _module: nn.Module, inputs: Any, result: Any
) -> Any:
    return hook(inputs[0], result)
