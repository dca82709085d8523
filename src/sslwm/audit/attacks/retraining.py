"""Attacks that train: other fine-tuning recipes, resetting part of the encoder, distillation, overwriting."""

import math
from dataclasses import replace
from typing import Any

import peft
import torch
from torch import nn

from sslwm.audit.attacks.introspection import find_layers, find_token_embedding, trace_encoder
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.resizing import MIN_IMAGE_SIZE, get_input_size, resize_encoder
from sslwm.audit.threat_model import Service, Thief
from sslwm.encoders.protocol import TextEncoder
from sslwm.errors import SslwmError
from sslwm.keys.key import SECRET_BYTES, Key
from sslwm.training.classifier import Classifier
from sslwm.training.downstream import DownstreamConfig, train_classifier
from sslwm.training.tracing import ModuleCall, find_dense_layers, find_transformer_blocks
from sslwm.triggers.text import read_word_list

_SGD_EPOCHS = 1
# LoRA adds `alpha / rank` times a rank-limited product to each weight.
_LORA_RANK = 8
_LORA_ALPHA = 16
_LORA_LEARNING_RATE = 1e-3
# The last 1 / _TOP_BLOCK_DIVISOR of the blocks are dropped or reset, rounded up.
_TOP_BLOCK_DIVISOR = 3


def fine_tune_sgd(thief: Thief, learning_rate: float) -> Service:
    """Continue training all layers of the baseline with SGD, as in the paper."""
    # A head trained on a frozen encoder fits only the BatchNorm statistics that the encoder came with.
    config = DownstreamConfig(learning_rate, _SGD_EPOCHS, "sgd", eval_mode=thief.baseline_config.frozen)
    return Service(thief.train(thief.classifier.clone(), config).predict)


def fine_tune_lora(thief: Thief) -> Service:
    """Train a head and low-rank adapters on every layer that peft supports, with the encoder frozen."""
    classifier = thief.build_classifier()
    calls, layer_count = trace_encoder(classifier), len(find_layers(classifier))
    layer_names = [name for name in find_dense_layers(calls) if not _has_dynamic_padding(calls[name])]
    if not layer_names:
        raise Inapplicable("peft supports no layer of this encoder.")
    lora_config = peft.LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_ALPHA, target_modules=layer_names)
    peft.inject_adapter_in_model(lora_config, classifier.encoder)
    for name in layer_names:
        # Variance 1 / fan_in. peft's default is a third of that, and learns less in a short training.
        down_projection = classifier.encoder.get_parameter(f"{name}.lora_A.default.weight")
        nn.init.kaiming_normal_(down_projection, nonlinearity="linear")
    thief.train(classifier, replace(thief.fine_tuning_config, learning_rate=_LORA_LEARNING_RATE))
    return Service(classifier.predict, f"rank {_LORA_RANK} on {len(layer_names)} of {layer_count} layers")


