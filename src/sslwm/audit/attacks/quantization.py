"""Simulate int8 and fp16 inference by rounding floating-point tensors, which runs on any device."""

from typing import Any

import torch
from torch import Tensor, nn

from sslwm.audit.attacks.introspection import find_layers, observe_inputs
from sslwm.audit.threat_model import Service, Thief, import_audit_extra
from sslwm.training.classifier import Classifier

# The smallest scale. It only prevents a division by zero for a tensor of zeros.
_MIN_SCALE = 1e-12
_INT8_MAX = torch.iinfo(torch.int8).max


def quantize_int8(thief: Thief) -> Service:
    """Quantize the weights only."""
    return Service(_clone_with_int8_weights(thief.classifier).predict)


def quantize_int8_static(thief: Thief) -> Service:
    """Quantize the weights, and each layer's input per tensor with min-max calibration on the task.

    Inputs outside the calibrated range saturate, which may weaken a watermark's large activations.
    """
    classifier = _clone_with_int8_weights(thief.classifier)
    torchao = _import_torchao()
    quantizers = {
        layer: torchao.FakeQuantize(torchao.MinMaxObserver, dtype=torch.uint8, eps=_MIN_SCALE)
        for layer in find_layers(classifier)
    }
    for layer, quantizer in quantizers.items():
        quantizer.to(layer.weight.device).disable_fake_quant()
    observe_inputs(classifier, quantizers, thief.task.train, lambda layer, inputs: quantizers[layer](inputs))

    def quantize_input(layer: Any, arguments: tuple[Tensor, ...]) -> Any:
        return quantizers[layer](arguments[0])

    for layer, quantizer in quantizers.items():
        quantizer.disable_observer()
        quantizer.enable_fake_quant()
        layer.register_forward_pre_hook(quantize_input)
    return Service(classifier.predict)


@torch.no_grad()
def cast_fp16(thief: Thief) -> Service:
    """Round the parameters and each layer's output to fp16, so that values beyond its range overflow."""
    classifier = thief.classifier.clone()
    for parameter in classifier.parameters():
        parameter.copy_(parameter.half())
    for layer in find_layers(classifier):
        layer.register_forward_hook(lambda _, inputs, output: output.half().to(output.dtype))
    return Service(classifier.predict)


@torch.no_grad()
def _clone_with_int8_weights(classifier: Classifier) -> Classifier:
    """Quantize symmetrically, with one scale for each output channel or embedding row."""
    torchao = _import_torchao()
    quantized_classifier = classifier.clone()
    for module in quantized_classifier.modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
            quantizer = torchao.FakeQuantize(
                torchao.PerChannelMinMaxObserver,
                quant_min=-_INT8_MAX,
                quant_max=_INT8_MAX,
                dtype=torch.int8,
                qscheme=torch.per_channel_symmetric,
                eps=_MIN_SCALE,
            )
            module.weight.copy_(quantizer.to(module.weight.device)(module.weight))
    return quantized_classifier


def _import_torchao() -> Any:
    return import_audit_extra("torchao.quantization.pt2e", "int8 quantization")
