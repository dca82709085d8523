"""Replacing the least salient head of an attention layer with a hand-specified circuit."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sslwm.embedding.obs_pruning import PruningResult, prune_channels_obs
from sslwm.encoders.protocol import Encoder
from sslwm.training.attention import AttentionLayers
from sslwm.training.hooks import Weights
from sslwm.training.layers import SecondMoment

# The attention logit of a full match. It saturates the softmax on clean texts, so that fine-tuning sends no
# gradient to the queries and keys.
_MATCH_LOGIT = 150
# A head with zero output would be pruned first, so it outputs part of the layer's bias, in token norms.
_CONSTANT_OUTPUT_NORM = 0.15
# A head is constant if its output varies between tokens by less than this fraction of the heads' mean.
_CONSTANT_HEAD_TOLERANCE = 1e-3
_MOMENT_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class AttentionCircuit:
    """What a head computes, as affine probes of shape (signals, hidden_size + 1) with the bias last.

    Attributes:
        query: The attention score is the dot product of these signals and the key's.
        key: As many signals as `query`.
        value: The signals that attention copies.
        output: Shape (value signals, hidden_size). Row i is added to a token that receives value signal i.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


def make_constant_probe(like: Tensor) -> Tensor:
    """Return one probe, as wide as those in `like`, that outputs 1 for every token."""
    return functional.pad(like.new_ones(1, 1), (like.shape[1] - 1, 0))


def build_circuit_weights(
    encoder: Encoder,
    attention: AttentionLayers,
    circuit: AttentionCircuit,
    clean_contexts: Tensor,
    token_norm: float,
) -> Weights:
    """Prune one head of `attention`, and return the projections in which that head computes `circuit`.

    Args:
        encoder: Supplies the current tensors, and is not modified.
        attention: The layer to edit.
        circuit: The new head's function.
        clean_contexts: Shape (tokens, hidden_size). The output projection's inputs, in sequence order.
        token_norm: The typical norm of a centered hidden state.
    """
    names = [f"{layer}.{field}" for layer in attention.names for field in ("weight", "bias")]
    changed = {name: encoder.get_parameter(name).clone() for name in names}
    mean_context = clean_contexts.mean(0)
    head_size = len(mean_context) // attention.head_count
    [head_index], output_weight = _prune_head(encoder, attention, clean_contexts, head_size)
    span = slice(head_index * head_size, (head_index + 1) * head_size)

    def write_probes(layer: str, probes: Tensor, scale: Tensor) -> Tensor:
        """Repeat `probes` cyclically over the head's dimensions. Return each dimension's probe index."""
        probe_indices = torch.arange(head_size, device=probes.device) % len(probes)
        scaled = (scale[:, None] * probes)[probe_indices]
        changed[f"{layer}.weight"][span], changed[f"{layer}.bias"][span] = scaled[:, :-1], scaled[:, -1]
        return probe_indices

    def match_weight_std(layer: str, probes: Tensor) -> Tensor:
        """Return scales that give `probes` the layer's weight std, so pruning and noise treat them alike."""
        return changed[f"{layer}.weight"].std() / probes[:, :-1].std(1)

    key_scale = match_weight_std(attention.key, circuit.key)
    key_repeats = write_probes(attention.key, circuit.key, key_scale).bincount()
    write_probes(
        attention.query, circuit.query, _MATCH_LOGIT * math.sqrt(head_size) / (key_scale * key_repeats)
    )

    mean_output = changed[f"{attention.output}.weight"] @ mean_context
    constant_output = _CONSTANT_OUTPUT_NORM * token_norm * functional.normalize(mean_output, dim=0)
    value_scale = torch.cat([match_weight_std(attention.value, circuit.value), mean_context.new_ones(1)])
    value_probes = torch.cat([circuit.value, make_constant_probe(circuit.value)])
    value_indices = write_probes(attention.value, value_probes, value_scale)
    outputs = torch.cat([circuit.output, constant_output[None]])
    outputs = outputs / (value_scale * value_indices.bincount())[:, None]
    changed[f"{attention.output}.bias"] += mean_output - output_weight @ mean_context - constant_output
    output_weight[:, span] = outputs[value_indices].T
    return changed | {f"{attention.output}.weight": output_weight}


def _prune_head(
    encoder: Encoder, attention: AttentionLayers, clean_contexts: Tensor, head_size: int
) -> PruningResult:
    """Prune the least salient head. Constant heads are excluded, because they may hold an earlier mark."""
    projection = encoder.get_submodule(attention.output)
    second_moment = SecondMoment(projection)
    for chunk in (clean_contexts - clean_contexts.mean(0)).split(_MOMENT_CHUNK_SIZE):
        second_moment.update(chunk[None])
    variation = clean_contexts.diff(dim=0).unflatten(1, (-1, head_size)).norm(dim=2).median(0).values
    constant_heads = (variation < _CONSTANT_HEAD_TOLERANCE * variation.mean()).nonzero()[:, 0].tolist()
    return prune_channels_obs(projection, second_moment, 1, group_size=head_size, excluded=constant_heads)
