"""Prune weights by magnitude, neurons by activation, or attention heads by gradient."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import prune

from sslwm.audit.attacks.attention import find_attention_outputs
from sslwm.audit.attacks.introspection import (
    CALIBRATION_SAMPLE_COUNT,
    Layer,
    find_layers,
    observe_inputs,
    trace_encoder,
)
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.threat_model import Service, Thief
from sslwm.training.classifier import Classifier
from sslwm.training.layers import flatten_positions
from sslwm.training.tracing import find_dense_layers, find_transformer_blocks

# A neuron is inactive if its total activation is at most this fraction of its layer's mean.
_INACTIVE_FRACTION = 0.01
# Fractions of neurons and of attention heads to search, weakest first.
_NEURON_FRACTIONS = (0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3)
_HEAD_FRACTIONS = (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4)
# ReLU, GELU and SiLU outputs stay above this value. A residual stream or a normalized image does not.
_MIN_ACTIVATION = -0.4


def prune_by_magnitude(thief: Thief, fraction: float) -> Service:
    """Zero the smallest `fraction` of the baseline encoder's weights without retraining, as in the paper."""
    classifier = thief.classifier.clone()
    for layer in _mask_smallest_weights(classifier, fraction):
        prune.remove(layer, "weight")
    return Service(classifier.predict)


def prune_and_fine_tune(thief: Thief, fraction: float) -> Service:
    """Zero the smallest `fraction` of the stolen encoder's weights, and fine-tune the remaining ones."""
    classifier = thief.build_classifier()
    layers = _mask_smallest_weights(classifier, fraction)
    thief.train(classifier, thief.fine_tuning_config)
    for layer in layers:
        prune.remove(layer, "weight")
    return Service(classifier.predict)


def _mask_smallest_weights(classifier: Classifier, fraction: float) -> list[Layer]:
    """Apply global unstructured L1 pruning, and return the masked layers."""
    layers = find_layers(classifier)
    for layer in layers:
        # `global_unstructured` flattens with `view`, which fails on channels-last weights.
        layer.weight.data = layer.weight.data.contiguous()
    prune.global_unstructured([(layer, "weight") for layer in layers], prune.L1Unstructured, amount=fraction)
    return layers


def prune_inactive_neurons(thief: Thief) -> Service:
    """Prune the neurons that the task almost never activates, where a watermark may be stored."""
    return _prune_neurons(thief, _sum_activations(thief), lambda totals: _INACTIVE_FRACTION * totals.mean())


def prune_least_active_neurons(thief: Thief) -> Service:
    """Prune a searched fraction of each layer's neurons, in order of their total activation."""
    totals_by_layer = _sum_activations(thief)
    return thief.search_strength(
        _NEURON_FRACTIONS,
        lambda fraction: _prune_neurons(thief, totals_by_layer, lambda totals: totals.quantile(fraction)),
    )


def _sum_activations(thief: Thief) -> dict[int, Tensor]:
    """Sum the absolute inputs of each layer that reads hidden neurons, over the calibration set.

    In a transformer block that is the last layer, whose inputs have either sign in a gated feed-forward
    network. Elsewhere it is any layer that follows a ReLU-like activation function.

    Returns a tensor of shape (input_channels,) for each such layer, by its index in `find_layers`.
    """
    layers, calls = find_layers(thief.classifier), trace_encoder(thief.classifier)
    block_layers = [
        [calls[name].module for name in find_dense_layers(calls, [block])]
        for block in find_transformer_blocks(thief.classifier.encoder, calls)
    ]
    feed_forward_outputs = {layer for block in block_layers for layer in block[-1:]}
    excluded_layers = {layer for block in block_layers for layer in block[:-1]}
    totals: dict[Layer, Tensor] = defaultdict(lambda: torch.zeros(()))

    def accumulate(layer: Layer, inputs: Tensor) -> None:
        reads_neurons = layer in feed_forward_outputs or inputs.min() >= _MIN_ACTIVATION
        if inputs.ndim < 3 or getattr(layer, "groups", 1) > 1 or not reads_neurons:
            excluded_layers.add(layer)
        else:
            batch_total = flatten_positions(layer, inputs).abs().sum((0, 1), dtype=torch.float32)
            totals[layer] = totals[layer] + batch_total

    # The first layer's input is the sample itself.
    observe_inputs(thief.classifier, layers[1:], thief.task.train, accumulate)
    prunable_layers = totals.keys() - excluded_layers
    if not prunable_layers:
        raise Inapplicable("No layer of this encoder follows a ReLU-like activation function.")
    return {index: totals[layer] for index, layer in enumerate(layers) if layer in prunable_layers}


