"""The adapter for timm CNNs and vision transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor

from sslwm.constants import Modality
from sslwm.encoders.protocol import (
    Batch,
    BatchOutputs,
    Encoder,
    ImageEncoder,
    Outputs,
    pool_outputs,
    split_logits,
)


class TimmEncoder(ImageEncoder):
    """Outputs the classifier's input as "features", and also the pooled token states of a transformer."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, create_transform(**resolve_model_data_config(model)))

    def forward(self, batch: Batch) -> Outputs:
        return self._pool_states(self.model.forward_features(batch["pixels"]))

    def compute_all_outputs(self, samples: Sequence[Any], sample_seeds: Sequence[int]) -> BatchOutputs:
        states = self.model.forward_features(self.prepare(samples)["pixels"])
        has_classifier = getattr(self.model, "num_classes", 0)
        heads = {"logits": split_logits(self.model.forward_head(states))} if has_classifier else {}
        return BatchOutputs(self._pool_states(states), heads)

    def _pool_states(self, states: Tensor) -> Outputs:
        features = self.model.forward_head(states, pre_logits=True)
        return {"features": features, **(pool_outputs(states) if states.ndim == 3 else {})}


def load_encoder(directory: Path, trust_remote_code: bool, modality: Modality | None = None) -> Encoder:
    return TimmEncoder(timm.create_model(f"local-dir:{directory}", pretrained=True))
