"""Finding an encoder's layers by tracing one forward pass, so that no code depends on an architecture."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from sslwm.encoders.protocol import Batch, Encoder, get_first_tensor


class ModuleCall(NamedTuple):
    """An executed module, with the shapes of its first input and output tensors."""

    module: nn.Module
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


# By module name, in the order in which the calls finished.
type ModuleCalls = dict[str, ModuleCall]


def trace_calls(encoder: Encoder, batch: Batch) -> ModuleCalls:
    """Run `batch` through `encoder`, and return the last call of every module that executed."""
    calls: ModuleCalls = {}

    def record_call(name: str, module: nn.Module, inputs: Any, result: Any) -> None:
        input_shape, output_shape = (
            () if tensor is None else tuple(tensor.shape)
            for tensor in map(get_first_tensor, (inputs, result))
        )
        calls[name] = ModuleCall(module, input_shape, output_shape)

    with ExitStack() as handles, torch.no_grad():
        for name, module in encoder.named_modules():
            handles.enter_context(module.register_forward_hook(partial(record_call, name)))
        encoder(batch)
    return calls


def find_dense_layers(calls: ModuleCalls, inside: list[str] | None = None) -> list[str]:
    """Return the executed linear layers and ungrouped convolutions, optionally only `inside` some modules."""
    prefixes = "" if inside is None else tuple(f"{name}." for name in inside)
    return [
        name
        for name, (module, _, _) in calls.items()
        if isinstance(module, nn.Linear | nn.Conv2d) and getattr(module, "groups", 1) == 1
        if name.startswith(prefixes)
    ]


def find_transformer_blocks(encoder: Encoder, calls: ModuleCalls) -> list[str]:
    """Return the stack of identical (batch, tokens, width) blocks that has most dense layers, or []."""
    for name, module in encoder.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            blocks = [f"{name}.{child}" for child, _ in module.named_children()]
            signatures = {
                (type(calls[block].module), calls[block].output_shape) for block in blocks if block in calls
            }
            has_most_layers = 2 * len(find_dense_layers(calls, blocks)) > len(find_dense_layers(calls))
            if len(signatures) == 1 and len(signatures.pop()[1]) == 3 and has_most_layers:
                return blocks
    return []
