"""Render the body of a request from a template and a batch of inputs."""

import base64
import re
from collections.abc import Sequence
from typing import Any, Literal, cast

from PIL import Image
from pydantic_core import from_json

from sslwm.constants import Sample, TextPair
from sslwm.errors import SslwmError
from sslwm.samples.images import encode_image
from sslwm.suspects.services.endpoint import Endpoint

type InputType = Literal["text", "image", "tensor"]

INPUT, PAIR, TENSOR, TOKEN = "{{input}}", "{{pair}}", "{{tensor}}", "{{token}}"
COUNT, SHAPE, DOCUMENTS = "{{count}}", "{{shape}}", "{{documents}}"
# A list of one item and this marker repeats the item for each input of a batch.
REPEAT_MARKER = "..."
_RAW, _MULTIPART = "raw", "multipart:"
PLACEHOLDER = re.compile(r"\{\{\w+\}\}")
# The first placeholder of each input type is required.
_ALLOWED_PLACEHOLDERS = {
    "text": (INPUT, PAIR, DOCUMENTS, COUNT, TOKEN),
    "image": (INPUT, COUNT, TOKEN),
    "tensor": (TENSOR, SHAPE, COUNT, TOKEN),
}
_JPEG_QUALITY = 95
_TENSOR_DECIMALS = 5


def is_json_template(template: str) -> bool:
    return template != _RAW and not template.startswith(_MULTIPART)


def supports_batches(template: str) -> bool:
    return re.search(rf'"{re.escape(REPEAT_MARKER)}"\s*\]', template) is not None


def validate_template(template: str, input_type: InputType) -> None:
    """Raise SslwmError unless `template` is valid for `input_type`."""
    allowed = _ALLOWED_PLACEHOLDERS[input_type]
    if not is_json_template(template) and input_type != "tensor":
        return
    try:
        from_json(template, allow_inf_nan=False)
    except ValueError as error:
        raise SslwmError(
            f'The request template is not JSON ({error}). Give one like {{"input": "{allowed[0]}"}}.'
        ) from None
    placeholders = set(PLACEHOLDER.findall(template))
    if allowed[0] not in placeholders or not placeholders <= set(allowed):
        hint = f" {TENSOR} needs images and --image-size." if TENSOR in placeholders - set(allowed) else ""
        raise SslwmError(
            f"The request template has {', '.join(sorted(placeholders)) or 'no placeholder'}. "
            f"Use {allowed[0]}, and otherwise only {', '.join(allowed[1:])}.{hint}"
        )


def render_request(endpoint: Endpoint, samples: Sequence[Sample], token: str | None) -> dict[str, Any]:
    """Return the keyword arguments of `httpx.Request` that give the body for `samples`."""
    first_sample = samples[0]
    template = endpoint.pair_request if isinstance(first_sample, TextPair) else endpoint.request
    if template is None:
        raise SslwmError(
            f"This request has no placeholder for a second sentence. Give a --request with {PAIR}."
        )
    if PAIR in template and not isinstance(first_sample, TextPair):
        raise SslwmError(
            f"The request template has {PAIR}, but the samples are not pairs. Give --pair-column."
        )
    if is_json_template(template):
        shared_values: dict[str, Any] = {COUNT: len(samples), TOKEN: token}
        if TENSOR in template and endpoint.pixels:
            batch = endpoint.pixels.preprocess(cast(Sequence[Image.Image], samples)).round(_TENSOR_DECIMALS)
            shared_values[SHAPE] = list(batch.shape)
            rows = [{TENSOR: row} for row in batch.tolist()]
        else:
            rows = [_get_placeholder_values(sample, endpoint) for sample in samples]
        batch_values = [shared_values | row for row in rows]
        return {"json": _substitute_placeholders(from_json(template), batch_values[0], batch_values)}

    field_name = template.removeprefix(_MULTIPART)
    if isinstance(first_sample, Image.Image):
        content = encode_image(first_sample, endpoint.image_format, quality=_JPEG_QUALITY)
        content_type = f"image/{endpoint.image_format}"
        if template != _RAW:
            return {"files": {field_name: (f"image.{endpoint.image_format}", content, content_type)}}
    else:
        content, content_type = str(first_sample).encode(), "text/plain; charset=utf-8"
        if template != _RAW:
            return {"files": {field_name: (None, content)}}
    return {"content": content, "headers": {"Content-Type": content_type}}


def _get_placeholder_values(sample: Sample, endpoint: Endpoint) -> dict[str, Any]:
    if isinstance(sample, TextPair):
        documents = [sample.text_pair, *endpoint.documents]
        return {INPUT: sample.text, PAIR: sample.text_pair, DOCUMENTS: documents}
    if isinstance(sample, str):
        return {INPUT: sample, DOCUMENTS: list(endpoint.documents)}
    image_file = encode_image(sample, endpoint.image_format, quality=_JPEG_QUALITY)
    return {INPUT: base64.b64encode(image_file).decode()}


def _substitute_placeholders(node: Any, values: dict[str, Any], batch_values: list[dict[str, Any]]) -> Any:
    """Replace placeholders by `values`, or by each of `batch_values` in a repeated item.

    Substituted values are not searched for placeholders, so an input cannot inject one.
    """
    match node:
        case str() if node in values:
            return values[node]
        case str():
            return PLACEHOLDER.sub(lambda match: str(values.get(match[0], match[0])), node)
        case [item, marker] if marker == REPEAT_MARKER:
            return [_substitute_placeholders(item, row, batch_values) for row in batch_values]
        case list():
            return [_substitute_placeholders(item, values, batch_values) for item in node]
        case dict():
            return {name: _substitute_placeholders(item, values, batch_values) for name, item in node.items()}
    return node
