"""Find the output projection of each transformer block's attention, from a trace.

Only the nesting and the call order of modules are used, so fused query, key and value projections, grouped
key-value heads and missing biases need no special case.
"""

from typing import NamedTuple

from torch import nn

from sslwm.encoders.protocol import Encoder
from sslwm.training.tracing import ModuleCalls, find_dense_layers, find_transformer_blocks

# The names that transformers and timm give the number of query heads, on a module or its config.
_HEAD_COUNT_ATTRIBUTES = ("num_heads", "n_heads", "num_attention_heads")


class AttentionOutput(NamedTuple):
    """The module `name` of a linear layer whose input is the concatenation of `head_count` heads."""

    name: str
    head_count: int


def find_attention_outputs(encoder: Encoder, calls: ModuleCalls) -> list[AttentionOutput]:
    """Return the output projection of each block whose attention calls it as a module."""
    blocks = find_transformer_blocks(encoder, calls)
    return [output for block in blocks if (output := _find_attention_output(encoder, calls, block))]


def _find_attention_output(encoder: Encoder, calls: ModuleCalls, block: str) -> AttentionOutput | None:
    """The attention sublayer is the outermost module with the block's first linear layer but not its last."""
    if not (layers := find_dense_layers(calls, [block])):
        return None
    path = layers[0].split(".")
    for depth in range(block.count(".") + 2, len(path)):
        sublayer = ".".join(path[:depth])
        projections = find_dense_layers(calls, [sublayer])
        if layers[-1] not in projections:
            head_count = _find_head_count(encoder.get_submodule(sublayer))
            return AttentionOutput(projections[-1], head_count) if head_count else None
    return None


def _find_head_count(attention: nn.Module) -> int | None:
    owners = (owner for module in attention.modules() for owner in (module, getattr(module, "config", None)))
    values = (getattr(owner, name, None) for owner in owners for name in _HEAD_COUNT_ATTRIBUTES)
    return next((value for value in values if isinstance(value, int)), None)
