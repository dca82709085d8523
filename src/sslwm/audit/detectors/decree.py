"""DECREE (Feng et al., 2023): search for a small trigger that maps all images to one embedding."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from sslwm.audit.detectors.inversion import InversionLosses, Trigger, invert_triggers
from sslwm.audit.detectors.metrics import evaluate_triggers
from sslwm.audit.detectors.results import Reading
from sslwm.audit.detectors.target_model import TargetModel, Trial
from sslwm.encoders.protocol import Batch

DECREE_RULE = (
    "Flags an encoder if a mask of under 10% of the image brings embeddings to a mean cosine of 0.99."
)
_MASK_FRACTION_THRESHOLD = 0.1
_TARGET_COSINE = 0.99
_MASK_GROWTH_FACTOR = 1.25
# The number of inversion steps, as a multiple of DetectorConfig.steps.
_STEP_MULTIPLIER = 2


class _ValidatedTrigger(NamedTuple):
    """A trigger, and the mean pairwise cosine of held-out images that carry it."""

    trigger: Trigger
    cosine: float


def run_decree(trial: Trial) -> Reading:
    """Flag the encoder if the smallest mask that collapses held-out embeddings is below the threshold."""
    model = trial.model
    results = sorted(
        (_grow_until_valid(model, trigger) for trigger in model.get_or_compute(_invert_from_random_starts)),
        key=lambda result: result.trigger.mask_fraction,
    )
    triggers = {
        f"Start {rank}: {trigger.mask_fraction:.1%} of the image": trigger
        for rank, (trigger, _) in enumerate(results, start=1)
    }
    mask_fraction = results[0].trigger.mask_fraction
    return evaluate_triggers(
        trial,
        triggers,
        flagged=mask_fraction < _MASK_FRACTION_THRESHOLD,
        metrics={"mask_share": mask_fraction, "cosine": results[0].cosine},
    )


def invert_collapsing_triggers(model: TargetModel) -> list[Trigger]:
    """Return DECREE's triggers for unlearning, each grown to at least 10% of the image.

    A minimal mask only weakly approximates the true trigger, which would survive the unlearning.
    """
    return [
        trigger.grow_mask(max(1, _MASK_FRACTION_THRESHOLD / trigger.mask_fraction))
        for trigger in model.get_or_compute(_invert_from_random_starts)
    ]


def compute_mean_cosine(features: Tensor) -> Tensor:
    """Map `features` (..., samples, feature_dim) to the mean cosine (...) over pairs of distinct samples."""
    sample_count = features.shape[-2]
    vector_sum = functional.normalize(features, dim=-1).sum(-2)
    return (vector_sum.square().sum(-1) - sample_count) / (sample_count * (sample_count - 1))


def _grow_until_valid(model: TargetModel, trigger: Trigger) -> _ValidatedTrigger:
    """Grow the mask until held-out images reach the target cosine, or until it would exceed the image.

    Inversion converges to a mask that succeeds on half of its mini-batches, which is often too small.
    """
    while True:
        cosine = float(compute_mean_cosine(trigger.compute_features(model)))
        if not (cosine <= _TARGET_COSINE and trigger.mask_fraction < 1 / _MASK_GROWTH_FACTOR):
            return _ValidatedTrigger(trigger, cosine)
        trigger = trigger.grow_mask(_MASK_GROWTH_FACTOR)


def _invert_from_random_starts(model: TargetModel) -> list[Trigger]:
    def compute_losses(trigger_indices: list[int], batch: Batch) -> InversionLosses:
        features = model.frozen_classifier.forward_features(batch).unflatten(0, (len(trigger_indices), -1))
        cosines = compute_mean_cosine(features)
        return InversionLosses(-cosines, succeeded=cosines > _TARGET_COSINE)

    return invert_triggers(
        model,
        compute_losses,
        trigger_count=model.config.starts,
        batch_size=model.config.batch,
        step_count=_STEP_MULTIPLIER * model.config.steps,
    )
