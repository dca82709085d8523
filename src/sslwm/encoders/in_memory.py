"""Save a module in memory to a directory, so that marking reads the saved files and never modifies it."""

import copy
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model
from torch import nn

from sslwm.encoders.protocol import DEFAULT_MAX_TOKENS, Encoder, ImageEncoder, TextEncoder, TextModelInfo
from sslwm.encoders.source import Loader
from sslwm.errors import SslwmError

_WEIGHT_FILE_NAME = "model.safetensors"


def save_module(model: nn.Module, preprocess: Any, output_directory: Path) -> Loader | None:
    """Save `model`, and return its loader, or None if it was saved in its library's own format."""
    # A sentence-transformers model contains its preprocessing. A transformers model is saved beside it.
    components: list[Any] = (
        [model] if hasattr(model, "encode") and preprocess is None else [model, preprocess]
    )
    if all(hasattr(component, "save_pretrained") for component in components):
        for component in components:
            component.save_pretrained(str(output_directory))
        return None
    if preprocess is None and not hasattr(model, "pretrained_cfg"):
        raise SslwmError(
            "A model in memory needs its preprocessing. Pass preprocess= a tokenizer, an image processor, "
            "or a function from a PIL image to a tensor."
        )
    save_model(model, str(output_directory / _WEIGHT_FILE_NAME))

    def load_encoder(directory: Path) -> Encoder:
        model_copy = copy.deepcopy(model).cpu()
        load_model(model_copy, directory / _WEIGHT_FILE_NAME)
        if preprocess is None:
            from sslwm.encoders.timm_models import TimmEncoder

            return TimmEncoder(model_copy)
        if hasattr(preprocess, "all_special_ids"):
            return _create_text_encoder(model_copy, copy.deepcopy(preprocess))
        if hasattr(model_copy, "encode_image"):
            from sslwm.encoders.open_clip_models import OpenClipEncoder

            return OpenClipEncoder(model_copy, preprocess)
        return ImageEncoder(model_copy, preprocess)

    return load_encoder


def _create_text_encoder(model: nn.Module, tokenizer: Any) -> TextEncoder:
    # Imported here, since transformers is slow to import.
    from sslwm.encoders.backbones import configure_padding, is_causal_model

    configure_padding(tokenizer)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    row_count = max((table.num_embeddings for table in tables), default=None)
    info = TextModelInfo(
        max_tokens=min(tokenizer.model_max_length, DEFAULT_MAX_TOKENS),
        embedding_row_count=row_count,
        is_causal=is_causal_model(model.float().eval(), row_count or len(tokenizer)),
    )
    return TextEncoder(model, tokenizer, info)
