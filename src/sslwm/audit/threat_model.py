"""The attack interface: a `Thief` is the input and a `Service` the output. Neither holds the owner's key."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

from torch import Tensor, nn

from sslwm.audit.detectors.config import QUICK_CONFIG, DetectorConfig
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.detectors.target_model import TargetModel
from sslwm.audit.task import Task
from sslwm.constants import Modality
from sslwm.encoders.protocol import Encoder
from sslwm.errors import MissingExtraError
from sslwm.keys.key import Key
from sslwm.training.classifier import Classifier
from sslwm.training.downstream import DownstreamConfig, compute_accuracy, train_classifier
from sslwm.training.runtime import Runtime

# A thief accepts an accuracy drop below this fraction.
MAX_ACCURACY_DROP = 0.03
# The prediction for an input that a service refuses. It is no class index, so it counts as an error.
REFUSAL_LABEL = -1

type Predict = Callable[[Sequence[Any]], list[int]]
type ReferenceRole = Literal["original", "second_copy", "student"]

_MISSING_ENCODER_MESSAGES: dict[ReferenceRole, str] = {
    "original": "It needs the unmarked original: give --original.",
    "second_copy": "It needs another licensee's copy: give --second-copy.",
    "student": "It needs a student model: give --student or --original.",
}


@dataclass(frozen=True)
class Service:
    """The classifier that the thief serves after an attack.

    Attributes:
        predict: Maps a batch of inputs to their labels, or to REFUSAL_LABEL.
        detail: What the attack found or chose, for the report.
        test_predictions: The labels of the test split, if the attack has computed them already.
        thief_key: The key of a second watermark, if the attack embedded one.
    """

    predict: Predict
    detail: str = ""
    test_predictions: list[int] | None = None
    thief_key: Key | None = None

    def predict_test_split(self, task: Task) -> list[int]:
        return self.test_predictions or self.predict(task.test)


@dataclass(frozen=True)
class Thief:
    """The models and data that an attack may use. Attacks share one instance, and modify only clones.

    Attributes:
        classifier: The baseline, which is `stolen_encoder` with a head, after training on `task`.
        stolen_encoder: The audited copy, before any training.
        baseline_config: How `classifier` was trained.
        fine_tuning_config: The most accurate configuration that trains all layers.
        embed_watermark: Returns the stolen encoder with a second watermark, under the given key.
        original, second_copy, student: The reference encoders that the user supplied.
    """

    classifier: Classifier
    stolen_encoder: Encoder
    task: Task
    baseline_config: DownstreamConfig
    fine_tuning_config: DownstreamConfig
    runtime: Runtime
    embed_watermark: Callable[[Key], Encoder] | None = None
    original: Encoder | None = None
    second_copy: Encoder | None = None
    student: Encoder | None = None
    detector_config: DetectorConfig = QUICK_CONFIG

    @cached_property
    def target_model(self) -> TargetModel:
        """The baseline as the detectors' input. It caches their inverted triggers, which attacks reuse."""
        return TargetModel(self.classifier, self.task, self.runtime, self.detector_config)

    @cached_property
    def test_logits(self) -> Tensor:
        """The baseline's logits on the test split, of shape (samples, classes)."""
        return self.classifier.predict_logits(self.task.test)

    @property
    def baseline_accuracy(self) -> float:
        return compute_accuracy(self.test_logits.argmax(1).tolist(), self.task.test_labels)

    def require_encoder(self, role: ReferenceRole) -> Encoder:
        """Return a reference encoder, or raise Inapplicable with the option that supplies it."""
        encoder: Encoder | None = getattr(self, role)
        if encoder is None:
            raise Inapplicable(_MISSING_ENCODER_MESSAGES[role])
        return encoder

    def serve_with_transform(self, transform: Callable[[Any], Any], detail: str = "") -> Service:
        """Serve the baseline, with `transform` applied to each input first."""
        return Service(lambda samples: self.classifier.predict(list(map(transform, samples))), detail)

    def build_classifier(self, encoder: Encoder | None = None) -> Classifier:
        """Put a new head of the baseline's shape on a clone of `encoder`, by default the stolen one."""
        hidden_layers = self.classifier.head[:-1]
        hidden_sizes = [layer.out_features for layer in hidden_layers if isinstance(layer, nn.Linear)]
        clone = copy.deepcopy(self.stolen_encoder if encoder is None else encoder)
        return Classifier(clone, self.task.train[0], self.task.class_count, self.runtime, hidden_sizes)

    def train(self, classifier: Classifier, config: DownstreamConfig | None = None) -> Classifier:
        """Train `classifier` in place on the task, by default with `baseline_config`, and return it."""
        return train_classifier(
            classifier, self.task.train, self.task.train_labels, config or self.baseline_config
        )

    def search_strength[Strength](
        self, strengths: Sequence[Strength], build_service: Callable[[Strength], Service]
    ) -> Service:
        """Binary-search `strengths`, ordered weakest first, for the last with an acceptable accuracy drop.

        Returns the service at that strength, or at the weakest if no drop is acceptable.
        """
        low, high, best_service = 0, len(strengths) - 1, None
        while low <= high:
            middle = (low + high) // 2
            service = build_service(strengths[middle])
            predictions = service.predict_test_split(self.task)
            accuracy = compute_accuracy(predictions, self.task.test_labels)
            is_acceptable = is_drop_acceptable(self.baseline_accuracy - accuracy)
            if is_acceptable or middle == 0:
                best_service = replace(service, test_predictions=predictions)
            low, high = (middle + 1, high) if is_acceptable else (low, middle - 1)
        assert best_service
        return best_service


@dataclass(frozen=True)
class Attack:
    """An entry of the attack registry.

    Attributes:
        name: The id that `--attack` takes.
        run: Raises Inapplicable or MissingExtraError to be skipped.
        modality: The only modality that the attack supports, or None for both.
        default: Whether the default suite includes it. The full suite includes every attack.
    """

    name: str
    summary: str
    run: Callable[[Thief], Service]
    modality: Modality | None = None
    default: bool = False


def is_drop_acceptable(accuracy_drop: float) -> bool:
    # Rounded, because a floating-point difference of exactly 3 points may be slightly below 0.03.
    return round(accuracy_drop, 9) < MAX_ACCURACY_DROP


def import_audit_extra(module_name: str, feature: str) -> Any:
    """Import a library of the `audit` extra, or raise MissingExtraError that names `feature`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError:
        raise MissingExtraError(feature, "audit") from None
