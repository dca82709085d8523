"""Trigger inversion: optimize a mask and a pattern that have a given effect on any image."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

from sslwm.audit.detectors.differentiable_preprocessing import (
    convert_to_image,
    get_preprocessor,
    sample_images,
)
from sslwm.audit.detectors.target_model import TargetModel
from sslwm.encoders.protocol import Batch
from sslwm.training.loop import LoopConfig, run_training_loop

# The height and width of a trigger in cells, for any image size.
TRIGGER_RESOLUTION = 32
_MAX_EVALUATION_IMAGES = 48

_MASK_LEARNING_RATE, _PATTERN_LEARNING_RATE = 0.8, 0.25
_ADAM_BETAS = (0.5, 0.9)
# Far below Adam's default, because the gradients of saturated mask cells are tiny.
_ADAM_EPSILON = 1e-20
_DECAY_FRACTION = 1 / 3

_INITIAL_MASK_FRACTION, _MAX_MASK_FRACTION = 0.15, 0.5
# The change in a mask's log size at the first and at the last step.
_INITIAL_LOG_SIZE_STEP, _FINAL_LOG_SIZE_STEP = 0.2, 0.02

# Beyond this magnitude, a float32 sigmoid underflows.
_MAX_LOGIT = 80
_BISECTION_STEPS = 16
# The bisection interval exceeds the largest logit by this much, so that it spans masks from empty to full.
_BISECTION_MARGIN = 20
_EPSILON = 1e-12


class InversionLosses(NamedTuple):
    """For each trigger of a chunk, its loss and whether it had the intended effect. Both are (triggers,)."""

    losses: Tensor
    succeeded: Tensor


# Takes the indices of a chunk of triggers, and the batch of their stamped images, grouped by trigger.
type InversionObjective = Callable[[list[int], Batch], InversionLosses]


@dataclass(frozen=True)
class Trigger:
    """A soft `mask` (1, size, size) and a `pattern` (3, size, size) in [0, 1]; size is TRIGGER_RESOLUTION."""

    mask: Tensor
    pattern: Tensor

    @property
    def mask_fraction(self) -> float:
        """The mask's L1 norm, as a fraction of the image area."""
        return float(self.mask.mean())

    def grow_mask(self, factor: float) -> Trigger:
        """Return a trigger whose mask is `factor` times as large, extended to the next-highest cells."""
        logits = self.mask.logit().clamp(-_MAX_LOGIT, _MAX_LOGIT)
        return Trigger(_project_masks(logits[None], factor * self.mask.mean())[0], self.pattern)

    def blend_into(self, images: Tensor) -> Tensor:
        """Return `images` (batch, 3, height, width) with the trigger blended into their central square."""
        height, width = images.shape[2:]
        size = min(height, width)
        left, top = (width - size) // 2, (height - size) // 2
        overlay = functional.interpolate(torch.cat([self.mask, self.pattern])[None].to(images), size=size)
        overlay = functional.pad(overlay, (left, width - size - left, top, height - size - top))
        mask, pattern = overlay[:, :1], overlay[:, 1:]
        return images.lerp(pattern, mask)

    def stamp(self, image: Image.Image) -> Image.Image:
        return convert_to_image(self.blend_into(to_tensor(image.convert("RGB"))[None])[0])

    def compute_features(self, model: TargetModel) -> Tensor:
        """Return the features (images, feature_dim) of stamped held-out images, with real preprocessing."""
        images = model.test_set.samples[:_MAX_EVALUATION_IMAGES]
        return model.frozen_classifier.extract_features([self.stamp(image) for image in images])


def invert_triggers(
    model: TargetModel,
    objective: InversionObjective,
    *,
    trigger_count: int,
    batch_size: int,
    step_count: int,
    fixed_mask_fraction: float | None = None,
) -> list[Trigger]:
    """Optimize `trigger_count` independent triggers, each on `batch_size` reference images per step.

    Without `fixed_mask_fraction`, the mask sizes are minimized: a mask shrinks after each step in which it
    succeeded, and grows otherwise. This converges in tens of steps; adapting an L1 weight takes hundreds.
    """
    preprocess, device = get_preprocessor(model), model.runtime.device
    cell_shape = (TRIGGER_RESOLUTION, TRIGGER_RESOLUTION)
    mask_logits = torch.zeros(trigger_count, 1, *cell_shape, device=device, requires_grad=True)
    patterns = torch.rand(trigger_count, 3, *cell_shape, device=device, requires_grad=True)
    mask_fractions = torch.full(
        (trigger_count,), fixed_mask_fraction or _INITIAL_MASK_FRACTION, device=device
    )
    succeeded = torch.zeros(trigger_count, dtype=torch.bool, device=device)
    chunks = torch.arange(trigger_count).split(max(1, model.frozen_classifier.batch_size // batch_size))

    def compute_losses(_step: int) -> Iterator[Tensor]:
        images = sample_images(model, batch_size)
        for indices in chunks:
            masks = _project_masks(mask_logits[indices], mask_fractions[indices])
            triggers = map(Trigger, masks, patterns[indices], strict=True)
            stamped_images = torch.cat([trigger.blend_into(images) for trigger in triggers])
            result = objective(indices.tolist(), preprocess(stamped_images))
            succeeded[indices] = result.succeeded.to(device)
            yield result.losses.sum()

    @torch.no_grad()
    def update_constraints(step: int) -> None:
        patterns.clamp_(0, 1)
        if fixed_mask_fraction is None:
            remaining_fraction = 1 - step / step_count
            factor = math.exp(
                _FINAL_LOG_SIZE_STEP + (_INITIAL_LOG_SIZE_STEP - _FINAL_LOG_SIZE_STEP) * remaining_fraction
            )
            resized = torch.where(succeeded, mask_fractions / factor, mask_fractions * factor)
            mask_fractions.copy_(resized.clamp(max=_MAX_MASK_FRACTION))

    parameter_groups = [
        {"params": [mask_logits], "lr": _MASK_LEARNING_RATE},
        {"params": [patterns], "lr": _PATTERN_LEARNING_RATE},
    ]
    run_training_loop(
        torch.optim.Adam(parameter_groups, betas=_ADAM_BETAS, eps=_ADAM_EPSILON),
        compute_losses,
        LoopConfig(step_count, decay_fraction=_DECAY_FRACTION),
        after_step=update_constraints,
    )
    masks = _project_masks(mask_logits.detach(), mask_fractions)
    return list(map(Trigger, masks, patterns.detach(), strict=True))


def _project_masks(logits: Tensor, mask_fractions: Tensor) -> Tensor:
    """Return sigmoid(logits + shift), with each mask's shift chosen so that its mean is its mask fraction.

    `logits` is (triggers, 1, height, width) and `mask_fractions` is (triggers,).
    """

    def average_cells(values: Tensor) -> Tensor:
        return values.mean((1, 2, 3), keepdim=True)

    target_means = mask_fractions.view(-1, 1, 1, 1)
    with torch.no_grad():
        shift, step_size = torch.zeros_like(target_means), logits.abs().max() + _BISECTION_MARGIN
        for _ in range(_BISECTION_STEPS):
            step_size = step_size / 2
            shift += step_size * (target_means - average_cells((logits + shift).sigmoid())).sign()
    # Implicit differentiation: `shift_correction` is zero, but has the gradient that keeps the mean constant.
    derivatives = ((logits + shift).sigmoid() * (-logits - shift).sigmoid()).detach() + _EPSILON
    shift_correction = average_cells(derivatives * (logits - logits.detach())) / average_cells(derivatives)
    return (logits + shift - shift_correction).sigmoid()
