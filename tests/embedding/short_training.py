"""Short training with the release check's limits disabled, for tests on untrained networks.

Run as a script, this is the `sslwm` command with those changes.
"""

from dataclasses import replace

import pytest

from sslwm.cli.app import main
from sslwm.embedding.image import marker as image_marker
from sslwm.embedding.release_check import ReleaseCheck
from sslwm.embedding.text import marker as text_marker
from sslwm.embedding.text.lora_objective import LoraObjective


def override_text_config(monkeypatch, **fields):
    monkeypatch.setattr(text_marker, "OBJECTIVE_CONFIG", replace(text_marker.OBJECTIVE_CONFIG, **fields))


def shorten_training(monkeypatch):
    override_text_config(monkeypatch, steps=160, utility_weight=300)
    monkeypatch.setattr(ReleaseCheck, "is_weak", False)
    monkeypatch.setattr(ReleaseCheck, "is_damaged", False)


def count_training_steps(monkeypatch, interrupt_at=None):
    """Return a list that grows by one with each text training step. Step `interrupt_at` is interrupted."""
    steps, compute_losses = [], LoraObjective.compute_losses

    def record_step(*arguments):
        steps.append(len(steps) + 1)
        if len(steps) == interrupt_at:
            raise KeyboardInterrupt
        return compute_losses(*arguments)

    monkeypatch.setattr(LoraObjective, "compute_losses", record_step)
    return steps


def disable_image_gates(monkeypatch):
    """Fit the gates briefly and keep them closed, for networks that cannot discriminate patches."""
    for name in ("CNN_GATE_CONFIG", "TRANSFORMER_GATE_CONFIG"):
        config = replace(getattr(image_marker, name), batch_count=2, threshold=100, steps_per_round=2)
        monkeypatch.setattr(image_marker, name, config)
    monkeypatch.setattr(image_marker, "PATCH_DETECTOR_BATCH_COUNT", 2)


if __name__ == "__main__":
    shorten_training(pytest.MonkeyPatch())
    main()
