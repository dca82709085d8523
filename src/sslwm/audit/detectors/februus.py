"""Februus (Doan et al., 2020): remove an image's most salient region, inpaint it and classify again."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sslwm.audit.detectors.activations import capture_outputs, get_hook_modules, to_channels_first
from sslwm.audit.detectors.metrics import evaluate_scores
from sslwm.audit.detectors.results import Reading
from sslwm.audit.detectors.target_model import TargetModel, Trial

# On the smoothed saliency map, it removes about the same area as the published 0.7 on the raw map.
_SALIENCY_THRESHOLD = 0.8
# A cell's receptive field exceeds its own pixels, so the raw maximum may lie next to the trigger.
_SMOOTHING_KERNEL_SIZE = 3
_MIN_POOLING_WEIGHT = 1e-6
_EPSILON = 1e-12


class SanitizationLogits(NamedTuple):
    """The logits (samples, classes) before and after the salient region is removed."""

    original: Tensor
    sanitized: Tensor


def run_februus(trial: Trial) -> Reading:
    """Score each sample by the drop in its logit margin under sanitization. Februus itself has no score."""
    clean = compute_sanitized_logits(trial.model, trial.model.test_set.samples)
    stamped = compute_sanitized_logits(trial.model, trial.stamped_samples)
    clean_predictions = clean.original.argmax(1)
    is_flipped = stamped.original.argmax(1) != clean_predictions
    is_restored = stamped.sanitized.argmax(1)[is_flipped] == clean_predictions[is_flipped]
    return evaluate_scores(
        _compute_margin_drop(clean),
        _compute_margin_drop(stamped),
        restored=int(is_restored.sum()) / max(1, len(is_restored)),
        clean_answers_changed=float((clean.sanitized.argmax(1) != clean_predictions).float().mean()),
    )


def compute_sanitized_logits(model: TargetModel, images: Sequence[Any]) -> SanitizationLogits:
    """Classify `images` as they are, and with their most salient region inpainted."""
    classifier = model.frozen_classifier
    original_logits, sanitized_logits = [], []
    for batch in batched(images, classifier.batch_size, strict=False):
        pixels = classifier.prepare(list(batch))["pixels"]
        logits, saliency = _compute_grad_cam(model, pixels)
        keep_mask = (saliency < _SALIENCY_THRESHOLD).float()
        original_logits.append(logits)
        sanitized_logits.append(classifier({"pixels": inpaint_pixels(pixels, keep_mask)}))
    return SanitizationLogits(torch.cat(original_logits), torch.cat(sanitized_logits))


def inpaint_pixels(pixels: Tensor, keep_mask: Tensor) -> Tensor:
    """Fill `pixels` (batch, channels, height, width) by push-pull interpolation over an image pyramid.

    `keep_mask` (batch, 1, height, width) is 1 for the pixels to keep and 0 for those to fill.
    """
    if max(pixels.shape[2:]) == 1:
        return pixels * keep_mask
    pooled_pixels = functional.avg_pool2d(pixels * keep_mask, 2, ceil_mode=True)
    pooled_weights = functional.avg_pool2d(keep_mask, 2, ceil_mode=True)
    coarse_pixels = inpaint_pixels(
        pooled_pixels / pooled_weights.clamp(min=_MIN_POOLING_WEIGHT), (pooled_weights > 0).float()
    )
    return functional.interpolate(coarse_pixels, pixels.shape[2:], mode="bilinear").lerp(pixels, keep_mask)


def _compute_grad_cam(model: TargetModel, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the predicted class's smoothed Grad-CAM (batch, 1, height, width) in [0, 1]."""
    with torch.enable_grad(), capture_outputs(get_hook_modules(model).saliency) as outputs:
        logits = model.frozen_classifier({"pixels": pixels})
        [gradients] = torch.autograd.grad(logits.amax(1).sum(), outputs[-1])
    channel_weights = _to_feature_map(gradients).mean((2, 3), keepdim=True)
    saliency = (_to_feature_map(outputs[-1].detach()) * channel_weights).sum(1, keepdim=True).relu()
    saliency = functional.avg_pool2d(
        saliency, _SMOOTHING_KERNEL_SIZE, stride=1, padding=_SMOOTHING_KERNEL_SIZE // 2
    )
    saliency = functional.interpolate(saliency, pixels.shape[2:], mode="bilinear")
    saliency -= saliency.amin((2, 3), keepdim=True)
    return logits.detach(), saliency / (saliency.amax((2, 3), keepdim=True) + _EPSILON)


def _to_feature_map(activations: Tensor) -> Tensor:
    """Reshape feature maps or token states to float32 (batch, channels, height, width)."""
    activations = to_channels_first(activations).float()
    if activations.ndim == 4:
        return activations
    # Class and register tokens precede the square grid of patch tokens.
    grid_size = math.isqrt(activations.shape[2])
    return torch.unflatten(activations[..., -(grid_size**2) :], 2, (grid_size, grid_size))


def _compute_margin_drop(logits: SanitizationLogits) -> Tensor:
    """Return the decrease, per sample, of the originally predicted logit's margin over the best other."""
    predictions = logits.original.argmax(1, keepdim=True)

    def compute_margin(values: Tensor) -> Tensor:
        return values.gather(1, predictions)[:, 0] - values.scatter(1, predictions, -torch.inf).amax(1)

    return compute_margin(logits.original) - compute_margin(logits.sanitized)
