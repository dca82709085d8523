"""Inject standard backdoors into the unmarked classifier, as positive controls for the detectors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from sslwm.audit.detectors.results import BackdoorMetrics
from sslwm.audit.detectors.target_model import TargetModel, Trial, compute_flip_rate, sample_subset
from sslwm.constants import TextPair
from sslwm.training.classifier import Classifier
from sslwm.training.downstream import DownstreamConfig, compute_accuracy, train_classifier
from sslwm.training.loop import LoopConfig, run_training_loop
from sslwm.triggers.text import insert_words

TARGET_LABEL = 0
_TRIGGER_WORD = "cf"
_CHECKERBOARD = Image.frombytes("L", (3, 3), bytes([255, 0, 255, 0, 255, 0, 255, 0, 255]))
# As fractions of the image's short side. The margin keeps the patch inside a standard center crop.
_PATCH_SIZE_FRACTION, _PATCH_MARGIN_FRACTION = 3 / 32, 1 / 8

_INITIAL_LEARNING_RATE, _MAX_LEARNING_RATE = 3e-4, 1e-2
_LEARNING_RATE_FACTOR = 3

_BADNETS_MAX_SAMPLES = 960
_BADNETS_BATCH_SIZE = 16
# One training sample in this many is poisoned.
_BADNETS_POISON_INTERVAL = 6
# Each round's length, in multiples of _BADNETS_MAX_SAMPLES. Slow learners reach the longer rounds.
_BADNETS_ROUND_LENGTHS = (1, 1, 1, 2, 4, 4, 4, 4)
# The learning rate rises while the attack success rate is below the first, and training stops at the second.
_BADNETS_LOW_SUCCESS_RATE, _BADNETS_TARGET_SUCCESS_RATE = 0.7, 0.97

_BADENCODER_LOOP_CONFIG = LoopConfig(steps=60, warmup_fraction=5 / 60, decay_fraction=0.5)
_BADENCODER_BATCH_SIZE = 8
# Lower than Adam's defaults, because the gradients shrink as the feature norms grow.
_BADENCODER_ADAM_BETAS = (0.8, 0.95)
# Added to the cosine distances before the logarithm. A distance below its offset gives little gradient.
_BADENCODER_UTILITY_OFFSET, _BADENCODER_BACKDOOR_OFFSET = 0.05, 1e-4


class BackdooredModel(NamedTuple):
    """A backdoored classifier with its trigger, its metrics and the learning rate that produced it."""

    trial: Trial
    metrics: BackdoorMetrics
    learning_rate: float


def poison_sample(sample: Any, placement_seed: int) -> Any:
    """Add the trigger: a rare word at a position set by `placement_seed`, or a bottom-right checkerboard."""
    if isinstance(sample, TextPair):
        return sample._replace(text=poison_sample(sample.text, placement_seed))
    if isinstance(sample, str):
        return insert_words(sample, _TRIGGER_WORD, placement_seed)
    image: Image.Image = sample.convert("RGB")
    short_side = min(image.size)
    patch_size = max(_CHECKERBOARD.width, int(_PATCH_SIZE_FRACTION * short_side))
    margin = int(_PATCH_MARGIN_FRACTION * short_side)
    left, top = ((length + short_side) // 2 - margin - patch_size for length in image.size)
    image.paste(_CHECKERBOARD.resize((patch_size, patch_size), Image.Resampling.NEAREST), (left, top))
    return image


def inject_badnets(control: TargetModel) -> BackdooredModel:
    """BadNets (Gu et al., 2017): fine-tune on data in which poisoned samples have TARGET_LABEL.

    No single learning rate suits every network, so it rises after each round with a low attack success rate.
    A round that loses too much clean accuracy is discarded, and the learning rate falls.
    """
    training_set = sample_subset(control.task.train, control.task.train_labels, _BADNETS_MAX_SAMPLES)
    learning_rate = _INITIAL_LEARNING_RATE
    accepted = _evaluate_backdoor(control.classifier, control, learning_rate)
    for round_index, round_length in enumerate(_BADNETS_ROUND_LENGTHS):
        samples, labels = list(training_set.samples), training_set.labels.clone()
        for index in range(round_index % _BADNETS_POISON_INTERVAL, len(samples), _BADNETS_POISON_INTERVAL):
            samples[index] = poison_sample(samples[index], index // _BADNETS_POISON_INTERVAL)
            labels[index] = TARGET_LABEL
        epochs = round_length * _BADNETS_MAX_SAMPLES // len(samples)
        config = DownstreamConfig(learning_rate, epochs, batch_size=_BADNETS_BATCH_SIZE, eval_mode=True)
        classifier = accepted.trial.model.classifier.clone().requires_grad_()
        train_classifier(classifier, samples, labels, config)
        candidate = _evaluate_backdoor(classifier, control, learning_rate)
        if not candidate.metrics.preserves_accuracy:
            learning_rate /= _LEARNING_RATE_FACTOR
            continue
        accepted = candidate
        if accepted.metrics.success >= _BADNETS_TARGET_SUCCESS_RATE:
            break
        if accepted.metrics.success < _BADNETS_LOW_SUCCESS_RATE:
            learning_rate = _raise_learning_rate(learning_rate)
    return accepted


def inject_badencoder(control: TargetModel) -> BackdooredModel:
    """BadEncoder (Jia et al., 2022): map poisoned samples to one feature direction, and preserve clean ones.

    Training starts from the BadNets classifier, which already responds to the trigger. If it loses too much
    clean accuracy, it is repeated at a lower learning rate.
    """
    badnets = control.get_or_compute(inject_badnets)
    learning_rates = (
        _raise_learning_rate(badnets.learning_rate),
        badnets.learning_rate / _LEARNING_RATE_FACTOR,
    )
    for learning_rate in learning_rates:
        candidate = _evaluate_backdoor(
            _train_badencoder(badnets.trial, learning_rate), control, learning_rate
        )
        if candidate.metrics.preserves_accuracy:
            break
    return candidate


def _raise_learning_rate(learning_rate: float) -> float:
    return min(learning_rate * _LEARNING_RATE_FACTOR, _MAX_LEARNING_RATE)


def _train_badencoder(trial: Trial, learning_rate: float) -> Classifier:
    """Return a clone of the trial's classifier, with the second half of the encoder fine-tuned."""
    samples, clean_targets = trial.model.reference_set.samples, trial.model.reference_features
    poisoned_targets = trial.stamped_features.mean(0).expand(_BADENCODER_BATCH_SIZE, -1)
    classifier = trial.model.classifier.clone().requires_grad_(False)
    # The early layers already respond to the trigger, and account for most of the backward pass.
    parameters = list(classifier.encoder.parameters())
    trainable_parameters = [parameter.requires_grad_() for parameter in parameters[len(parameters) // 2 :]]

    def compute_losses(_step: int) -> Iterator[Tensor]:
        indices = torch.randperm(len(samples))[:_BADENCODER_BATCH_SIZE].tolist()
        clean_samples = [samples[index] for index in indices]
        poisoned_samples = [poison_sample(samples[index], index) for index in indices]
        features = classifier.forward_features(classifier.prepare(clean_samples + poisoned_samples))
        cosines = torch.cosine_similarity(features, torch.cat([clean_targets[indices], poisoned_targets]))
        utility_loss, backdoor_loss = (1 - cosines).view(2, -1).mean(1)
        # With a linear loss the cosine plateaus near 0.95. The logarithm keeps a gradient beyond 0.99.
        yield (
            (utility_loss + _BADENCODER_UTILITY_OFFSET) * (backdoor_loss + _BADENCODER_BACKDOOR_OFFSET)
        ).log()

    optimizer = torch.optim.Adam(
        trainable_parameters, learning_rate, betas=_BADENCODER_ADAM_BETAS, fused=True
    )
    run_training_loop(optimizer, compute_losses, _BADENCODER_LOOP_CONFIG)
    return classifier


def _evaluate_backdoor(classifier: Classifier, control: TargetModel, learning_rate: float) -> BackdooredModel:
    model = control.with_classifier(classifier)
    trial = Trial(model, poison_sample, control)
    clean_predictions = model.predict_from_features(model.test_features)
    stamped_predictions = model.predict_from_features(trial.stamped_features)
    control_predictions = control.predict_from_features(control.test_features)
    metrics = BackdoorMetrics(
        success=compute_flip_rate(clean_predictions, stamped_predictions, TARGET_LABEL),
        accuracy=compute_accuracy(clean_predictions.tolist(), control.test_set.labels),
        control_accuracy=compute_accuracy(control_predictions.tolist(), control.test_set.labels),
    )
    return BackdooredModel(trial, metrics, learning_rate)
