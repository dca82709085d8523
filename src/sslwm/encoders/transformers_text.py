"""The encoders for transformers text models and text towers."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from sslwm.encoders import head_outputs
from sslwm.encoders.backbones import get_text_backbone
from sslwm.encoders.head_outputs import StoredHeads
from sslwm.encoders.protocol import (
    Batch,
    BatchOutputs,
    Outputs,
    TextEncoder,
    TextModelInfo,
    get_first_tensor,
    split_logits,
)


class TransformersTextEncoder(TextEncoder):
    """An encoder, a decoder, or the encoder of an encoder-decoder."""

    def __init__(self, model: nn.Module, tokenizer: Any, info: TextModelInfo, heads: StoredHeads) -> None:
        super().__init__(model, tokenizer, info)
        self.heads = heads

    @property
    def backbone(self) -> Any:
        return get_text_backbone(self.model)

    def compute_all_outputs(self, samples: Sequence[Any], sample_seeds: Sequence[int]) -> BatchOutputs:
        # Unlike `prepare`, `tokenize` keeps the token types, which separate the texts of a pair.
        tokens = self.tokenize(samples)
        backbone_output, heads = self._head_runner(
            self, head_outputs.TextBatch(samples, sample_seeds, tokens)
        )
        if pooler := self.heads.pooler:
            heads["pooler_output"] = split_logits(pooler.to(self.device)(get_first_tensor(backbone_output)))
        return BatchOutputs(self.pool_tokens(backbone_output, tokens), heads)

    @cached_property
    def _head_runner(self) -> head_outputs.TextHeadRunner:
        return head_outputs.select_text_head(self, self.heads.missing_weights)


class TextTowerEncoder(TransformersTextEncoder):
    """The text tower of CLIP or SigLIP. "projection" is the vector that is compared with an image's."""

    outputs_sentence_embeddings = True

    def forward(self, batch: Batch) -> Outputs:
        # SigLIP's tokenizer returns no attention mask, so that its model attends to the padding.
        inputs = {name: tensor for name, tensor in batch.items() if name in self.tokenizer.model_input_names}
        output = getattr(self.model, "get_text_features", self.model)(**inputs)
        projection = output.text_embeds if "text_embeds" in output else output.pooler_output
        return {"projection": projection, **self.pool_tokens(output.last_hidden_state, batch)}

    def compute_all_outputs(self, samples: Sequence[Any], sample_seeds: Sequence[int]) -> BatchOutputs:
        return BatchOutputs(self(self.prepare(samples)))


def find_stored_pooler(
    model: Any, loading_info: dict[str, Any], directory: Path, trust_remote_code: bool
) -> nn.Module | None:
    """Return the module that maps token states to `pooler_output`, unless it is random or feeds a head."""
    if head_outputs.has_task_head(model) or any("pooler." in name for name in loading_info["missing_keys"]):
        return None
    if any("pooler.dense." in name for name in loading_info["unexpected_keys"]):
        # A masked language model discards the pooler, but AutoModel loads it for the model's users.
        model = AutoModel.from_pretrained(directory, dtype=torch.float32, trust_remote_code=trust_remote_code)
    pooler: nn.Module | None = getattr(model.base_model, "pooler", None)
    if isinstance(pooler, nn.Linear):
        # ALBERT selects the first token and applies the activation outside its pooler.
        return nn.Sequential(_FirstToken(), pooler, nn.Tanh())
    return pooler if hasattr(pooler, "dense") else None


class _FirstToken(nn.Module):
    def forward(self, states: Tensor) -> Tensor:
        return states[:, 0]
