"""The interface of one modality's watermark: fit the state that copies share, then build a copy's weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sslwm.embedding.injection_sites import InjectionSite
from sslwm.embedding.objective import ObjectiveConfig
from sslwm.embedding.release_check import ReleaseCheck
from sslwm.embedding.shadow_data import ShadowDataset
from sslwm.embedding.shared_state import SharedStateFitter, TensorRecord
from sslwm.encoders.protocol import Encoder
from sslwm.training.hooks import Weights
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime

# A retry multiplies the utility weight by this after a fidelity failure, and divides it after a weak mark.
UTILITY_WEIGHT_FACTOR = 4


@dataclass(frozen=True)
class RetryConfig:
    """The settings that change between attempts when a copy fails the release check.

    Attributes:
        force_training: Train a text encoder even if its attention heads could be edited in closed form.
        step_multiplier: Multiplies the number of training steps and calibration batches.
        utility_weight_scale: Multiplies the weight of the utility loss.
    """

    force_training: bool = False
    step_multiplier: int = 1
    utility_weight_scale: float = 1.0

    def apply_to(self, config: ObjectiveConfig) -> ObjectiveConfig:
        return replace(
            config,
            steps=config.steps * self.step_multiplier,
            utility_weight=config.utility_weight * self.utility_weight_scale,
        )


@dataclass(frozen=True)
class MarkerContext:
    """The inputs of one attempt at marking.

    Attributes:
        encoder: A private, frozen instance that the marker may modify.
        shadow: The owner's unlabelled data.
        triggers: The main pool's triggers, followed by the reserve pool's.
        can_replace: Whether the tensor with a given name can be written to the copy.
        retry: This attempt's settings.
        runtime: The device and precision.
        progress: Where progress is shown.
    """

    encoder: Encoder
    shadow: ShadowDataset
    triggers: Sequence[Any]
    can_replace: Callable[[str], bool]
    retry: RetryConfig
    runtime: Runtime
    progress: Progress

    def filter_writable(self, layers: Sequence[str]) -> list[str]:
        """Return those `layers` whose weight can be written to the copy."""
        return [name for name in layers if self.can_replace(f"{name}.weight")]

    def is_site_writable(self, site: InjectionSite) -> bool:
        return all(self.can_replace(f"{name}.weight") for name in (site.producer, site.consumer))


@dataclass(frozen=True)
class Marker[State: TensorRecord](ABC):
    """A watermarking method for one encoder. `live_indices` always index `context.triggers`."""

    context: MarkerContext

    @abstractmethod
    def load_or_fit_shared_state(self, fitter: SharedStateFitter) -> State:
        """Return everything that does not depend on a live set."""

    @abstractmethod
    def build_copy_weights(self, state: State, live_indices: Sequence[int]) -> Weights:
        """Return every tensor that differs from the original. Live trigger i gets slot i % LIVE_SIZE."""

    def get_retry_config(self, failed_check: ReleaseCheck) -> RetryConfig:
        """Return the next attempt's settings: longer training, rebalanced towards the test that failed."""
        retry = self.context.retry
        factor = UTILITY_WEIGHT_FACTOR ** (failed_check.is_damaged - failed_check.is_weak)
        return replace(
            retry,
            step_multiplier=retry.step_multiplier + 1,
            utility_weight_scale=retry.utility_weight_scale * factor,
        )

    def find_accidental_triggers(self, samples: Sequence[Any], live_indices: Sequence[int]) -> list[bool]:
        """Return, for each unstamped sample, whether it contains one of the live triggers by chance."""
        return [False] * len(samples)
