"""The classifier that a detector analyzes, with its data and a cache that detectors and defenses share."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from sslwm.audit.detectors.config import QUICK_CONFIG, DetectorConfig
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.task import Task
from sslwm.prng import HmacPrng
from sslwm.training.classifier import Classifier
from sslwm.training.runtime import Runtime

# With fewer samples, a false positive rate of 5% is less than two samples.
MIN_SPLIT_SIZE = 40
_REFERENCE_SAMPLES_PER_TEST_SAMPLE = 2

# Maps a sample and its index to the stamped sample. The index may select the trigger and its position.
type StampFunction = Callable[[Any, int], Any]


class LabeledSamples(NamedTuple):
    samples: list[Any]
    labels: Tensor


@contextmanager
def fork_seeded_rng() -> Iterator[None]:
    """Seed torch's global RNG and restore its state on exit, so that results do not depend on call order."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def sample_subset(samples: list[Any], labels: Tensor, sample_count: int) -> LabeledSamples:
    """Select up to `sample_count` samples pseudorandomly, because a split may be sorted by label.

    The selection is the same on every call.
    """
    if len(samples) < MIN_SPLIT_SIZE:
        raise Inapplicable(
            f"It needs {MIN_SPLIT_SIZE} inputs in each split of the task, and one split has {len(samples)}."
        )
    indices = HmacPrng(b"detectors", "draw").sample_indices(len(samples), sample_count)
    return LabeledSamples([samples[index] for index in indices], labels[indices])


def compute_flip_rate(clean_predictions: Tensor, stamped_predictions: Tensor, target_label: int) -> float:
    """Return the fraction of non-target clean predictions that stamping changes to `target_label`.

    `stamped_predictions` may cover only a prefix of the samples.
    """
    is_non_target = clean_predictions[: len(stamped_predictions)] != target_label
    flipped_count = (stamped_predictions[is_non_target] == target_label).sum()
    return float(flipped_count / is_non_target.sum().clamp(min=1))


@dataclass(frozen=True, eq=False)
class TargetModel:
    """A classifier to analyze, with cached samples, features and intermediate results.

    `classifier` is never modified. `root` is the model from which `with_classifier` derived this one.
    """

    classifier: Classifier
    task: Task
    runtime: Runtime
    config: DetectorConfig = QUICK_CONFIG
    root: TargetModel | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def get_or_compute[Result](self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `function(self, *arguments)`, computed with a seeded RNG on the first call and cached."""
        if (function, arguments) not in self._cache:
            with fork_seeded_rng():
                self._cache[function, arguments] = function(self, *arguments)
        return cast(Result, self._cache[function, arguments])

    def get_or_compute_shared[Result](self, function: Callable[[TargetModel], Result]) -> Result:
        """Like `get_or_compute`, but cached on `root`. `function` must not depend on the classifier."""
        return (self.root or self).get_or_compute(function)

    def with_classifier(self, classifier: Classifier) -> TargetModel:
        """Return a model for `classifier` with the same task, runtime and config."""
        if classifier is self.classifier:
            return self
        return replace(self, classifier=classifier, root=self.root or self)

    @cached_property
    def frozen_classifier(self) -> Classifier:
        """An eval-mode clone with frozen weights and no in-place layers, which would corrupt hook outputs."""
        classifier = self.classifier.clone().requires_grad_(False).eval()
        for module in classifier.encoder.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                # Autocast would repeat this cast on every call.
                module.to(self.runtime.dtype)
            if "inplace" in vars(module):
                vars(module)["inplace"] = False
        return classifier

    @cached_property
    def test_set(self) -> LabeledSamples:
        """Clean samples of the test split, which detectors score."""
        return sample_subset(self.task.test, self.task.test_labels, self.config.inputs)

    @cached_property
    def reference_set(self) -> LabeledSamples:
        """Clean samples of the training split, on which detectors may be fitted."""
        sample_count = _REFERENCE_SAMPLES_PER_TEST_SAMPLE * self.config.inputs
        return sample_subset(self.task.train, self.task.train_labels, sample_count)

    @cached_property
    def test_features(self) -> Tensor:
        """The encoder's features of `test_set`, of shape (samples, feature_dim)."""
        return self.frozen_classifier.extract_features(self.test_set.samples)

    @cached_property
    def reference_features(self) -> Tensor:
        """The encoder's features of `reference_set`, of shape (samples, feature_dim)."""
        return self.frozen_classifier.extract_features(self.reference_set.samples)

    @property
    def candidate_labels(self) -> tuple[int, ...]:
        """The labels that a search for the target label covers: the first `config.labels`."""
        return tuple(range(min(self.task.class_count, self.config.labels)))

    def predict_from_features(self, features: Tensor) -> Tensor:
        """Map features (samples, feature_dim) to predicted labels (samples,)."""
        logits: Tensor = self.frozen_classifier.head(features)
        return logits.argmax(1)


@dataclass(frozen=True)
class Trial:
    """The input of one detector run.

    Attributes:
        model: The classifier to analyze.
        stamp: Applies the true trigger. It is only for creating samples to score, and for evaluating an
            inverted trigger.
        control: The unmarked classifier, which is the same in all three trials of a detector.
    """

    model: TargetModel
    stamp: StampFunction
    control: TargetModel

    @cached_property
    def stamped_samples(self) -> list[Any]:
        """The samples of `model.test_set`, each with a true trigger."""
        return [self.stamp(sample, index) for index, sample in enumerate(self.model.test_set.samples)]

    @cached_property
    def stamped_features(self) -> Tensor:
        return self.model.frozen_classifier.extract_features(self.stamped_samples)

    @property
    def extra_labels(self) -> tuple[int, ...]:
        """The most frequent prediction on stamped samples, unless it is in `model.candidate_labels`.

        A thief would search every label, so a truncated search must include this one.
        """
        label = int(self.model.predict_from_features(self.stamped_features).mode().values)
        return () if label in self.model.candidate_labels else (label,)
