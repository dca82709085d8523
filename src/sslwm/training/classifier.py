"""A downstream classifier: an encoder followed by a linear or MLP head."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from sslwm.constants import TextPair
from sslwm.encoders.protocol import Batch, Encoder, TextEncoder
from sslwm.training.layers import EPSILON
from sslwm.training.runtime import DEFAULT_BATCH_SIZE, Runtime

# On a CPU, a batch with more pixels does not fit in the cache and is slower.
_MAX_CPU_BATCH_PIXELS = 8 * 224**2
_MAX_CPU_BATCH_SIZE = 256


class FeatureStandardizer(nn.Module):
    """Subtracts each feature's mean and divides by one overall std. It is the identity until `fit`."""

    mean: Tensor
    std: Tensor

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_size))
        self.register_buffer("std", torch.ones(()))

    def fit(self, features: Tensor) -> None:
        """Estimate the statistics from `features` of shape (samples, feature_size)."""
        self.mean.copy_(features.mean(0))
        self.std.copy_(features.var(0).mean().sqrt() + EPSILON)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class Classifier(nn.Module):
    """An encoder that runs in the runtime's precision, and a head that runs in float32.

    `head[0]` is a FeatureStandardizer and `head[-1]` is the linear layer that outputs the logits.

    Args:
        encoder: Used directly, not copied.
        example: Any input sample. It determines the feature size and the inference batch size.
        class_count: Number of logits.
        runtime: The device and precision.
        hidden_sizes: Widths of the head's hidden ReLU layers.
    """

    def __init__(
        self,
        encoder: Encoder,
        example: Any,
        class_count: int,
        runtime: Runtime,
        hidden_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.encoder = encoder.to(runtime.device).requires_grad_().eval()
        for layer in encoder.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self._runtime = runtime
        self.example, self.batch_size = example, DEFAULT_BATCH_SIZE
        if runtime.device.type == "cpu" and (pixels := self.prepare([example]).get("pixels")) is not None:
            self.batch_size = max(1, min(_MAX_CPU_BATCH_PIXELS // pixels[0, 0].numel(), _MAX_CPU_BATCH_SIZE))
        sizes = [self.extract_features([example]).shape[1], *hidden_sizes]
        layers = [layer for shape in pairwise(sizes) for layer in (nn.Linear(*shape), nn.ReLU())]
        self.head = nn.Sequential(FeatureStandardizer(sizes[0]), *layers, nn.Linear(sizes[-1], class_count))
        self.to(runtime.device).eval()

    def prepare(self, samples: Sequence[Any]) -> Batch:
        """Preprocess `samples` into one batch. The two texts of a pair are joined by the separator token."""
        if isinstance(self.encoder, TextEncoder):
            separator = f" {self.encoder.tokenizer.sep_token or ''} "
            samples = [separator.join(text) if isinstance(text, TextPair) else text for text in samples]
        return self.encoder.prepare(samples)

    def forward_features(self, batch: Batch) -> Tensor:
        """Return (batch, feature_size): mean-pooled token states, or an image encoder's first output."""
        if "pixels" in batch:
            batch = {"pixels": batch["pixels"].contiguous(memory_format=torch.channels_last)}
        with self._runtime.autocast():
            outputs: dict[str, Tensor] = self.encoder(batch)
        is_mean_pooled = self.encoder.modality == "text" and "mean" in outputs
        return (outputs["mean"] if is_mean_pooled else next(iter(outputs.values()))).float()

    def forward(self, batch: Batch) -> Tensor:
        """Return logits of shape (batch, class_count)."""
        logits: Tensor = self.head(self.forward_features(batch))
        return logits

    def extract_features(self, samples: Sequence[Any]) -> Tensor:
        """Return (samples, feature_size), computed in batches and without gradients."""
        return self._run_batched(self.forward_features, samples)

    def predict_logits(self, samples: Sequence[Any]) -> Tensor:
        """Return (samples, class_count), computed in batches and without gradients."""
        return self._run_batched(self, samples)

    def predict(self, samples: Sequence[Any]) -> list[int]:
        """Return each sample's most likely class index."""
        return self.predict_logits(samples).argmax(1).tolist()

    def clone(self) -> Self:
        return copy.deepcopy(self)

    @torch.no_grad()
    def _run_batched(self, forward: Callable[[Batch], Tensor], samples: Sequence[Any]) -> Tensor:
        """Batch texts of similar length together to reduce padding, and restore the input order."""
        order = get_lengths(samples).argsort(stable=True)
        outputs = [
            forward(self.prepare([samples[index] for index in indices.tolist()]))
            for indices in order.split(self.batch_size)
        ]
        return torch.cat(outputs)[order.argsort()]


def get_lengths(samples: Sequence[Any]) -> Tensor:
    """Return each text's length in characters, and 0 for each image."""
    return torch.tensor(
        [len("".join(sample)) if isinstance(sample, str | TextPair) else 0 for sample in samples]
    )
