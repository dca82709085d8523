"""The adapter for sentence-transformers models, whose "sentence" output equals that of `encode`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Router
from sentence_transformers.util import batch_to_device
from transformers import PreTrainedModel

from sslwm.constants import Modality
from sslwm.encoders.backbones import (
    configure_padding,
    get_text_backbone,
    inspect_text_backbone,
    validate_vocabulary,
)
from sslwm.encoders.file_trees import FileTree
from sslwm.encoders.model_files import list_custom_module_classes
from sslwm.encoders.protocol import Batch, BatchOutputs, Encoder, Outputs, TextEncoder, split_logits
from sslwm.errors import SslwmError


class SentenceEncoder(TextEncoder):
    """The outputs are those of a Router's default route. Each other text route counts as a head."""

    outputs_sentence_embeddings = True

    @property
    def backbone(self) -> Any:
        return _find_backbone(self.model)

    def prepare(self, samples: Sequence[str]) -> Batch:
        features = self._preprocess_texts(samples)
        batch = {name: features[name] for name in ("input_ids", "attention_mask")}
        if "prompt_length" in features:
            # Pooling omits this many leading tokens if its `include_prompt` is false.
            batch["prompt_length"] = torch.full((len(samples),), features["prompt_length"])
        return self._finalize_batch(batch)

    def forward(self, batch: Batch) -> Outputs:
        # `encode` would disable gradients.
        features = self.model(dict(batch))
        pooled_tokens = self.pool_tokens(features["token_embeddings"], batch)
        return {"sentence": features["sentence_embedding"][:, : self.model.truncate_dim], **pooled_tokens}

    def compute_all_outputs(self, samples: Sequence[Any], sample_seeds: Sequence[int]) -> BatchOutputs:
        heads = {}
        for route in _list_other_text_routes(self.model):
            features = batch_to_device(self._preprocess_texts(samples, task=route), self.device)
            embeddings = self.model(features, task=route)["sentence_embedding"]
            heads[f"{route}_route"] = split_logits(embeddings[:, : self.model.truncate_dim])
        return BatchOutputs(self(self.prepare(samples)), heads)

    def _preprocess_texts(self, texts: Sequence[str], **routing: str) -> dict[str, Any]:
        prompt = self.model.prompts.get(self.model.default_prompt_name)
        features: dict[str, Any] = self.model.preprocess(list(texts), prompt=prompt, **routing)
        return features


def load_encoder(directory: Path, trust_remote_code: bool, modality: Modality | None = None) -> Encoder:
    try:
        model = SentenceTransformer(
            str(directory),
            device="cpu",
            trust_remote_code=trust_remote_code,
            model_kwargs={"dtype": torch.float32},
        )
    except ValueError as error:
        if trust_remote_code or not (class_names := list_custom_module_classes(FileTree(directory))):
            raise
        raise SslwmError(
            f"{directory} needs the third-party class {class_names[0]!r}. "
            "If you trust it, pass --trust-remote-code."
        ) from error
    for router in _list_routers(model):
        router.default_route = router.default_route or next(iter(router.sub_modules))
    backbone = _find_backbone(model.eval())
    if backbone is None:
        raise SslwmError(
            f"The sentence-transformers model {directory} is not built on a text transformer. "
            "Give one that is, or the directory of the model inside it."
        )
    input_module = _get_input_module(model)
    validate_vocabulary(input_module.tokenizer, directory)
    configure_padding(input_module.tokenizer)
    info = inspect_text_backbone(backbone, input_module.tokenizer)
    max_tokens = getattr(input_module, "max_seq_length", None) or info.max_tokens
    return SentenceEncoder(model, input_module.tokenizer, replace(info, max_tokens=max_tokens))


def _get_input_module(model: Any) -> Any:
    """Return the module that reads a text when no task is given."""
    module = model[0]
    return module.sub_modules[module.default_route][0] if module in _list_routers(model) else module


def _find_backbone(model: Any) -> Any:
    """Return the text backbone of the input module, or None if it has none."""
    modules = _get_input_module(model).modules()
    network = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    is_two_tower_model = hasattr(network, "get_text_features")
    if network is None or is_two_tower_model or network.main_input_name != "input_ids":
        return None
    return get_text_backbone(network)


def _list_routers(model: Any) -> list[Any]:
    return [module for module in model if isinstance(module, Router)]


def _list_other_text_routes(model: Any) -> list[str]:
    return [
        route
        for router in _list_routers(model)
        for route, modules in router.sub_modules.items()
        if route != router.default_route and "text" in getattr(modules[0], "modalities", ["text"])
    ]
