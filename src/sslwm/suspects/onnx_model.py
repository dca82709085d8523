"""An ONNX graph as a suspect."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from sslwm.errors import MissingExtraError, SslwmError, describe_error
from sslwm.files import hash_bytes, hash_file
from sslwm.suspects.local_suspect import LocalSuspect, ModelLocation, build_onnx_error, list_external_data
from sslwm.suspects.onnx_inputs import InputAdapter, create_input_adapter
from sslwm.suspects.options import SuspectOptions

# Exporters' names for a model's final result. They often list hidden states before it.
_PREDICTION_OUTPUTS = ("logits", "sentence_embedding", "image_embeds", "text_embeds")
_FEATURE_MAP_RANK = 3


def open_onnx_model(location: ModelLocation, graph_path: Path, options: SuspectOptions) -> LocalSuspect:
    """Load a graph in `location.tree`. It answers with the output `options.reply_path`, or its result."""
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise MissingExtraError("An ONNX suspect", "onnx") from None
    tree = location.tree
    path, external_paths = tree.root / graph_path, list_external_data(tree, graph_path)
    tree.download_files(external_paths)
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise build_onnx_error(path, describe_error(error)) from None
    output_name = _select_output(path, [output.name for output in session.get_outputs()], options.reply_path)
    adapter = create_input_adapter(tree, graph_path, session.get_inputs(), options)

    # Unless the graph fixes its batch size, each run has one sample: a dynamically quantized graph's output
    # depends on the rest of its batch.
    def predict(batch: list[Any]) -> list[Any]:
        predictions = []
        for samples in batched(batch, adapter.batch_size, strict=False):
            feed = adapter.build_feed(samples + samples[-1:] * (adapter.batch_size - len(samples)))
            rows = _split_batch(session.run([output_name], feed)[0], adapter.batch_size)
            masks = feed.get("attention_mask", [None] * len(rows))
            predictions += [
                _pool_prediction(rows[index], masks[index], adapter, options) for index in range(len(samples))
            ]
        return predictions

    identity: dict[str, JsonValue] = {
        "kind": "onnx",
        **location.get_settings(),
        "sha256": hash_file(path).hex(),
    }
    if location.onnx_file is None:
        identity["graph"] = graph_path.as_posix()
    if external_paths:
        digests = b"".join(hash_file(tree.root / external_path) for external_path in external_paths)
        identity["external_data_sha256"] = hash_bytes(digests)
    identity |= {"output": output_name} | adapter.get_settings()
    return LocalSuspect(predict, identity, options, adapter.modality)


def _select_output(path: Path, output_names: Sequence[str], requested_name: str | None) -> str:
    if not requested_name:
        return next((name for name in output_names if name in _PREDICTION_OUTPUTS), output_names[0])
    if requested_name not in output_names:
        raise SslwmError(f"{path} has no output {requested_name!r}. Give --reply-path one of {output_names}.")
    return requested_name


def _split_batch(output: Any, batch_size: int) -> list[Any]:
    """Return the row of each sample in `output`: an array, or a sequence such as ZipMap gives."""
    if isinstance(output, np.ndarray) and output.shape[:1] == (batch_size,):
        return [output[index, ...] for index in range(batch_size)]
    if not isinstance(output, np.ndarray) and len(output) == batch_size:
        return list(output)
    if batch_size > 1:
        raise SslwmError(
            f"The ONNX output has the shape {np.shape(output)}, without a row for each of {batch_size} "
            "inputs. Name another output with --reply-path."
        )
    # The graph has squeezed the batch axis away, so index 0 would be only its first logit.
    return [output]


def _pool_prediction(
    row: Any, attention_mask: NDArray[Any] | None, adapter: InputAdapter, options: SuspectOptions
) -> Any:
    """Pool a feature map to a vector, and remove the padding from token states (T, C)."""
    if not isinstance(row, np.ndarray):
        return row
    if row.ndim == _FEATURE_MAP_RANK and adapter.modality == "image":
        return _pool_feature_map(row)
    if attention_mask is not None and row.ndim == 2 and len(row) == len(attention_mask):
        return row[attention_mask != 0]
    if row.ndim == 2 and row.shape[1] == 1 and adapter.modality == "image":
        return row[:, 0]
    # As a scalar, a score that saturates at 0.0 or 1.0 would be read as a label.
    return np.atleast_1d(row) if row.dtype.kind == "f" and options.answer == "auto" else row


def _pool_feature_map(feature_map: NDArray[Any]) -> NDArray[np.float64]:
    """Average (C, H, W) or (H, W, C) to (C,). Unless H equals W, C is taken to be the longer outer axis."""
    first, middle, last = feature_map.shape
    is_channels_last = last != middle and (first == middle or last > first)
    pooled: NDArray[np.float64] = feature_map.mean((0, 1) if is_channels_last else (1, 2), dtype=np.float64)
    return pooled
