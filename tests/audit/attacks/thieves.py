"""A thief with eight training samples, and helpers that run attacks as that thief."""

import copy

import torch

from sslwm.audit.attacks.registry import ATTACKS
from sslwm.audit.task import Task
from sslwm.audit.threat_model import Thief
from sslwm.training.downstream import DownstreamConfig, train_downstream
from sslwm.training.runtime import Runtime

ATTACK_FUNCTIONS = {attack.name: attack.run for attack in ATTACKS}
STRUCTURAL_ATTACKS = ["lora", "prune-retrain", "prune-silent", "int8-static", "top-drop", "top-reset"]


def build_thief(encoder, samples):
    labels, config, runtime = torch.arange(8) % 2, DownstreamConfig(1e-3, 1), Runtime()
    classifier = train_downstream(encoder, samples, labels, 2, config, runtime)
    return Thief(classifier, encoder, Task(samples, labels, samples, labels), config, config, runtime)


def get_attacked_classifier(name, thief):
    return ATTACK_FUNCTIONS[name](thief).predict.__self__


def assert_attacks_modify_only_clones(names, thief):
    models = (thief.classifier, thief.stolen_encoder)
    states, logits = [copy.deepcopy(model.state_dict()) for model in models], thief.test_logits
    for name in names:
        predictions = ATTACK_FUNCTIONS[name](thief).predict(thief.task.test)
        assert len(predictions) == 8 and set(predictions) <= {0, 1}
    torch.testing.assert_close([model.state_dict() for model in models], states, rtol=0, atol=0)
    assert torch.equal(thief.classifier.predict_logits(thief.task.test), logits)
