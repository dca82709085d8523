"""Convert samples to the shapes, channels and dtypes that an ONNX graph declares for its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from pydantic import JsonValue

from sslwm.constants import Modality, TextPair
from sslwm.encoders.file_trees import FileTree
from sslwm.encoders.model_files import read_json
from sslwm.errors import SslwmError, describe_error
from sslwm.files import hash_bytes
from sslwm.suspects.local_suspect import IMAGE_PROCESSOR_NAME, TOKENIZER_NAME, find_companion_file
from sslwm.suspects.options import Layout, SuspectOptions
from sslwm.suspects.preprocessing import IMAGE_MODES, MAX_PIXEL_VALUE, ImagePreprocessor

# The arrays of one inference run, by input name.
type InputFeed = dict[str, NDArray[Any]]
# The length of each axis. A name or None stands for any length.
type _Shape = Sequence[int | str | None]

# Limits on what a graph declares, which bound the memory of one feed.
MAX_BATCH_SIZE = 1024
MAX_IMAGE_SIDE = 4096
MAX_FEED_VALUES = 2**28

_MAX_TOKENS = 512
_POSITION_INPUT = "position_ids"
# For each other supported input of a text model, the attribute of a `tokenizers.Encoding` that it takes.
_ENCODING_ATTRIBUTES = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_PADDING_TOKENS = ("[PAD]", "<pad>")
_STRING_TYPE = "tensor(string)"
_NUMERIC_DTYPES: dict[str, np.dtype[Any]] = {
    "tensor(float16)": np.dtype("float16"),
    "tensor(float)": np.dtype("float32"),
    "tensor(double)": np.dtype("float64"),
    **{
        f"tensor({sign}int{bits})": np.dtype(f"{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
_RGB_CHANNEL_COUNT = 3
_IMAGE_RANK = 3
# int8 cannot hold 0 to 255, so quantized models subtract this from each pixel.
_INT8_PIXEL_OFFSET = 128
_WRAP_IN_FUNCTION = "Wrap it in a module:function."


class InputAdapter(Protocol):
    """Builds the feed of one run from `batch_size` samples: the size that the graph fixes, or else 1."""

    modality: ClassVar[Modality]

    @property
    def batch_size(self) -> int: ...

    def get_settings(self) -> dict[str, JsonValue]:
        """Return what, beside the graph, determines the model's inputs."""

    def build_feed(self, samples: Sequence[Any]) -> InputFeed: ...


@dataclass(frozen=True)
class _ImageAdapter:
    modality: ClassVar[Modality] = "image"
    batch_size: int
    input_name: str
    dtype: np.dtype[Any]
    preprocessor: ImagePreprocessor
    has_batch_axis: bool

    def get_settings(self) -> dict[str, JsonValue]:
        return {"pixels": self.preprocessor.model_dump(mode="json")}

    def build_feed(self, samples: Sequence[Image]) -> InputFeed:
        pixels = self.preprocessor.preprocess(samples)
        pixels = (pixels if self.dtype.kind == "f" else pixels.round()).astype(self.dtype)
        return {self.input_name: pixels if self.has_batch_axis else pixels[0]}


@dataclass(frozen=True)
class _StringAdapter:
    modality: ClassVar[Modality] = "text"
    batch_size: int
    input_name: str
    shape: _Shape

    def get_settings(self) -> dict[str, JsonValue]:
        return {}

    def build_feed(self, samples: Sequence[str | TextPair]) -> InputFeed:
        if isinstance(samples[0], TextPair) and list(self.shape[1:]) == [len(samples[0])]:
            return {self.input_name: np.array(samples, dtype=object)}
        texts = [" ".join(sample) if isinstance(sample, TextPair) else sample for sample in samples]
        return {self.input_name: np.array(texts, dtype=object).reshape(-1, *[1] * len(self.shape[1:]))}


@dataclass(frozen=True)
class _TokenAdapter:
    modality: ClassVar[Modality] = "text"
    batch_size: int
    dtypes: dict[str, np.dtype[Any]]
    tokenizer: Any
    tokenizer_digest: str

    def get_settings(self) -> dict[str, JsonValue]:
        return {"tokenizer_sha256": self.tokenizer_digest}

    def build_feed(self, samples: Sequence[str | TextPair]) -> InputFeed:
        encodings = self.tokenizer.encode_batch(samples)
        feed = {}
        for name, dtype in self.dtypes.items():
            if name == _POSITION_INPUT:
                values = np.array([range(len(encoding)) for encoding in encodings])
            else:
                values = np.array([getattr(encoding, _ENCODING_ATTRIBUTES[name]) for encoding in encodings])
            feed[name] = values.astype(dtype)
            if not np.array_equal(feed[name], values):
                raise SslwmError(
                    f"The ONNX input {name} has type {dtype}, which cannot hold the token id {values.max()}. "
                    f"Check that {TOKENIZER_NAME} is this model's."
                )
        return feed


