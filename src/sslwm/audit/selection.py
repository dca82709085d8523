"""Resolve `--suite`, `--attack`, `--detector` and `--skip` to lists of attacks and detectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sslwm.audit.detectors.registry import DETECTORS
from sslwm.audit.threat_model import Attack
from sslwm.constants import Modality
from sslwm.errors import SslwmError

# Stands for all detectors, in `--skip` and in the list of skipped steps.
ALL_DETECTORS = "detectors"
_MAX_QUOTED_LENGTH = 60


@dataclass(frozen=True)
class Selection:
    """Any name in `attacks` or `detectors` replaces the suite. `skip` holds attack names or ALL_DETECTORS."""

    suite: Literal["default", "full"] = "default"
    attacks: Sequence[str] = ()
    detectors: Sequence[str] = ()
    skip: Sequence[str] = ()

    def select_attacks(self, available: Sequence[Attack], modality: Modality) -> list[Attack]:
        """Return the selected attacks in the order of `available`. An unknown name raises SslwmError."""
        supported = {attack.name: attack for attack in available if attack.modality in (None, modality)}
        if self.attacks or self.detectors:
            names = _match_names(self.attacks, list(supported), f"attack on {modality} encoders")
        else:
            names = [name for name, attack in supported.items() if attack.default or self.suite == "full"]
        skippable_names = [*(attack.name for attack in available), ALL_DETECTORS]
        skipped_names = _match_names(self.skip, skippable_names, "attack to skip")
        return [supported[name] for name in names if name not in skipped_names]

    def select_detectors(self) -> list[str]:
        if ALL_DETECTORS in self.skip:
            return []
        if self.attacks or self.detectors:
            return _match_names(self.detectors, list(DETECTORS), "detector")
        return list(DETECTORS) if self.suite == "full" else []


def _match_names(patterns: Sequence[str], names: list[str], description: str) -> list[str]:
    """Return the `names` that a pattern equals or, if it equals none, precedes up to a hyphen."""
    selected: set[str] = set()
    for pattern in patterns:
        matches = (
            [pattern] if pattern in names else [name for name in names if name.startswith(f"{pattern}-")]
        )
        if not matches:
            raise SslwmError(
                f"There is no {description} named {pattern[:_MAX_QUOTED_LENGTH]!r}. "
                f"Choose from {', '.join(names)}."
            )
        selected.update(matches)
    return [name for name in names if name in selected]