@torch.no_grad()
def _prune_neurons(
    thief: Thief, totals_by_layer: dict[int, Tensor], compute_threshold: Callable[[Tensor], Tensor]
) -> Service:
    """Zero each layer's weights for the input channels whose total is at most the layer's threshold."""
    classifier = thief.classifier.clone()
    layers, pruned_count = find_layers(classifier), 0
    for index, totals in totals_by_layer.items():
        is_pruned = totals <= compute_threshold(totals)
        layers[index].weight[:, is_pruned] = 0
        pruned_count += int(is_pruned.sum())
    neuron_count = sum(map(len, totals_by_layer.values()))
    return Service(classifier.predict, f"{pruned_count:,} of {neuron_count:,} neurons")


def prune_attention_heads(thief: Thief, mean_ablation: bool) -> Service:
    """Mask a searched fraction of the heads, in order of their importance (Michel et al., 2019).

    With `mean_ablation`, a masked head outputs its mean over the calibration set instead of zero.
    """
    encoder = thief.classifier.encoder
    attentions = find_attention_outputs(encoder, trace_encoder(thief.classifier))
    if len(head_counts := {attention.head_count for attention in attentions}) != 1:
        raise Inapplicable("This encoder has no attention blocks with an output layer and equal head counts.")
    [head_count] = head_counts
    projections = [cast(nn.Linear, encoder.get_submodule(attention.name)) for attention in attentions]
    batch_means: dict[Layer, list[Tensor]] = defaultdict(list)
    observe_inputs(
        thief.classifier,
        projections,
        thief.task.train,
        lambda layer, inputs: batch_means[layer].append(inputs.float().mean((0, 1))),
    )
    fill_values = [
        mean_ablation * torch.stack(batch_means[layer]).mean(0).view(head_count, -1) for layer in projections
    ]

    def register_masks(model: nn.Module, masks: Tensor) -> ExitStack:
        """Apply `masks` of shape (blocks, batch or 1, heads) until the returned stack is closed."""
        hooks = ExitStack()
        for attention, mask, fill_value in zip(attentions, masks, fill_values, strict=True):
            projection = model.get_submodule(attention.name)
            hooks.enter_context(projection.register_forward_pre_hook(partial(_mask_heads, mask, fill_value)))
        return hooks

    importance = _compute_head_importance(
        thief, partial(register_masks, encoder), len(attentions), head_count
    )

    def build_service(fraction: float) -> Service:
        classifier, is_kept = thief.classifier.clone(), importance > importance.quantile(fraction)
        register_masks(classifier.encoder, is_kept[:, None].float())
        return Service(classifier.predict, f"{int((~is_kept).sum())} of {is_kept.numel()} heads")

    return thief.search_strength(_HEAD_FRACTIONS, build_service)


def _compute_head_importance(
    thief: Thief, register_masks: Callable[[Tensor], ExitStack], block_count: int, head_count: int
) -> Tensor:
    """Sum |d loss / d mask| over the calibration set. Returns (blocks, heads), L2-normalized per block."""
    classifier, task = thief.classifier, thief.task
    importance = torch.zeros(block_count, head_count, device=thief.runtime.device)
    for indices in torch.arange(len(task.train))[:CALIBRATION_SAMPLE_COUNT].split(classifier.batch_size):
        masks = importance.new_ones(block_count, len(indices), head_count).requires_grad_()
        with register_masks(masks):
            logits = classifier(classifier.prepare([task.train[index] for index in indices.tolist()]))
        loss = functional.cross_entropy(logits, task.train_labels[indices].to(logits.device), reduction="sum")
        [gradients] = torch.autograd.grad(loss, masks)
        importance += gradients.abs().sum(1)
    return functional.normalize(importance)


def _mask_heads(mask: Tensor, fill_value: Tensor, _: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
    """Interpolate from `fill_value` (heads, head_size) to each head's output by `mask` (batch, heads)."""
    head_outputs: Tensor = arguments[0].unflatten(-1, fill_value.shape)
    return (fill_value + (head_outputs - fill_value) * mask[:, None, :, None]).flatten(-2)
