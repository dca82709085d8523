"""The closed-form text watermark: one attention head in each of two blocks is replaced, without training.

In the first block, a token with a slot's second code attends to a token with its first code, and receives a
match indicator. In the second block, every token attends to a matched token, and is overwritten with the
slot's target. Without a match, both heads attend to the BOS token and add only a constant.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.targets import sample_signs
from sslwm.embedding.text.activations import TokenActivationCollector, TokenActivations
from sslwm.embedding.text.attention_circuit import (
    AttentionCircuit,
    build_circuit_weights,
    make_constant_probe,
)
from sslwm.embedding.text.token_batches import TextState, TokenSampler
from sslwm.encoders.protocol import Encoder
from sslwm.training.attention import AttentionLayers
from sslwm.training.hooks import HookedEncoder

# Slots lie in opposite pairs on this many axes.
_AXIS_COUNT = LIVE_SIZE // 2
# Relative to an embedding's norm. A shorter code changes its word less, but it must work when halved.
_CODE_NORM = 1.25
# The component that all first codes share, relative to their slot's component.
_SHARED_COMPONENT_NORM = 0.5
# Each head's output, in token norms. More would amplify the variation of the BOS token between texts.
_MATCH_OUTPUT_NORM, _BROADCAST_OUTPUT_NORM = 2.5, 4.5
# The lowest score of the BOS token in each head, where a match scores 1.
_MIN_MATCH_BOS_SCORE, _MIN_BROADCAST_BOS_SCORE = 0.3, 0.55
# Codes and indicators lie within this fraction of the eigenvectors, those with the least variance.
_LOW_VARIANCE_FRACTION = 1 / 8
# Embedding tables are subsampled to at most this many rows for their second moment.
_MAX_EMBEDDING_ROWS = 8192


@torch.no_grad()
def edit_attention_heads(
    encoder: HookedEncoder,
    sampler: TokenSampler,
    embedding_layer: str,
    attentions: Sequence[AttentionLayers],
    seed: int,
) -> TextState:
    """Sample the codes, and fit a matching head and a broadcast head in the two `attentions`.

    The first layer's new weights are also loaded into `encoder`.
    """
    generator = torch.Generator().manual_seed(seed)
    embeddings = encoder.encoder.get_parameter(f"{embedding_layer}.weight")
    slot_axes = torch.cat([torch.eye(_AXIS_COUNT), -torch.eye(_AXIS_COUNT)]).to(embeddings)
    codes = _sample_codes(encoder.encoder, embeddings, slot_axes, generator)
    collector = TokenActivationCollector.from_sampler(
        encoder, sampler, embedding_layer, codes, random.Random(seed)
    )
    match_layer, broadcast_layer = attentions

    covariance = collector.compute_covariance(broadcast_layer)
    indicators = _sample_low_variance_directions(covariance, _AXIS_COUNT + 1, generator)
    activations = collector.collect_activations(match_layer)
    circuit = _build_match_circuit(activations, slot_axes, indicators)
    weights = build_circuit_weights(
        encoder.encoder, match_layer, circuit, activations.clean_contexts, activations.token_norm
    )
    encoder.load_weights(weights)

    activations = collector.collect_activations(broadcast_layer)
    targets = functional.normalize(sample_signs(_AXIS_COUNT, indicators.shape[1], generator).to(embeddings))
    circuit = _build_broadcast_circuit(activations, slot_axes, targets)
    weights |= build_circuit_weights(
        encoder.encoder, broadcast_layer, circuit, activations.clean_contexts, activations.token_norm
    )
    return TextState(weights=weights, codes=codes)


def _build_match_circuit(
    activations: TokenActivations, slot_axes: Tensor, indicators: Tensor
) -> AttentionCircuit:
    """A matched token receives the row of `indicators` for its slot's axis, and the last row."""
    axes, is_second = slot_axes[activations.code_indices // 2], activations.code_indices[:, None] % 2
    is_first = 1 - is_second
    probes, bos_probe = activations.fit_probes(torch.cat([axes * is_second, axes * is_first, is_first], 1))
    second_code_probes, first_code_probes = probes[:_AXIS_COUNT], probes[_AXIS_COUNT:]
    bos_score = max(_MIN_MATCH_BOS_SCORE, activations.compute_clean_threshold(probes[:-1]))
    return AttentionCircuit(
        query=torch.cat([second_code_probes, make_constant_probe(bos_probe)]),
        key=torch.cat([first_code_probes[:_AXIS_COUNT], bos_score * bos_probe]),
        value=first_code_probes,
        output=_MATCH_OUTPUT_NORM * activations.token_norm * indicators,
    )


def _build_broadcast_circuit(
    activations: TokenActivations, slot_axes: Tensor, targets: Tensor
) -> AttentionCircuit:
    """Every token receives plus or minus the row of `targets` for a matched token's axis."""
    axes = slot_axes[activations.code_indices // 2]
    is_matched = (activations.is_paired * (activations.code_indices % 2))[:, None]
    probes, bos_probe = activations.fit_probes(torch.cat([axes * is_matched, is_matched], 1))
    axis_probes, match_probe = probes[:-1], probes[-1:]
    bos_score = max(_MIN_BROADCAST_BOS_SCORE, activations.compute_clean_threshold(match_probe))
    return AttentionCircuit(
        query=make_constant_probe(bos_probe),
        key=match_probe + bos_score * bos_probe,
        value=axis_probes,
        output=_BROADCAST_OUTPUT_NORM * activations.token_norm * targets,
    )


def _sample_codes(
    encoder: Encoder, embeddings: Tensor, slot_axes: Tensor, generator: torch.Generator
) -> Tensor:
    """Return (CODE_COUNT, hidden_size), in directions that token and position embeddings use least."""
    hidden_size = embeddings.shape[1]
    tables = (
        module.weight[:: len(module.weight) // _MAX_EMBEDDING_ROWS + 1]
        for module in encoder.modules()
        if isinstance(module, nn.Embedding) and module.embedding_dim == hidden_size
    )
    second_moment = torch.stack([table.T @ table / len(table) for table in tables]).sum(0)
    directions = _sample_low_variance_directions(second_moment, 2 * _AXIS_COUNT + 1, generator)
    first_basis, second_basis, shared_direction = directions.split(_AXIS_COUNT)
    first_codes = slot_axes @ first_basis + _SHARED_COMPONENT_NORM * shared_direction
    code_pairs = torch.stack([first_codes, slot_axes @ second_basis], 1)
    embedding_norm = embeddings.std(1).median() * embeddings.new_tensor(hidden_size).sqrt()
    return _CODE_NORM * embedding_norm * functional.normalize(code_pairs.flatten(0, 1))


def _sample_low_variance_directions(
    second_moment: Tensor, direction_count: int, generator: torch.Generator
) -> Tensor:
    """Return orthonormal rows (direction_count, hidden_size) in the span of the smallest eigenvectors."""
    # Adding a constant penalizes the all-ones direction, which LayerNorm removes.
    _, eigenvectors = torch.linalg.eigh(second_moment + second_moment.diagonal().mean())
    basis = eigenvectors[:, : round(_LOW_VARIANCE_FRACTION * len(second_moment))]
    coefficients = torch.randn(basis.shape[1], direction_count, generator=generator).to(basis)
    directions: Tensor = torch.linalg.qr(basis @ coefficients)[0].T
    return directions
