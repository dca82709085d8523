"""Find and inspect the backbone of a transformers model, and configure its tokenizer for batches."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from transformers.tokenization_utils_base import LARGE_INTEGER

from sslwm.encoders.protocol import DEFAULT_MAX_TOKENS, TextModelInfo, get_first_tensor
from sslwm.errors import SslwmError

# These pool the last position, padding or not, and were trained with every text padded to the full length.
_FIXED_LENGTH_MODEL_TYPES = ("siglip_text_model", "siglip2_text_model")
# The length of the two token sequences that test for causality.
_CAUSALITY_TEST_TOKENS = 8
# A relative change of the first token's state that is below this is rounding error.
_CAUSALITY_TOLERANCE = 1e-5


def get_base_model(model: Any) -> Any:
    """Return a transformers model without its head."""
    # DINOv3 has no head, but its `base_model` is its stack of blocks, without the embeddings.
    is_headless = type(model).__name__ == MODEL_MAPPING_NAMES.get(model.config.model_type)
    return model if is_headless else model.base_model


def get_image_backbone(model: Any) -> Any:
    """Return the module of a transformers model that maps pixels to token states or a feature map."""
    # A model that is built on CLIP or SigLIP has a vision tower, and no base model.
    return getattr(model, "vision_model", get_base_model(model))


def get_text_backbone(model: Any) -> Any:
    """Return the module of a transformers model that maps token ids to token states."""
    if hasattr(model, "get_text_features"):
        return model.text_model
    if model.config.is_encoder_decoder:
        return model.get_encoder()
    # The heads of OPT call its decoder directly, and not the base model around it.
    base_model = get_base_model(model)
    return getattr(base_model, "decoder", base_model)


def inspect_text_backbone(backbone: Any, tokenizer: Any) -> TextModelInfo:
    """Describe a transformers backbone, which must be in evaluation mode."""
    config = backbone.config.get_text_config()
    limits = [_count_usable_positions(backbone, config), tokenizer.model_max_length]
    # XLNet declares -1 positions, and a tokenizer without a limit declares a huge one.
    max_tokens = min((limit for limit in limits if 0 < limit < LARGE_INTEGER), default=DEFAULT_MAX_TOKENS)
    row_count = getattr(config, "vocab_size", None)
    return TextModelInfo(
        max_tokens,
        row_count,
        is_causal_model(backbone, row_count or len(tokenizer)),
        config.model_type in _FIXED_LENGTH_MODEL_TYPES,
    )


@torch.no_grad()
def is_causal_model(backbone: nn.Module, vocabulary_size: int) -> bool:
    """Return whether the first token's state is independent of the later tokens.

    This is measured, because a config or remote code can make a decoder architecture bidirectional.
    """
    # Special tokens are at either end of a vocabulary.
    first_id = vocabulary_size // 2
    input_ids = torch.full((2, _CAUSALITY_TEST_TOKENS), first_id)
    input_ids[1, 1:] -= 1
    states = get_first_tensor(backbone(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)))
    if states is None or states.ndim != 3:
        return False
    return bool((states[0, 0] - states[1, 0]).norm() < _CAUSALITY_TOLERANCE * states[0, 0].norm())


def configure_padding(tokenizer: Any, config: Any = None) -> None:
    """Make `tokenizer` pad on the right, and give it and the model's `config` a padding token if needed."""
    # Left padding shifts absolute positions, which makes a text's outputs depend on the rest of its batch.
    tokenizer.padding_side = "right"
    config_pad_id = getattr(config, "pad_token_id", None)
    if tokenizer.pad_token is None:
        # A decoder's classification head reads the last token that is not the padding token, so tokens that
        # rarely end a text come first.
        candidates = (config_pad_id, tokenizer.unk_token_id, tokenizer.bos_token_id, tokenizer.vocab_size - 1)
        pad_id = next(token_id for token_id in candidates if token_id in range(len(tokenizer)))
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    if config is not None and config_pad_id is None:
        config.pad_token_id = tokenizer.pad_token_id


def validate_vocabulary(tokenizer: Any, directory: Path) -> None:
    """Raise SslwmError for the empty tokenizer that transformers builds when its files are missing."""
    # An empty SentencePiece vocabulary still has its word separator.
    if len(tokenizer) <= len({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}) + 1:
        raise SslwmError(
            f"The tokenizer of {directory} has no vocabulary: tokenizer.json or its equivalent is missing. "
            "Put the model's tokenizer files in that directory."
        )


def _count_usable_positions(backbone: Any, config: Any) -> int:
    """Return the longest sequence that the position embeddings allow, or 0 if the config declares none."""
    for name, module in backbone.named_modules():
        # RoBERTa and MPNet number positions from one past the padding index.
        is_position_table = name.endswith("position_embeddings") and isinstance(module, nn.Embedding)
        if is_position_table and module.padding_idx is not None:
            return int(module.num_embeddings - module.padding_idx - 1)
    return getattr(config, "max_position_embeddings", None) or 0
