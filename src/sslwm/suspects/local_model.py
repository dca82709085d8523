"""A PyTorch model or a LoRA adapter as a suspect. Code that comes with the model is never run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from PIL.Image import Image
from pydantic import JsonValue
from torch import Tensor

from sslwm.constants import Modality, TextPair
from sslwm.encoders.heads import InferenceModel, load_with_head
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.protocol import Encoder, TextEncoder
from sslwm.errors import SslwmError
from sslwm.suspects.function import Predict
from sslwm.suspects.local_suspect import LocalSuspect, ModelLocation, hash_model_files, locate_base_model
from sslwm.suspects.options import AnswerKind, SuspectOptions

# An encoder's outputs, starting with the one that an embedding service is most likely to return.
_OUTPUT_PREFERENCE = ("sentence", "projection", "features", "mean")
# A token classifier's label for a token outside every entity.
_OUTSIDE_LABEL = "O"


def open_local_model(
    location: ModelLocation, options: SuspectOptions, tower: Modality | None, *, use_head: bool
) -> LocalSuspect:
    """A model answers with the output of its head if it has one and `use_head` is set, else with vectors."""
    identity: dict[str, JsonValue] = {"kind": "model", **location.get_settings()}
    if location.is_adapter:
        base = locate_base_model(location)
        identity["version"] = hash_model_files(location)
        model = _load_adapted_model(location, base, tower)
        identity["base"] = base.canonical_name if base.repository else base.name
        identity["base_version"] = hash_model_files(base)
    else:
        # Loading comes first, since it refuses an unsupported model before its weights are downloaded.
        model = _load_model(location.canonical_name, tower)
        identity["version"] = hash_model_files(location)
    encoder = model.encoder.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    predict_samples: Predict = partial(_compute_embeddings, encoder)
    if model.labels and use_head:
        head = _Head(location.name, model, _make_labels_distinct(model.labels))
        predict_samples = head.select_output(options.answer)
    elif model.labels:
        identity["output"] = "encoder"
    is_grayscale = _get_channel_count(encoder) == 1

    @torch.inference_mode()
    def predict(batch: list[Any]) -> Any:
        return predict_samples([image.convert("L") for image in batch] if is_grayscale else batch)

    return LocalSuspect(predict, identity, options, encoder.modality)


def _load_model(name: str, tower: Modality | None) -> InferenceModel:
    try:
        return load_with_head(open_model(name, ModelOptions(modality=tower)), trust_remote_code=False)
    except SslwmError as error:
        raise SslwmError(f"{error.cause}. Check the name, or wrap the model in a module:function.") from error


def _load_adapted_model(
    adapter: ModelLocation, base: ModelLocation, tower: Modality | None
) -> InferenceModel:
    # Imported here, since peft is slow to import.
    from sslwm.suspects.lora_adapter import save_merged_model

    # Windows cannot delete weights that are still memory-mapped.
    with TemporaryDirectory(prefix="sslwm-merged-", ignore_cleanup_errors=True) as directory:
        save_merged_model(adapter, base, Path(directory))
        return _load_model(directory, tower)


@dataclass(frozen=True)
class _Head:
    """The outputs of the classification or regression head of `model`, which has one label for each logit."""

    model_name: str
    model: InferenceModel
    labels: list[str]

    def select_output(self, answer_kind: AnswerKind) -> Predict:
        """Return the method that answers as a deployment of the model would."""
        network = self.model.encoder.model
        if type(network).__name__.endswith("ForTokenClassification"):
            return self.compute_token_logits if answer_kind == "vector" else self.predict_token_labels
        if len(self.labels) == 1 or self.model.is_regression or answer_kind == "vector":
            return self.compute_logits
        problem_type = getattr(getattr(network, "config", None), "problem_type", None)
        is_multi_label = problem_type == "multi_label_classification"
        return self.predict_tags if is_multi_label and answer_kind == "auto" else self.predict_labels

    def compute_logits(self, samples: list[Any]) -> Tensor:
        logits = self.model.compute_logits(samples)
        # argmax would turn a row of NaN into a label.
        if not logits.isfinite().all():
            raise SslwmError(
                f"The model {self.model_name} outputs NaN or infinity. Check that its weights are intact."
            )
        return logits

    def predict_labels(self, samples: list[Any]) -> list[str]:
        return [self.labels[index] for index in self.compute_logits(samples).argmax(dim=1).tolist()]

    def predict_tags(self, samples: list[Any]) -> list[set[str]]:
        """Return, for each sample, the labels whose sigmoid probability is over one half."""
        rows = self.compute_logits(samples).tolist()
        return [{label for label, logit in zip(self.labels, row, strict=True) if logit > 0} for row in rows]

    def compute_token_logits(self, samples: list[Any]) -> list[Tensor]:
        """Return the logits of each sample without its padding, of shape (token_count, label_count)."""
        encoder = cast(TextEncoder, self.model.encoder)
        masks = encoder.tokenize(samples)["attention_mask"].bool()
        return [logits[mask] for logits, mask in zip(self.compute_logits(samples), masks, strict=True)]

    def predict_token_labels(self, samples: list[Any]) -> list[list[dict[str, Any]]]:
        """Return the labelled tokens of each text, with the fields of transformers' pipeline."""
        encoder = cast(TextEncoder, self.model.encoder)
        texts = _join_pairs(samples)
        encodings = encoder.tokenizer(
            texts, truncation=True, max_length=encoder.max_tokens, return_offsets_mapping=True
        )
        return [
            self._label_tokens(text, offsets, logits)
            for text, offsets, logits in zip(
                texts, encodings["offset_mapping"], self.compute_token_logits(texts), strict=True
            )
        ]

    def _label_tokens(
        self, text: str, offsets: list[tuple[int, int]], logits: Tensor
    ) -> list[dict[str, Any]]:
        scores, indices = logits.softmax(dim=1).max(dim=1)
        return [
            {
                "entity": self.labels[index],
                "score": score,
                "word": text[start:end],
                "start": start,
                "end": end,
            }
            for (start, end), score, index in zip(offsets, scores.tolist(), indices.tolist(), strict=True)
            # A special token covers no characters.
            if start < end and self.labels[index] != _OUTSIDE_LABEL
        ]


def _compute_embeddings(encoder: Encoder, samples: list[Any]) -> Tensor:
    """Return the encoder's preferred output, of shape (N, C)."""
    outputs: dict[str, Tensor] = encoder(encoder.prepare(_join_pairs(samples)))
    return next(outputs[name] for name in _OUTPUT_PREFERENCE if name in outputs)


def _join_pairs(samples: list[str | TextPair | Image]) -> list[Any]:
    return [" ".join(sample) if isinstance(sample, TextPair) else sample for sample in samples]


def _get_channel_count(encoder: Encoder) -> int | None:
    """Return the input channels of an image model's first convolution, or None if it has none."""
    convolutions = (module for module in encoder.modules() if isinstance(module, torch.nn.Conv2d))
    return next((module.in_channels for module in convolutions if encoder.modality == "image"), None)


def _make_labels_distinct(labels: Iterable[object]) -> list[str]:
    """Append its class index to each repeated name. Classes that share a name would count as one answer."""
    names = [str(label) for label in labels]
    name_counts = Counter(names)
    return [name if name_counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