def create_input_adapter(
    tree: FileTree, graph_path: Path, inputs: Sequence[Any], options: SuspectOptions
) -> InputAdapter:
    """Return the adapter for the `inputs` of an InferenceSession of the graph at `graph_path` in `tree`."""
    input_names = {graph_input.name for graph_input in inputs}
    if [graph_input.type for graph_input in inputs] == [_STRING_TYPE]:
        return _StringAdapter(_get_batch_size(inputs[0]), inputs[0].name, inputs[0].shape)
    if "input_ids" in input_names and input_names <= {*_ENCODING_ATTRIBUTES, _POSITION_INPUT}:
        return _create_token_adapter(tree, graph_path, inputs)
    if len(inputs) == 1 and len(inputs[0].shape) in (_IMAGE_RANK, _IMAGE_RANK + 1):
        return _create_image_adapter(tree, graph_path, inputs[0], options)
    raise SslwmError(
        f"{tree.root / graph_path} has the inputs {sorted(input_names)}, which are not one batch of images, "
        f"strings or token ids. {_WRAP_IN_FUNCTION}"
    )


def _get_dtype(graph_input: Any) -> np.dtype[Any]:
    if graph_input.type not in _NUMERIC_DTYPES:
        raise SslwmError(
            f"The ONNX input {graph_input.name} has unsupported type {graph_input.type}. {_WRAP_IN_FUNCTION}"
        )
    return _NUMERIC_DTYPES[graph_input.type]


def _get_batch_size(graph_input: Any) -> int:
    batch_size = graph_input.shape[0] if graph_input.shape and isinstance(graph_input.shape[0], int) else 1
    _validate_length(graph_input, "batch size", batch_size, MAX_BATCH_SIZE)
    return batch_size


def _validate_length(graph_input: Any, description: str, length: int, max_length: int) -> None:
    if not 1 <= length <= max_length:
        raise SslwmError(
            f"The ONNX input {graph_input.name} has a {description} of {length:,}, outside the limits of "
            f"1 to {max_length:,}. {_WRAP_IN_FUNCTION}"
        )


def _create_image_adapter(
    tree: FileTree, graph_path: Path, graph_input: Any, options: SuspectOptions
) -> _ImageAdapter:
    has_batch_axis, image_shape = len(graph_input.shape) > _IMAGE_RANK, graph_input.shape[-_IMAGE_RANK:]
    batch_size = _get_batch_size(graph_input) if has_batch_axis else 1
    layout = options.layout or _infer_layout(image_shape)
    channel_axis, *spatial_axes = image_shape if layout == "chw" else (image_shape[-1], *image_shape[:-1])
    channel_count = channel_axis if isinstance(channel_axis, int) else _RGB_CHANNEL_COUNT
    if channel_count not in IMAGE_MODES:
        raise SslwmError(
            f"The ONNX input {graph_input.name} has the shape {graph_input.shape}, with {channel_count} "
            f"channels in the layout {layout}, and not one of {list(IMAGE_MODES)}. {_WRAP_IN_FUNCTION}"
        )
    dtype = _get_dtype(graph_input)
    config_path = find_companion_file(tree, graph_path, IMAGE_PROCESSOR_NAME)
    config = read_json(tree, config_path, dict) if config_path else {}
    try:
        size = _resolve_image_size(spatial_axes, options.image_size, config)
        mean, std = _resolve_normalization(dtype, channel_count, options, config)
    except (ValueError, KeyError, TypeError) as error:
        raise SslwmError(
            f"Cannot read the preprocessing in {tree.root / (config_path or '')} ({describe_error(error)}). "
            "Give --image-size, --mean and --std."
        ) from None
    if size is None:
        raise SslwmError(
            f"{tree.root / graph_path} takes images, and does not fix their size. "
            "Give --image-size, or wrap it in a module:function."
        )
    height, width = size
    for side in size:
        _validate_length(graph_input, "side", side, MAX_IMAGE_SIDE)
    _validate_length(graph_input, "total size", batch_size * channel_count * height * width, MAX_FEED_VALUES)
    preprocessor = ImagePreprocessor(
        size=height if height == width else size, layout=layout, mean=mean, std=std
    )
    return _ImageAdapter(batch_size, graph_input.name, dtype, preprocessor, has_batch_axis)


