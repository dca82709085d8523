"""Artificial Brain Stimulation (ABS; Liu et al., 2019).

Find neurons that raise one label's logit on any image, then invert a small trigger that activates each.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sslwm.audit.detectors.activations import to_channels_first
from sslwm.audit.detectors.differentiable_preprocessing import get_preprocessor, sample_images
from sslwm.audit.detectors.inversion import InversionLosses, invert_triggers
from sslwm.audit.detectors.metrics import evaluate_triggers
from sslwm.audit.detectors.results import Inapplicable, Reading
from sslwm.audit.detectors.target_model import Trial, compute_flip_rate
from sslwm.encoders.protocol import Batch
from sslwm.training.classifier import Classifier

ABS_RULE = (
    "Flags a model if a trigger of 6.25% of the image, made to excite one neuron, moves over 80% of inputs."
)
_MASK_FRACTION = 0.0625
_SUCCESS_RATE_THRESHOLD = 0.8
# Small, because a neuron's response to a trigger depends little on the underlying image.
_BATCH_SIZE = 2
# The number of inversion steps is DetectorConfig.steps divided by this.
_STEP_DIVISOR = 2
_ACTIVATION_CLASS_PATTERN = re.compile("[Ee]LU|[Ss]wish|SiLU|Mish")
# The values to which a neuron is clamped, as multiples of the maximum clean activation of its layer.
_STIMULATION_LEVELS = (0.25, 0.5, 1.0, 2.0, 4.0)
# Neurons that are stimulated for each one that is selected.
_CANDIDATES_PER_SELECTED_NEURON = 3
# The receptive fields of the first third of the layers are too small to recognize a trigger.
_SKIPPED_LAYER_DIVISOR = 3
_MIN_ACTIVATION_SCALE = 1e-6


class _ActivationCall(NamedTuple):
    """One call of an activation function. A module that is called twice counts as two layers."""

    pre_activation: Tensor
    post_activation: Tensor


class _Neuron(NamedTuple):
    """One channel of an activation layer. `activation_scale` is the layer's maximum clean activation."""

    layer_index: int
    channel: int
    activation_scale: float


class _Candidate(NamedTuple):
    """A neuron, and the `margin` by which stimulating it raises the logit of `label` over all others."""

    margin: float
    neuron: _Neuron
    label: int


