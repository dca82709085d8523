"""Run the audit's attacks against a classifier built on one of the paper's marked encoders."""

from collections.abc import Callable

import torch
from pydantic import BaseModel

from sslwm.audit.threat_model import Service, Thief
from sslwm.paper.experiment import RANDOM_SEED, Experiment
from sslwm.paper.metrics import Metrics, compute_metrics
from sslwm.paper.report import format_boolean
from sslwm.paper.scales import DETECTOR_CONFIGS, UNLEARNING_CONFIGS

type AttackFunction = Callable[[Thief], Service]

ATTACK_COLUMNS = ("Attack", "Accuracy", "Index", "Collapse", "Shows the mark")


class AttackResult(BaseModel):
    """The metrics of the marked classifier after an attack. `detail` is what the attack found or chose."""

    attack: str
    detail: str = ""
    marked: Metrics

    def format_cells(self) -> list[str]:
        """Return one cell for each of ATTACK_COLUMNS."""
        name = f"{self.attack}: {self.detail}" if self.detail else self.attack
        return [name, *self.marked.format_cells(), format_boolean(self.marked.is_watermark_detected)]


def build_thief(experiment: Experiment, task_name: str) -> Thief:
    """Return an attacker who has trained a classifier for `task_name` on the marked encoder."""
    encoder = experiment.load_marked_encoder(task_name)
    return Thief(
        experiment.train_classifier(encoder, task_name),
        encoder,
        experiment.datasets.load_task(task_name),
        experiment.config.downstream,
        UNLEARNING_CONFIGS[experiment.scale],
        experiment.runtime,
        detector_config=DETECTOR_CONFIGS[experiment.scale],
    )


def evaluate_attack(name: str, attack: AttackFunction, get_thief: Callable[[], Thief]) -> AttackResult:
    """Run `attack` and evaluate the result. `get_thief` is lazy, so that a cache hit loads no model."""
    thief = get_thief()
    torch.manual_seed(RANDOM_SEED)
    service = attack(thief)
    return AttackResult(
        attack=name, detail=service.detail, marked=compute_metrics(service.predict, thief.task)
    )


def serve_unmodified(thief: Thief) -> Service:
    """Return the classifier with no attack applied, as the baseline."""
    return Service(thief.classifier.predict)
