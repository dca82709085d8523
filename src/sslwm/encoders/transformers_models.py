"""The adapter for transformers text models, vision models and two-tower models, with any head."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.models.auto import modeling_auto

from sslwm.constants import Modality
from sslwm.encoders.backbones import (
    configure_padding,
    get_text_backbone,
    inspect_text_backbone,
    validate_vocabulary,
)
from sslwm.encoders.head_outputs import StoredHeads
from sslwm.encoders.protocol import (
    Encoder,
)
from sslwm.encoders.transformers_text import TextTowerEncoder, TransformersTextEncoder, find_stored_pooler
from sslwm.encoders.transformers_vision import create_image_encoder
from sslwm.errors import SslwmError

# Text towers that are saved without their image tower.
_TEXT_TOWER_MODEL_TYPES = ("clip_text_model", "siglip_text_model", "siglip2_text_model")
# Weights that checkpoints commonly omit, and that no output depends on.
_UNUSED_WEIGHT = re.compile(r"mask_token|num_batches_tracked")


def load_encoder(directory: Path, trust_remote_code: bool, modality: Modality | None = None) -> Encoder:
    """Load the model with its head. Of two towers, the encoder is the one for `modality`, or else images."""
    config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
    model, loading_info = _select_model_class(config, trust_remote_code).from_pretrained(
        directory,
        # By default, transformers rounds the stored weights to the dtype that the config names.
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=trust_remote_code,
    )
    missing_weights = sorted(name for name in loading_info["missing_keys"] if not _UNUSED_WEIGHT.search(name))
    has_two_towers = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")
    reads_images = modality != "text" if has_two_towers else model.main_input_name == "pixel_values"
    if reads_images:
        processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=trust_remote_code)
        return create_image_encoder(model, processor, StoredHeads(missing_weights))
    if not has_two_towers and model.main_input_name != "input_ids":
        raise SslwmError(f"A {config.model_type} model reads neither images nor text. Give one that does.")
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    validate_vocabulary(tokenizer, directory)
    backbone = get_text_backbone(model)
    configure_padding(tokenizer, backbone.config.get_text_config())
    # Nothing is generated, so a key-value cache would only take memory.
    model.config.use_cache = backbone.config.get_text_config().use_cache = False
    info = inspect_text_backbone(backbone, tokenizer)
    if has_two_towers or config.model_type in _TEXT_TOWER_MODEL_TYPES:
        return TextTowerEncoder(model, tokenizer, info, StoredHeads(missing_weights))
    pooler = find_stored_pooler(model, loading_info, directory, trust_remote_code)
    return TransformersTextEncoder(model, tokenizer, info, StoredHeads(missing_weights, pooler))


def _select_model_class(config: Any, trust_remote_code: bool) -> Any:
    """Return the auto class that loads the trusted remote code, or else the class that saved the model."""
    auto_map = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    saved_name = (config.architectures or [""])[0]
    auto_names = ("AutoModel", f"AutoModelFor{saved_name.rpartition('For')[2]}")
    class_name = next((name for name in auto_names if name in auto_map), saved_name)
    return getattr(transformers, class_name, AutoModel)


def is_native_model_type(model_type: object) -> bool:
    """Return whether transformers has an implementation of `model_type`."""
    return model_type in modeling_auto.MODEL_MAPPING_NAMES


def matches_native_architecture(directory: Path) -> bool:
    """Return whether the backbone in `directory` has exactly the tensors of transformers' own class.

    Remote code often keeps the `model_type` of the architecture that it modifies. transformers would then
    initialize the missing tensors at random, and ignore the additional ones.
    """
    model, loading_info = AutoModel.from_pretrained(
        directory, ignore_mismatched_sizes=True, output_loading_info=True, trust_remote_code=False
    )
    backbone_modules = {name for name, _ in model.named_children()} - {"pooler"}
    differing_names = [
        *loading_info["missing_keys"],
        *loading_info["unexpected_keys"],
        *(name for name, *_ in loading_info["mismatched_keys"]),
    ]
    return not any(
        name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in backbone_modules
        for name in differing_names
    )
