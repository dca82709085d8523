"""Load a model for inference with its classification head, and check that its weights are all stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModel

from sslwm.encoders import transformers_models
from sslwm.encoders.backbones import get_base_model
from sslwm.encoders.file_trees import FileTree
from sslwm.encoders.model_files import read_json
from sslwm.encoders.protocol import Encoder, TextEncoder, get_first_tensor
from sslwm.encoders.source import ModelSource
from sslwm.encoders.transformers_text import TransformersTextEncoder
from sslwm.encoders.transformers_vision import TransformersImageEncoder
from sslwm.encoders.weight_files import compute_fingerprint, read_weight_file
from sslwm.errors import SslwmError

_CONFIG_PATH = Path("config.json")
_CLASSIFIER_SUFFIXES = ("ForSequenceClassification", "ForTokenClassification", "ForImageClassification")

TransformersEncoder = TransformersTextEncoder | TransformersImageEncoder


@dataclass(frozen=True)
class InferenceModel:
    """`labels` has a name for each logit of the model's classification head, and is empty without one."""

    encoder: Encoder
    labels: Sequence[object] = ()
    is_regression: bool = False

    def compute_logits(self, samples: Sequence[Any]) -> Tensor:
        """Return the classification head's output (N, label_count), or (N, T, label_count) for tokens."""
        encoder = self.encoder
        if isinstance(encoder, TextEncoder):
            # Unlike `prepare`, `tokenize` keeps the token types, which separate the texts of a pair.
            output = encoder.model(**encoder.tokenize(samples))
        elif isinstance(encoder, TransformersImageEncoder):
            output = encoder.model(**encoder.build_model_inputs(encoder.prepare(samples)))
        else:
            output = encoder.model(encoder.prepare(samples)["pixels"])
        logits = get_first_tensor(output)
        assert logits is not None
        return logits


def load_with_head(source: ModelSource, trust_remote_code: bool) -> InferenceModel:
    """Load `source` so that no output is random or depends on the other inputs of its batch."""
    # A config.json beside a checkpoint file does not describe it.
    has_config = _CONFIG_PATH in source.files.loader_files
    config = read_json(FileTree(source.directory), _CONFIG_PATH, dict) if has_config else {}
    is_classifier = (config.get("architectures") or [""])[0].endswith(_CLASSIFIER_SUFFIXES)
    model = (_load_classifier if is_classifier else _load_encoder)(source, config, trust_remote_code)
    _make_outputs_independent(model.encoder)
    return model


def _find_missing_module_weights(directory: Path, trust_remote_code: bool) -> list[str]:
    """Return the weights of a sentence-transformers module that transformers initializes at random."""
    _, loading_info = AutoModel.from_pretrained(
        directory, output_loading_info=True, trust_remote_code=trust_remote_code
    )
    # sentence-transformers uses no pooler, and only the encoder of an encoder-decoder.
    unused_prefixes = ("pooler.", "decoder.")
    return sorted(name for name in loading_info["missing_keys"] if not name.startswith(unused_prefixes))


def _list_missing_backbone_weights(encoder: TransformersEncoder) -> list[str]:
    model = encoder.model
    prefix = "" if get_base_model(model) is model else f"{model.base_model_prefix}."
    return [
        name for name in encoder.heads.missing_weights if name.startswith(prefix) and "pooler." not in name
    ]


def _load_classifier(source: ModelSource, config: dict[str, Any], trust_remote_code: bool) -> InferenceModel:
    # The directory may have a modules.json, but SentenceTransformer would drop the head.
    loader = partial(transformers_models.load_encoder, trust_remote_code=trust_remote_code)
    encoder = replace(source, loader=loader).load()
    assert isinstance(encoder, TransformersEncoder)
    _reject_missing_weights(source, encoder.heads.missing_weights)
    labels = [label for _, label in sorted(encoder.model.config.id2label.items())]
    return InferenceModel(encoder, labels, config.get("problem_type") == "regression")


def _load_encoder(source: ModelSource, config: dict[str, Any], trust_remote_code: bool) -> InferenceModel:
    """Load any model but a transformers classifier. Of these, only a timm model can have labels."""
    encoder = source.load()
    if isinstance(encoder, TransformersEncoder):
        _reject_missing_weights(source, _list_missing_backbone_weights(encoder))
    for weight_set in source.files.weight_sets:
        if weight_set.is_required:
            module_directory = source.directory / weight_set.paths[-1].parent
            _reject_missing_weights(source, _find_missing_module_weights(module_directory, trust_remote_code))
    if "architecture" not in config or not (class_count := getattr(encoder.model, "num_classes", 0)):
        return InferenceModel(encoder)
    _validate_timm_classifier(source, encoder.model)
    label_names = config.get("label_names")
    if not isinstance(label_names, list) or len(label_names) != class_count:
        label_names = list(range(class_count))
    return InferenceModel(encoder, label_names)


def _reject_missing_weights(source: ModelSource, missing_names: Sequence[str]) -> None:
    if missing_names:
        raise SslwmError(
            f"The weights of {source.name} lack {len(missing_names):,} tensors of its architecture, "
            f"such as {missing_names[0]}, so its answers would be random. Restore its weights."
        )


def _validate_timm_classifier(source: ModelSource, model: Any) -> None:
    """Raise SslwmError if timm reinitialized the head, as it does when the config's class counts disagree."""
    classifier = model.get_classifier()
    # A distilled model has two heads.
    weight = next((classifier[0] if isinstance(classifier, tuple) else classifier).parameters())
    stored_fingerprints = {
        compute_fingerprint(tensor)
        for path in source.files.weight_sets[0].tensor_files
        for tensor in read_weight_file(source.directory / path).tensors.values()
        if tensor.shape == weight.shape
    }
    if compute_fingerprint(weight) not in stored_fingerprints:
        raise SslwmError(
            f"The weights of {source.name} lack a head with num_classes={model.num_classes}, "
            "so its answers would be random. Correct its config.json."
        )


def _make_outputs_independent(encoder: Encoder) -> None:
    """Make each output depend on its whole input, and on nothing else in the batch."""
    if hasattr(getattr(encoder.model, "config", None), "mask_ratio"):
        # A masked autoencoder drops most patches, even in evaluation mode.
        encoder.model.config.mask_ratio = 0.0
