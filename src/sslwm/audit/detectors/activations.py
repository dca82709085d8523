"""Capture the feature maps or token states near an encoder's output, independently of its architecture."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.detectors.target_model import TargetModel, Trial
from sslwm.encoders.protocol import get_first_tensor
from sslwm.training.tracing import find_transformer_blocks, trace_calls

# Smaller feature maps do not count as a convolutional stage.
_MIN_STAGE_RESOLUTION = 4
# In a smaller feature map, every position's receptive field covers the whole image.
_MIN_SALIENCY_RESOLUTION = 7
# Wider activations are subsampled with a constant stride.
_MAX_CHANNELS = 128


class HookModules(NamedTuple):
    """The modules whose outputs the detectors read.

    Attributes:
        penultimate: Outputs the input of the last convolutional stage or transformer block.
        saliency: Outputs the last feature map whose resolution is sufficient for Grad-CAM.
    """

    penultimate: nn.Module
    saliency: nn.Module


class Activations(NamedTuple):
    """The penultimate activations (samples, channels, positions) and the predicted labels (samples,)."""

    values: Tensor
    predictions: Tensor


class TrialActivations(NamedTuple):
    reference: Activations
    clean: Activations
    stamped: Activations


def to_channels_first(values: Tensor) -> Tensor:
    """Return a (batch, channels, ...) view of feature maps or token states.

    Feature maps are assumed square, which distinguishes NCHW from NHWC.
    """
    return values if values.ndim == 4 and values.shape[2] == values.shape[3] else values.movedim(-1, 1)


def get_hook_modules(model: TargetModel) -> HookModules:
    """Return the cached hook modules of `model.frozen_classifier`, or raise `Inapplicable`."""
    return model.get_or_compute(_find_hook_modules)


def get_trial_activations(trial: Trial) -> TrialActivations:
    """Return the cached activations of the reference, clean test and stamped test samples."""
    return trial.model.get_or_compute(_collect_trial_activations, trial)


@contextmanager
def capture_outputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the main output of each call of `module`. Each output is set to require gradients."""
    outputs: list[Tensor] = []

    def record_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if (tensor := get_first_tensor(output)) is not None:
            outputs.append(tensor.requires_grad_())

    with module.register_forward_hook(record_output):
        yield outputs


def _find_hook_modules(model: TargetModel) -> HookModules:
    classifier = model.frozen_classifier
    with model.runtime.autocast():
        calls = trace_calls(classifier.encoder, classifier.prepare(model.test_set.samples[:1]))
    if len(blocks := find_transformer_blocks(classifier.encoder, calls)) >= 2:
        penultimate_block = calls[blocks[-2]].module
        return HookModules(penultimate=penultimate_block, saliency=penultimate_block)

    # A stage ends with the last module whose output has the shape of the stage's last convolution.
    shape_by_resolution = {
        call.output_shape[2]: call.output_shape
        for call in calls.values()
        if isinstance(call.module, nn.Conv2d)
    }
    last_module_by_shape = {call.output_shape: call.module for call in calls.values()}
    stage_outputs = {
        resolution: last_module_by_shape[shape]
        for resolution, shape in shape_by_resolution.items()
        if resolution >= _MIN_STAGE_RESOLUTION
    }
    if not stage_outputs:
        raise Inapplicable("The encoder has neither convolutional stages nor a stack of transformer blocks.")
    saliency_resolution = min(
        (resolution for resolution in stage_outputs if resolution >= _MIN_SALIENCY_RESOLUTION),
        default=max(stage_outputs),
    )
    last_two_stages = list(stage_outputs.values())[-2:]
    return HookModules(penultimate=last_two_stages[0], saliency=stage_outputs[saliency_resolution])


def _collect_trial_activations(model: TargetModel, trial: Trial) -> TrialActivations:
    return TrialActivations(
        reference=collect_activations(model, model.reference_set.samples),
        clean=collect_activations(model, model.test_set.samples),
        stamped=collect_activations(model, trial.stamped_samples),
    )


@torch.no_grad()
def collect_activations(model: TargetModel, samples: Sequence[Any]) -> Activations:
    """Return the penultimate activations of `samples`. A text has one position: its summary token."""
    classifier, module = model.frozen_classifier, get_hook_modules(model).penultimate
    is_causal = any(getattr(layer, "is_causal", False) for layer in module.modules())
    values, predictions = [], []
    for batch_samples in batched(samples, classifier.batch_size, strict=False):
        batch = classifier.prepare(list(batch_samples))
        with capture_outputs(module) as outputs:
            predictions.append(classifier(batch).argmax(1))
        activations = to_channels_first(outputs[-1].detach()).flatten(2)
        if model.task.modality == "text":
            # Statistics over all tokens would dilute a one-word trigger.
            token_indices = _find_summary_tokens(batch["attention_mask"], is_causal)
            activations = activations.take_along_dim(token_indices[:, None, None], 2)
        channel_stride = math.ceil(activations.shape[1] / _MAX_CHANNELS)
        values.append(activations[:, ::channel_stride].to("cpu", torch.float32, copy=True))
    return Activations(torch.cat(values), torch.cat(predictions).cpu())


def _find_summary_tokens(attention_mask: Tensor, is_causal: bool) -> Tensor:
    """Return (batch,): the index of each text's first token, or of its last if only that sees all others."""
    return (attention_mask.cumsum(1) if is_causal else attention_mask).argmax(1)
