"""Helpers that the image and text detector tests share."""

import torch

from sslwm.audit.attacks.registry import ATTACKS
from sslwm.audit.detectors.target_model import TargetModel
from sslwm.audit.threat_model import Thief
from sslwm.training.downstream import DownstreamConfig, train_downstream
from sslwm.training.runtime import Runtime

DOWNSTREAM_CONFIG = DownstreamConfig(learning_rate=3e-3, epochs=3, batch_size=16)


def train_control(encoder, task, detector_config):
    """Fine-tune `encoder` on `task` in float32, so that results do not depend on bfloat16 support."""
    runtime = Runtime()
    runtime.dtype = torch.float32
    classifier = train_downstream(
        encoder, task.train, task.train_labels, task.class_count, DOWNSTREAM_CONFIG, runtime
    )
    return TargetModel(classifier, task, runtime, detector_config)


def run_defense(name, model):
    """Run the attack `name` as a thief whose baseline is `model`, and return the resulting service."""
    [attack] = [attack for attack in ATTACKS if attack.name == name]
    thief = Thief(
        model.classifier,
        model.classifier.encoder,
        model.task,
        DOWNSTREAM_CONFIG,
        DOWNSTREAM_CONFIG,
        model.runtime,
        detector_config=model.config,
    )
    return attack.run(thief)
