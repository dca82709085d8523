"""Locating the attention projections of a transformer block."""

from dataclasses import dataclass

from sslwm.encoders.protocol import Encoder
from sslwm.training.tracing import ModuleCalls, find_dense_layers

_PROJECTION_COUNT = 4


@dataclass(frozen=True)
class AttentionLayers:
    """The module names of a block's four attention projections, and its number of heads."""

    query: str
    key: str
    value: str
    output: str
    head_count: int

    @property
    def names(self) -> list[str]:
        return [self.query, self.key, self.value, self.output]


def find_attention(encoder: Encoder, calls: ModuleCalls, block: str) -> AttentionLayers | None:
    """Return `block`'s projections, or None unless it starts with four square layers with biases (BERT)."""
    projections = [
        name
        for name in find_dense_layers(calls, [block])[:_PROJECTION_COUNT]
        if calls[name].input_shape == calls[name].output_shape == calls[block].output_shape
        and calls[name].module.bias is not None
    ]
    configs = (getattr(module, "config", None) for module in encoder.modules())
    head_count = next(
        filter(None, (getattr(config, "num_attention_heads", None) for config in configs)), None
    )
    if len(projections) < _PROJECTION_COUNT or not head_count:
        return None
    query, key, value, output = projections
    return AttentionLayers(query, key, value, output, head_count)
