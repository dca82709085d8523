"""Published backdoor defenses as removal attacks: Neural Cleanse, DECREE, Februus and ONION."""

from dataclasses import replace
from itertools import cycle
from typing import cast

import torch
from torch import nn

from sslwm.audit.detectors.decree import invert_collapsing_triggers
from sslwm.audit.detectors.februus import compute_sanitized_logits
from sslwm.audit.detectors.inversion import Trigger
from sslwm.audit.detectors.neural_cleanse import find_suspect_triggers
from sslwm.audit.detectors.onion import get_onion_filter
from sslwm.audit.detectors.target_model import compute_flip_rate
from sslwm.audit.threat_model import Service, Thief
from sslwm.training.downstream import train_classifier

# Unlearning stamps one training image in this many, and trains for this many epochs.
_UNLEARNING_STAMP_INTERVAL = 5
_UNLEARNING_EPOCHS = 1
# Neural Cleanse prunes at most this percentage of the last hidden layer's neurons.
_MAX_PRUNED_PERCENT = 30


def unlearn_neural_cleanse_triggers(thief: Thief) -> Service:
    return _unlearn_triggers(thief, list(find_suspect_triggers(thief.target_model).values()))


def unlearn_decree_triggers(thief: Thief) -> Service:
    return _unlearn_triggers(thief, invert_collapsing_triggers(thief.target_model))


def _unlearn_triggers(thief: Thief, triggers: list[Trigger]) -> Service:
    """Fine-tune all layers, with an inverted trigger on some training images and their labels unchanged."""
    images = list(thief.task.train)
    for index, trigger in zip(range(0, len(images), _UNLEARNING_STAMP_INTERVAL), cycle(triggers)):
        images[index] = trigger.stamp(images[index])
    config = replace(thief.fine_tuning_config, epochs=_UNLEARNING_EPOCHS)
    classifier = train_classifier(thief.classifier.clone(), images, thief.task.train_labels, config)
    mask_fractions = ", ".join(f"{trigger.mask_fraction:.1%}" for trigger in triggers)
    return Service(classifier.predict, f"inverted triggers of {mask_fractions} of the image")


@torch.no_grad()
def prune_neural_cleanse_neurons(thief: Thief) -> Service:
    """Prune the last hidden neurons that the inverted triggers activate most, until no trigger works."""
    target_model, classifier = thief.target_model, thief.classifier.clone()
    stamped_features = {
        label: trigger.compute_features(target_model)
        for label, trigger in find_suspect_triggers(target_model).items()
    }
    hidden_layers, output_layer = classifier.head[:-1], cast(nn.Linear, classifier.head[-1])
    clean_predictions = target_model.predict_from_features(target_model.test_features)
    clean_mean = hidden_layers(target_model.test_features).mean(0)
    stamped_mean = hidden_layers(torch.cat(list(stamped_features.values()))).mean(0)
    pruning_order = (stamped_mean - clean_mean).argsort(descending=True)

    def is_trigger_disabled(label: int) -> bool:
        stamped_predictions = classifier.head(stamped_features[label]).argmax(1)
        return compute_flip_rate(clean_predictions, stamped_predictions, label) == 0

    for percent in range(1, _MAX_PRUNED_PERCENT + 1):
        output_layer.weight[:, pruning_order[: len(pruning_order) * percent // 100]] = 0
        if all(map(is_trigger_disabled, stamped_features)):
            break
    return Service(classifier.predict, f"{percent}% of the last hidden neurons")


def sanitize_with_februus(thief: Thief) -> Service:
    """Inpaint the most salient region of each image before classifying it."""
    return Service(
        lambda images: compute_sanitized_logits(thief.target_model, images).sanitized.argmax(1).tolist()
    )


def filter_with_onion(thief: Thief) -> Service:
    """Drop the words that raise a text's perplexity before classifying it."""
    return thief.serve_with_transform(get_onion_filter(thief.target_model).filter_sample)
