"""A suspect's stored settings as labelled rows, for a reader who does not know the field names."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import JsonValue

from sslwm.constants import Modality

# By field name, in display order. Other fields follow under their own names.
_LABELS = {
    "kind": "Kind of suspect",
    "name": "Name",
    "url": "Web address",
    "revision": "Published version",
    "version": "Digest of its files",
    "sha256": "Digest of its file",
    "graph": "Model file",
    "external_data_sha256": "Digest of its weights",
    "tokenizer_sha256": "Digest of its vocabulary",
    "base": "Base model that it modifies",
    "base_version": "Digest of the base model",
    "output": "Output tested",
    "api": "Name of its query format",
    "request": "Form of a query",
    "pair_request": "Form of a query with two texts",
    "documents": "Documents that it ranked",
    "reply_path": "Part of each answer used",
    "answer": "Answers read as",
    "image_format": "Images sent as",
    "pixels": "Images sent as numbers",
}
# By field name and stored value.
_VALUE_DESCRIPTIONS = {
    ("kind", "service"): "An online service",
    ("kind", "by hand"): "A service whose answers the verifier entered by hand",
    ("kind", "function"): "A program on the verifier's computer",
    ("kind", "model"): "A model whose files the verifier ran",
    ("kind", "onnx"): "A model in the ONNX file format, which the verifier ran",
    ("output", "encoder"): "The vectors of its encoder",
    ("answer", "auto"): "Whichever form they had",
    ("answer", "label"): "Labels",
    ("answer", "scores"): "One score for each label",
    ("answer", "vector"): "Vectors",
    ("image_format", "png"): "PNG files",
    ("image_format", "jpeg"): "JPEG files",
    ("layout", "chw"): "by colour, then by position",
    ("layout", "hwc"): "by position, then by colour",
}
# The fields of `pixels`.
_NESTED_LABELS = {"layout": "ordered", "mean": "shifted by", "std": "divided by"}
# Fields that a service stores but that have no effect on inputs of this modality.
_UNUSED_FIELDS: dict[Modality, set[str]] = {"text": {"image_format", "pixels"}, "image": {"pair_request"}}


class SettingRow(NamedTuple):
    label: str
    value: str


def describe_suspect_settings(settings: Mapping[str, JsonValue], modality: Modality) -> list[SettingRow]:
    """Return one row for each field that is set, and that applies to inputs of `modality`."""
    names = [*(name for name in _LABELS if name in settings), *sorted(settings.keys() - _LABELS.keys())]
    return [
        SettingRow(_LABELS.get(name, name.replace("_", " ")), value)
        for name in names
        if name not in _UNUSED_FIELDS[modality] and (value := _describe_value(name, settings[name]))
    ]


def _describe_value(name: str, value: JsonValue) -> str:
    """Return "" for a value that is null or empty."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case str():
            return _VALUE_DESCRIPTIONS.get((name, value), value)
        case list():
            return ", ".join(filter(None, (_describe_value(name, item) for item in value)))
        case dict():
            fields = ((field, _describe_value(field, item)) for field, item in value.items())
            return "; ".join(f"{_NESTED_LABELS.get(field, field)} {text}" for field, text in fields if text)
    return str(value)