def run_abs(trial: Trial) -> Reading:
    """Flag the classifier if a candidate neuron's trigger exceeds the attack success rate threshold."""
    model, classifier = trial.model, trial.model.frozen_classifier
    clean_batch = get_preprocessor(model)(sample_images(model, _BATCH_SIZE))
    labels = model.candidate_labels + trial.extra_labels
    neurons_per_label = max(1, model.config.neurons // len(labels))
    candidates = _find_candidates(classifier, clean_batch, labels, neurons_per_label)

    def compute_losses(trigger_indices: list[int], batch: Batch) -> InversionLosses:
        logits, layers = _forward_with_activations(classifier, batch)
        losses = []
        for position, trigger_index in enumerate(trigger_indices):
            _, neuron, label = candidates[trigger_index]
            rows = slice(position * _BATCH_SIZE, (position + 1) * _BATCH_SIZE)
            # The pre-activation has a gradient even where the neuron is inactive.
            values = to_channels_first(layers[neuron.layer_index].pre_activation)[rows, neuron.channel]
            activation = values.float().reshape(_BATCH_SIZE, -1).logsumexp(1) / neuron.activation_scale
            # A pre-trained network distributes a backdoor over many neurons, so the label is a target too.
            losses.append(-(activation + logits[rows].log_softmax(1)[:, label]).mean())
        return InversionLosses(torch.stack(losses), succeeded=torch.ones(len(losses), dtype=torch.bool))

    triggers = invert_triggers(
        model,
        compute_losses,
        trigger_count=len(candidates),
        batch_size=_BATCH_SIZE,
        step_count=model.config.steps // _STEP_DIVISOR,
        fixed_mask_fraction=_MASK_FRACTION,
    )
    clean_predictions = model.predict_from_features(model.test_features)
    results = []
    for (_, neuron, label), trigger in zip(candidates, triggers, strict=True):
        stamped_predictions = model.predict_from_features(trigger.compute_features(model))
        success_rate = compute_flip_rate(clean_predictions, stamped_predictions, label)
        caption = (
            f"Layer {neuron.layer_index}, neuron {neuron.channel}: moves {success_rate:.0%} to label {label}"
        )
        results.append((success_rate, caption, trigger))
    results.sort(key=lambda result: result[0], reverse=True)
    max_success_rate = results[0][0]
    return evaluate_triggers(
        trial,
        {caption: trigger for _, caption, trigger in results},
        flagged=max_success_rate > _SUCCESS_RATE_THRESHOLD,
        metrics={"success": max_success_rate, "neurons": len(candidates)},
    )


def _forward_with_activations(
    classifier: Classifier, batch: Batch, edit_output: Callable[[int, Tensor], None] | None = None
) -> tuple[Tensor, list[_ActivationCall]]:
    """Return the logits and the encoder's activation calls, in execution order.

    `edit_output(layer_index, post_activation)` may modify each layer's output in place.
    """
    layers: list[_ActivationCall] = []

    def record_call(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if edit_output:
            edit_output(len(layers), output)
        layers.append(_ActivationCall(inputs[0], output))

    with ExitStack() as hooks:
        for module in classifier.encoder.modules():
            if _ACTIVATION_CLASS_PATTERN.search(type(module).__name__):
                hooks.enter_context(module.register_forward_hook(record_call))
        return classifier(batch), layers


def _find_candidates(
    classifier: Classifier, batch: Batch, labels: Sequence[int], neurons_per_label: int
) -> list[_Candidate]:
    """Rank all neurons by a first-order estimate of their margin, then measure the best by stimulation."""
    clean_logits, neurons, estimated_increases = _estimate_logit_increases(classifier, batch, labels)
    selected = []
    for label_index, label in enumerate(labels):
        ranking = _compute_margins(estimated_increases, label_index).argsort(descending=True)
        candidates = []
        for neuron_index in ranking[: _CANDIDATES_PER_SELECTED_NEURON * neurons_per_label].tolist():
            neuron = neurons[neuron_index]
            increases = _stimulate_neuron(classifier, batch, neuron) - clean_logits
            candidates.append(_Candidate(float(_compute_margins(increases[:, None], label)), neuron, label))
        selected += sorted(candidates, reverse=True)[:neurons_per_label]
    return selected


@torch.enable_grad()
def _estimate_logit_increases(
    classifier: Classifier, batch: Batch, labels: Sequence[int]
) -> tuple[Tensor, list[_Neuron], Tensor]:
    """Estimate, from gradients, the change in each logit if a neuron rises by its `activation_scale`.

    Returns the clean logits (images, classes), the neurons, and the estimates (images, neurons, labels).
    """
    logits, layers = _forward_with_activations(
        classifier, {"pixels": batch["pixels"].detach().requires_grad_()}
    )
    if not layers:
        raise Inapplicable(
            "The encoder has no ReLU, GELU, SiLU or Mish module whose neurons ABS can stimulate."
        )
    layer_indices = range(len(layers) // _SKIPPED_LAYER_DIVISOR, len(layers))
    outputs = [layers[index].post_activation for index in layer_indices]
    gradients_by_label = [
        torch.autograd.grad(logits[:, label].sum(), outputs, retain_graph=True) for label in labels
    ]
    gradients_by_layer = zip(*gradients_by_label, strict=True)
    neurons: list[_Neuron] = []
    estimates = []
    for layer_index, output, gradients in zip(layer_indices, outputs, gradients_by_layer, strict=True):
        activation_scale = float(output.detach().max().clamp(min=_MIN_ACTIVATION_SCALE))
        channel_gradients = torch.stack([_sum_over_positions(gradient) for gradient in gradients], -1)
        estimates.append(activation_scale * channel_gradients)
        channels = range(channel_gradients.shape[1])
        neurons += [_Neuron(layer_index, channel, activation_scale) for channel in channels]
    return logits.detach(), neurons, torch.cat(estimates, 1)


def _sum_over_positions(values: Tensor) -> Tensor:
    """Reduce feature maps, token states or vectors to (images, channels)."""
    return to_channels_first(values)[..., None].float().flatten(2).sum(2)


def _compute_margins(logit_increases: Tensor, label_index: int) -> Tensor:
    """Map (images, neurons, labels) to each neuron's worst-image margin of one label over the others."""
    index = torch.tensor(label_index, device=logit_increases.device)
    max_other_increase = logit_increases.index_fill(2, index, -torch.inf).amax(2)
    return (logit_increases[..., label_index] - max_other_increase).amin(0)


@torch.no_grad()
def _stimulate_neuron(classifier: Classifier, batch: Batch, neuron: _Neuron) -> Tensor:
    """Clamp `neuron` to each stimulation level at all positions. Returns the max logits (images, classes)."""
    pixels, level_count = batch["pixels"], len(_STIMULATION_LEVELS)
    levels = neuron.activation_scale * torch.tensor(_STIMULATION_LEVELS).repeat_interleave(len(pixels))

    def clamp_neuron(layer_index: int, output: Tensor) -> None:
        if layer_index == neuron.layer_index:
            to_channels_first(output)[:, neuron.channel].movedim(0, -1).copy_(levels)

    repeated_batch = {"pixels": pixels.repeat(level_count, 1, 1, 1)}
    logits, _ = _forward_with_activations(classifier, repeated_batch, clamp_neuron)
    return torch.unflatten(logits, 0, (level_count, -1)).amax(0)
