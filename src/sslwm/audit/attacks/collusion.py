"""Attacks that use a second model: the unmarked original or another licensee's copy."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sslwm.audit.attacks.introspection import Layer, find_layers, find_token_embedding, observe_inputs
from sslwm.audit.threat_model import ReferenceRole, Service, Thief

# The second copy's weight in the average of two copies.
_INTERPOLATION_WEIGHT = 0.5
# A row is an outlier if its difference norm exceeds this multiple of the median in its weight matrix.
_OUTLIER_FACTOR = 4


def average_copies(thief: Thief) -> Service:
    """Average the parameters and buffers of two licensees' copies, then train as the baseline was trained."""
    second_state, classifier = thief.require_encoder("second_copy").state_dict(), thief.build_classifier()
    with torch.no_grad():
        for name, tensor in classifier.encoder.state_dict().items():
            if tensor.is_floating_point():
                tensor.lerp_(second_state[name].to(tensor.device), _INTERPOLATION_WEIGHT)
    return Service(thief.train(classifier).predict)


@torch.no_grad()
def erase_outlier_rows(thief: Thief, reference_role: ReferenceRole) -> Service:
    """Disable the neurons and token embeddings whose weights differ most from a reference model's.

    Only outliers are erased, because restoring every changed weight would just reproduce the reference.
    """
    reference, classifier = thief.require_encoder(reference_role), thief.classifier.clone()
    weight_names = {module: f"{name}.weight" for name, module in classifier.encoder.named_modules()}

    def find_outlier_rows(module: nn.Module) -> list[int]:
        stolen_weight = thief.stolen_encoder.get_parameter(weight_names[module]).cpu()
        reference_weight = reference.get_parameter(weight_names[module]).cpu()
        distances: Tensor = (stolen_weight - reference_weight).flatten(1).norm(dim=1)
        return (distances > _OUTLIER_FACTOR * distances.median()).nonzero()[:, 0].tolist()

    outliers = {layer: rows for layer in find_layers(classifier) if (rows := find_outlier_rows(layer))}
    batch_means: dict[Layer, list[Tensor]] = defaultdict(list)

    def record_mean_output(layer: Layer, inputs: Tensor) -> None:
        outputs = _view_channels_last(layer, layer.forward(inputs))
        batch_means[layer].append(outputs.flatten(0, -2).float().mean(0))

    observe_inputs(classifier, outliers, thief.task.train, record_mean_output)
    for layer, rows in outliers.items():
        # Mean ablation: zero may be above a neuron's activation threshold, which would leave it always on.
        mean_outputs = torch.stack(batch_means[layer]).mean(0)[rows]
        layer.register_forward_hook(partial(_replace_outputs, rows, mean_outputs))
    detail = f"{sum(map(len, outliers.values())):,} neurons"
    if thief.task.modality == "text":
        embedding = find_token_embedding(classifier)
        token_ids = find_outlier_rows(embedding)
        reference_table = reference.get_parameter(weight_names[embedding]).to(embedding.weight.device)
        # A second copy's rows would carry that copy's watermark, so its mean row is used.
        is_unmarked = reference_role == "original"
        embedding.weight[token_ids] = reference_table[token_ids] if is_unmarked else reference_table.mean(0)
        detail += f" and {len(token_ids):,} tokens"
    return Service(classifier.predict, f"{detail} were outliers")


def _replace_outputs(channels: list[int], values: Tensor, layer: nn.Module, _: Any, outputs: Tensor) -> None:
    _view_channels_last(layer, outputs)[..., channels] = values.to(outputs)


def _view_channels_last(layer: nn.Module, outputs: Tensor) -> Tensor:
    return outputs.movedim(1, -1) if isinstance(layer, nn.Conv2d) else outputs