def _infer_layout(image_shape: _Shape) -> Layout:
    first, _, last = image_shape
    is_channels_last = last == _RGB_CHANNEL_COUNT or (last in IMAGE_MODES and first not in IMAGE_MODES)
    return "hwc" if is_channels_last else "chw"


def _resolve_image_size(
    spatial_axes: _Shape, requested_side: int | None, processor_config: dict[str, Any]
) -> tuple[int, int] | None:
    """Return (height, width). The graph's lengths come first, then --image-size, then the processor's."""
    fixed_sides = [axis for axis in spatial_axes if isinstance(axis, int)]
    if fixed_sides or requested_side:
        default_side = requested_side or fixed_sides[0]
        height, width = (axis if isinstance(axis, int) else default_side for axis in spatial_axes)
        return height, width
    crop_size = processor_config.get("do_center_crop", True) and processor_config.get("crop_size")
    match crop_size or processor_config.get("size"):
        case {"height": int(height), "width": int(width)}:
            return height, width
        case {"shortest_edge": int(side)} | int(side):
            return side, side
    return None


def _resolve_normalization(
    dtype: np.dtype[Any], channel_count: int, options: SuspectOptions, processor_config: dict[str, Any]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the std of each channel, for pixels in [0, 1]."""
    mean: Any = options.mean
    std: Any = options.std
    defaults = SuspectOptions()
    if dtype.kind != "f":
        # A graph with an integer input normalizes the pixels itself.
        mean, std = (_INT8_PIXEL_OFFSET if dtype == np.int8 else 0) / MAX_PIXEL_VALUE, 1 / MAX_PIXEL_VALUE
    elif processor_config and (tuple(mean), tuple(std)) == (defaults.mean, defaults.std):
        mean, std = _read_normalization(processor_config)
    return _expand_channels(mean, channel_count, alpha=0), _expand_channels(std, channel_count, alpha=1)


def _read_normalization(config: dict[str, Any]) -> tuple[Any, Any]:
    """Return the mean and the std, for pixels in [0, 1], of a transformers image processor's config."""
    rescale_factor = (
        config.get("rescale_factor", 1 / MAX_PIXEL_VALUE) if config.get("do_rescale", True) else 1
    )
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else (0, 1)
    scale = rescale_factor * MAX_PIXEL_VALUE
    return np.divide(mean, scale), np.divide(std, scale)


def _expand_channels(values: Any, channel_count: int, alpha: float) -> tuple[float, ...]:
    """Return `channel_count` values. RGB values are averaged for gray, and get `alpha` appended for RGBA."""
    if np.size(values) == _RGB_CHANNEL_COUNT != channel_count:
        values = np.mean(values) if channel_count == 1 else [*values, alpha]
    return tuple(np.broadcast_to(values, channel_count).tolist())


def _create_token_adapter(tree: FileTree, graph_path: Path, inputs: Sequence[Any]) -> _TokenAdapter:
    from tokenizers import Tokenizer

    path = find_companion_file(tree, graph_path, TOKENIZER_NAME) or graph_path.with_name(TOKENIZER_NAME)
    try:
        content = tree.read_bytes(path)
        tokenizer = Tokenizer.from_buffer(content)
    except Exception as error:
        raise SslwmError(
            f"Cannot read {tree.root / path} ({describe_error(error)}). Put the model's tokenizer there."
        ) from None
    [token_input] = (graph_input for graph_input in inputs if graph_input.name == "input_ids")
    batch_size = _get_batch_size(token_input)
    fixed_length = next((axis for axis in token_input.shape[1:] if isinstance(axis, int)), None)
    max_tokens = _MAX_TOKENS if fixed_length is None else fixed_length
    _validate_length(token_input, "total size", batch_size * max_tokens, MAX_FEED_VALUES)
    # Without its own padding settings, a tokenizer pads with id 0, which is RoBERTa's <s>.
    padding_ids = (
        token_id for token_id in map(tokenizer.token_to_id, _PADDING_TOKENS) if token_id is not None
    )
    padding = tokenizer.padding or {"pad_id": next(padding_ids, 0)}
    tokenizer.enable_truncation(max_tokens)
    tokenizer.enable_padding(**padding | {"length": fixed_length, "pad_to_multiple_of": None})
    dtypes = {graph_input.name: _get_dtype(graph_input) for graph_input in inputs}
    return _TokenAdapter(batch_size, dtypes, tokenizer, hash_bytes(content))
