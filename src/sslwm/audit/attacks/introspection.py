"""Find the layers of a classifier's encoder and observe their inputs, for any architecture."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from sslwm.training.classifier import Classifier
from sslwm.training.tracing import ModuleCalls, trace_calls

Layer = nn.Linear | nn.Conv2d
# The most samples from which an attack collects activation or gradient statistics.
CALIBRATION_SAMPLE_COUNT = 256


def trace_encoder(classifier: Classifier) -> ModuleCalls:
    """Return the encoder's module calls in one forward pass on the classifier's example input."""
    return trace_calls(classifier.encoder, classifier.prepare([classifier.example]))


def find_layers(classifier: Classifier) -> list[Layer]:
    """Return the encoder's linear layers and convolutions that a forward pass calls, in call order."""
    return [call.module for call in trace_encoder(classifier).values() if isinstance(call.module, Layer)]


def find_token_embedding(model: nn.Module) -> nn.Embedding:
    """Return the embedding table with the most rows."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return max(embeddings, key=lambda embedding: embedding.num_embeddings)


def observe_inputs(
    classifier: Classifier,
    layers: Iterable[Layer],
    samples: Sequence[Any],
    callback: Callable[[Layer, Tensor], object],
) -> None:
    """Encode the first CALIBRATION_SAMPLE_COUNT `samples`, calling `callback(layer, inputs)` per batch."""

    def forward_inputs(layer: Layer, arguments: tuple[Any, ...]) -> None:
        callback(layer, arguments[0])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(forward_inputs))
        classifier.extract_features(samples[:CALIBRATION_SAMPLE_COUNT])
