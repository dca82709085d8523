"""Merge a LoRA adapter into its base model, so that it loads like any other model directory."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig, PeftModel, load_peft_weights
from torch import Tensor

from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.model_files import select_model_files
from sslwm.encoders.source import translate_loading_errors
from sslwm.errors import SslwmError
from sslwm.suspects.local_suspect import ModelLocation

_CONFIG_PATH = Path("config.json")
# peft puts this before the name of each stored tensor.
_TENSOR_PREFIX = "base_model.model."
# The transformers class that each of peft's task types is trained on, where that class has a head.
_TASK_CLASS_NAMES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
# The layer that outputs a classifier's logits, in order of preference.
_LOGIT_WEIGHT_NAMES = (
    *("classifier.out_proj.weight", "classification_head.out_proj.weight"),
    *("classifier.weight", "classifier.1.weight", "score.weight"),
)


def save_merged_model(adapter: ModelLocation, base: ModelLocation, output_directory: Path) -> None:
    """Write `base` with `adapter` merged into its weights. The adapter's files must have been downloaded.

    The adapter's own tokenizer, image processor and sentence-transformers modules replace those of the base.
    """
    base_source = open_model(base.canonical_name, ModelOptions())
    with translate_loading_errors(adapter.name):
        config = _read_lora_config(adapter)
        stored_tensors = load_peft_weights(str(adapter.tree.root), "cpu")
        tensors = {name.removeprefix(_TENSOR_PREFIX): tensor for name, tensor in stored_tensors.items()}
        model, missing_names = _load_base_model(base_source.directory, config, tensors)
        # By default, peft only warns about tensors that fit no layer, and the base alone would be tested.
        adapted_model = PeftModel.from_pretrained(
            model, adapter.tree.root, config=config, torch_device="cpu", strict_adapter_check="error"
        )
        merged_model = adapted_model.merge_and_unload(safe_merge=True)
        # Randomly initialized tensors are left out, so that the loader refuses a model that needs them.
        state = {
            name: tensor for name, tensor in merged_model.state_dict().items() if name not in missing_names
        }
        merged_model.save_pretrained(output_directory, state_dict=state)
        support_files = dict.fromkeys(base_source.files.support_files, base_source.directory)
        support_files |= dict.fromkeys(select_model_files(adapter.tree).support_files, adapter.tree.root)
    for path, source_directory in support_files.items():
        if path != _CONFIG_PATH:
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_directory / path, output_directory / path)


def _read_lora_config(adapter: ModelLocation) -> LoraConfig:
    config = PeftConfig.from_pretrained(str(adapter.tree.root))
    if not isinstance(config, LoraConfig):
        raise SslwmError(
            f"{adapter.name} is an adapter of type {type(config).__name__}, not LoRA. "
            "Merge it into its base model."
        )
    # With `megatron_config`, peft imports a module that the config names. Merging does not need it.
    config.megatron_config = None
    return config


def _load_base_model(directory: Path, config: LoraConfig, tensors: dict[str, Tensor]) -> tuple[Any, set[str]]:
    """Return the base with the adapter's type of head, and the weights that it and `tensors` both lack."""
    base_config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if logit_name := next((name for name in _LOGIT_WEIGHT_NAMES if name in tensors), None):
        base_config.num_labels = len(tensors[logit_name])
    model, loading_info = _select_model_class(config, base_config, list(tensors)).from_pretrained(
        directory,
        config=base_config,
        dtype=torch.float32,
        # The adapter's head may replace one of another size.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    random_names = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
    return model, random_names - tensors.keys()


def _select_model_class(config: LoraConfig, base_config: Any, tensor_names: list[str]) -> Any:
    """Return the transformers class whose module names the adapter's `tensor_names` refer to."""
    # peft records the class only if the config has no task type.
    recorded_name = (config.auto_mapping or {}).get("base_model_class", "")
    if model_class := getattr(
        transformers, _TASK_CLASS_NAMES.get(config.task_type or "", recorded_name), None
    ):
        return model_class
    saved_class = getattr(transformers, (base_config.architectures or [""])[0], transformers.AutoModel)
    backbone_prefix = f"{getattr(saved_class, 'base_model_prefix', '')}."
    has_head = any(name.startswith(backbone_prefix) for name in tensor_names)
    return saved_class if has_head else transformers.AutoModel