def _has_dynamic_padding(call: ModuleCall) -> bool:
    """Return whether a convolution pads inside `forward`, like timm's Conv2dSame, which peft lacks."""
    layer = call.module
    if not isinstance(layer, nn.Conv2d) or isinstance(layer.padding, str):
        return False
    dimensions = (call.input_shape[2:], layer.padding, layer.dilation, layer.kernel_size, layer.stride)
    return call.output_shape[2:] != tuple(
        (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
        for size, padding, dilation, kernel_size, stride in zip(*dimensions, strict=True)
    )


def drop_top_blocks(thief: Thief) -> Service:
    """Delete the encoder's last blocks, then fine-tune."""
    classifier = thief.build_classifier()
    block_names = _find_top_blocks(classifier)
    for block_name in reversed(block_names):
        parent_name, _, child_name = block_name.rpartition(".")
        parent: Any = classifier.encoder.get_submodule(parent_name)
        del parent[list(dict(parent.named_children())).index(child_name)]
    return _fine_tune_after_block_edit(thief, classifier, len(block_names))


def reset_top_blocks(thief: Thief) -> Service:
    """Reinitialize the encoder's last blocks, then fine-tune."""
    classifier = thief.build_classifier()
    block_names = _find_top_blocks(classifier)
    for block_name in block_names:
        for module in classifier.encoder.get_submodule(block_name).modules():
            if reset_parameters := getattr(module, "reset_parameters", None):
                reset_parameters()
    return _fine_tune_after_block_edit(thief, classifier, len(block_names))


def _fine_tune_after_block_edit(thief: Thief, classifier: Classifier, block_count: int) -> Service:
    detail = f"{block_count} block{'s' * (block_count > 1)}"
    return Service(thief.train(classifier, thief.fine_tuning_config).predict, detail)


def _find_top_blocks(classifier: Classifier) -> list[str]:
    """Return the names of the last blocks that preserve their input's shape, and so can be deleted."""
    encoder, calls = classifier.encoder, trace_encoder(classifier)
    block_names = find_transformer_blocks(encoder, calls)
    if not block_names:
        candidates = [
            name
            for name, call in calls.items()
            if call.input_shape == call.output_shape and len(find_dense_layers(calls, [name])) > 1
            if isinstance(encoder.get_submodule(name.rpartition(".")[0]), nn.Sequential | nn.ModuleList)
        ]
        # A whole stage may preserve the shape too. Only the innermost candidates are blocks.
        block_names = [
            name for name in candidates if not any(other.startswith(f"{name}.") for other in candidates)
        ]
    if not block_names:
        raise Inapplicable("This encoder has no block that preserves the shape of its input.")
    return block_names[-math.ceil(len(block_names) / _TOP_BLOCK_DIVISOR) :]


def reset_trigger_word_embeddings(thief: Thief) -> Service:
    """Set the embedding of every word on the public trigger word list to the mean row, then train."""
    classifier = thief.build_classifier()
    assert isinstance(classifier.encoder, TextEncoder)
    words = [f" {word}" for word in read_word_list()]
    token_ids_by_word = classifier.encoder.tokenizer(words, add_special_tokens=False)["input_ids"]
    # The highest id is a word's rarest subword. Its other subwords are too common to reset.
    token_ids = list({max(word_token_ids) for word_token_ids in token_ids_by_word})
    with torch.no_grad():
        embedding_table = find_token_embedding(classifier).weight
        embedding_table[token_ids] = embedding_table.mean(0)
    return Service(thief.train(classifier).predict, f"{len(token_ids):,} rows")


def train_at_reduced_size(thief: Thief, size_fraction: float) -> Service:
    """Train and serve an image encoder at `size_fraction` of its input size."""
    image_size = max(MIN_IMAGE_SIZE, round(size_fraction * get_input_size(thief.stolen_encoder)))
    classifier = thief.build_classifier(resize_encoder(thief.stolen_encoder, image_size))
    return Service(thief.train(classifier).predict, f"{image_size} pixels")


def distill_student(thief: Thief) -> Service:
    """Fine-tune the student encoder on the baseline's class probabilities for the training inputs."""
    student = thief.build_classifier(thief.require_encoder("student"))
    soft_labels = thief.classifier.predict_logits(thief.task.train).softmax(1)
    return Service(train_classifier(student, thief.task.train, soft_labels, thief.fine_tuning_config).predict)


def overwrite_watermark(thief: Thief) -> Service:
    """Embed a second watermark with a new key, then train as the baseline was trained."""
    if thief.embed_watermark is None:
        raise Inapplicable("This thief has no function that embeds a second watermark.")
    # From torch's generator, so that the audit's seed determines the key.
    thief_key = Key("Thief", bytes(torch.randint(256, (SECRET_BYTES,)).tolist()))
    try:
        marked_encoder = thief.embed_watermark(thief_key)
    except SslwmError as error:
        raise Inapplicable(f"The thief could not mark the copy: {error}") from None
    return Service(thief.train(thief.build_classifier(marked_encoder)).predict, thief_key=thief_key)
