"""Parse a response body into answers. Parsing is stateless, so that a recheck reproduces it."""

import itertools
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import JsonValue, ValidationError
from pydantic_core import from_json

from sslwm.errors import SslwmError
from sslwm.lineup.queries import Answer
from sslwm.suspects.batch_order import is_permutation, parse_indices
from sslwm.suspects.predictions import (
    Prediction,
    PredictionParser,
    ResponseParseError,
    Version1PredictionParser,
    convert_to_builtin,
    ensure_no_reported_error,
)
from sslwm.suspects.services.endpoint import Endpoint
from sslwm.suspects.services.templates import supports_batches
from sslwm.suspects.services.tensors import split_tensor

# Bounds memory: once parsed, a short value such as `{}` takes 25 times its length.
MAX_VALUES = 2_000_000
WILDCARD = "*"
# Fields in which an item of a batch may give the position of its input, in order of precedence.
_INDEX_FIELDS = (
    *("input_index", "inputIndex", "batch_index", "text_index", "image_index", "row_index"),
    *("index", "idx", "position", "row", "id"),
)
_PLAIN_TEXT_LABEL = re.compile(r"\w[\w ,.'/()-]{0,99}")
_SERIALIZED_OBJECT = re.compile(r'\s*\{\s*"')
_SERIALIZED_CONTAINER = re.compile(r"\s*[\[{]")
_GRADIO_FINAL_EVENT = re.compile(r"^event: (complete|error)\r?\ndata: (.*)", re.MULTILINE)


class AmbiguousBatchError(ResponseParseError):
    """The answers cannot be matched to the inputs with certainty. A smaller batch resolves this."""


class ParsedResponse(NamedTuple):
    """`predictions` are in input order. A batch's `items` and their `indices` are in response order.

    `may_be_padded` is true if the answers were pooled over a token axis that the whole batch shares.
    """

    predictions: list[Prediction]
    items: Sequence[Any] = ()
    indices: list[int] | None = None
    may_be_padded: bool = False

    @property
    def answers(self) -> list[Answer]:
        return [prediction.answer for prediction in self.predictions]


def parse_recorded_response(
    settings: Mapping[str, JsonValue], body: str, count: int, *, case_version: int
) -> list[Answer]:
    """Return the `count` answers in `body`, as a case of format `case_version` with `settings` parsed them.

    Raises SslwmError for the body of a failed request.
    """
    parser_type = Version1ResponseParser if case_version == 1 else ResponseParser
    try:
        return parser_type(Endpoint.model_validate(settings)).parse(body, count).answers
    except ValidationError:
        raise SslwmError("The stored settings are not those of a service. Get an intact case.") from None
    except ResponseParseError as error:
        raise SslwmError(f"A recorded reply cannot be read: {error}. Get an intact case.") from None


def parse_json(text: str) -> Any:
    """Parse JSON of up to MAX_VALUES values and 200 levels of nesting. Raises ResponseParseError."""
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise ResponseParseError(f"it holds over {MAX_VALUES:,} values")
    try:
        return from_json(text.encode(errors="replace"))
    except ValueError as error:
        raise ResponseParseError(f"it is not JSON ({error})") from None


@dataclass(frozen=True)
class Version1ResponseParser:
    """The parser of case format version 1. Its results must not change, since those cases recheck with it."""

    endpoint: Endpoint

    def parse(self, body: str, count: int) -> ParsedResponse:
        """Parse the response to `count` inputs. Raises ResponseParseError unless each has an answer."""
        selected, _ = select_node(self._decode_body(body), self.endpoint.reply_path)
        parser = Version1PredictionParser(self.endpoint.answer)
        return ParsedResponse([parser.parse(item) for item in self._split_batch(selected, count)])

    def _decode_body(self, body: str) -> Any:
        is_gradio = self.endpoint.api == "gradio"
        text = _extract_gradio_result(body) if is_gradio else body.removeprefix("\ufeff").strip()
        try:
            return parse_json(text)
        except ResponseParseError:
            if self.endpoint.accepts_plain_text and _PLAIN_TEXT_LABEL.fullmatch(text):
                return text
            raise

    def _split_batch(self, selected: Any, count: int) -> list[Any]:
        """Return one item for each of `count` inputs."""
        if not supports_batches(self.endpoint.request):
            selected = [selected]
        else:
            match selected:
                case {"shape": [rows, *_], "data": [_, *_] as data} if (
                    rows == count and len(data) % count == 0
                ):
                    selected = _split_into_rows(data, len(data) // count)
                case [{"index": _, "embedding": _}, *_]:
                    indices = [item.get("index") if isinstance(item, dict) else None for item in selected]
                    if len(selected) != count or any(index not in indices for index in range(count)):
                        raise ResponseParseError(f"its embeddings are not numbered 0 to {count - 1}")
                    selected = [selected[indices.index(index)] for index in range(count)]
        if not isinstance(selected, list):
            raise ResponseParseError(f"{reprlib.repr(selected)} is not a list of {count} answers")
        if len(selected) != count:
            raise ResponseParseError(f"it has {len(selected)} answers for {count} inputs")
        return selected


class ResponseParser(Version1ResponseParser):
    """The current parser. It also rejects errors sent with a success status, and orders a batch by index."""

    def parse(self, body: str, count: int) -> ParsedResponse:
        """Parse the response to `count` inputs. Raises ResponseParseError unless each has an answer."""
        return self.parse_document(self.decode_document(body, count), count)

    def decode_document(self, body: str, count: int) -> Any:
        """Return the JSON value in `body`, with the preset's envelope if a compatible server omits it."""
        document = self._decode_body(body)
        match self.endpoint.api, self.endpoint.reply_path, document:
            case "mlflow", "predictions", list():
                return {"predictions": _adapt_invocations_list(document, count)}
            case "openai", "data", list():
                # llama.cpp's response at /embeddings.
                return {"data": document}
        return document

    def parse_document(self, document: Any, count: int) -> ParsedResponse:
        """Parse the result of `decode_document`. Raises ResponseParseError."""
        selected, steps = select_node(document, self.endpoint.reply_path, check_errors=True)
        # A tensor's `data` is flat, so it cannot be split or pooled without the `shape` next to it.
        tensor = _follow_path(document, steps[:-1]) if steps[-1:] == ["data"] else selected
        if rows := split_tensor(tensor, count):
            predictions = [self._parse_item(row).nest_in_field(str(tensor.get("name"))) for row in rows]
            return ParsedResponse(predictions, may_be_padded=_may_be_padded(rows, predictions))
        batch_items: Sequence[Any] = ()
        if supports_batches(self.endpoint.request):
            # After a wildcard, `selected` may hold the answers without the index fields next to them.
            list_steps = list(itertools.takewhile(lambda step: step != WILDCARD, steps))
            if isinstance(node := _follow_path(document, list_steps), list) and len(node) == count:
                batch_items = node
        indices = _find_indices(batch_items)
        if indices and is_permutation(indices):
            selected = [selected[indices.index(index)] for index in sorted(indices)]
        items = self._split_batch(selected, count)
        predictions = list(map(self._parse_item, items))
        return ParsedResponse(predictions, batch_items, indices, _may_be_padded(items, predictions))

    def _parse_item(self, item: Any) -> Prediction:
        prediction = PredictionParser(self.endpoint.answer).parse(_decode_embedded_json(item))
        if prediction.is_error_message:
            raise ResponseParseError(f"it reports the error {reprlib.repr(prediction.answer)}")
        label = prediction.answer
        if isinstance(label, str) and not prediction.is_scored and _SERIALIZED_OBJECT.match(label):
            raise ResponseParseError(f"{reprlib.repr(label)} is a JSON object in a string, not a label")
        return prediction


def _decode_embedded_json(item: Any) -> Any:
    """Decode a JSON array or object in a string, which is how a `BYTES` tensor holds structured output."""
    match item:
        case str(text) | [str(text)] if _SERIALIZED_CONTAINER.match(text):
            with suppress(ResponseParseError):
                return parse_json(text)
    return item


def _may_be_padded(items: Sequence[Any], predictions: Sequence[Prediction]) -> bool:
    """Return whether `items` are several (tokens, width) arrays with one token count, pooled to vectors."""
    if len(items) == 1 or not isinstance(predictions[0].answer, np.ndarray):
        return False
    return all(
        isinstance(item, list) and len(item) == len(items[0]) > 1 and isinstance(item[0], list)
        for item in items
    )


def _extract_gradio_result(stream: str) -> str:
    event = _GRADIO_FINAL_EVENT.search(stream)
    if event is None:
        raise ResponseParseError("the event stream has no result")
    if event[1] == "error":
        raise ResponseParseError(f"the app reports the error {reprlib.repr(event[2])}")
    return event[2]


def _adapt_invocations_list(items: list[Any], count: int) -> list[Any]:
    """Return one item per input from a bare list, which TEI and SageMaker containers send at /invocations."""
    if count == 1:
        return [items]
    if all(isinstance(item, list) for item in items):
        return items
    # TEI reads two texts as one sentence pair, and answers with one item for each class.
    raise AmbiguousBatchError("it is a flat list, whose items may be inputs or classes")


def select_node(document: Any, reply_path: str, *, check_errors: bool = False) -> tuple[Any, list[str]]:
    """Return the node at the first `|`-separated alternative of `reply_path` that exists, and its steps."""
    for alternative in reply_path.split("|"):
        steps = [step for step in alternative.split(".") if step]
        try:
            return _follow_path(document, steps, check_errors=check_errors), steps
        except LookupError:
            continue
    raise ResponseParseError(f"it has nothing at the reply path {reply_path!r}")


def _follow_path(node: Any, steps: list[str], *, check_errors: bool = False) -> Any:
    """Return the node at `steps`, or raise LookupError. `check_errors` checks every object on the path."""
    if not steps:
        return node
    step, *remaining_steps = steps
    node = convert_to_builtin(node)
    if isinstance(node, Mapping):
        if check_errors:
            # The selected field is the answer whatever its name, and `code` next to it may be a class index.
            ensure_no_reported_error({"prediction" if name == step else name: node[name] for name in node})
        child = node[step]
    elif not isinstance(node, list):
        raise LookupError
    elif step == WILDCARD:
        return [_follow_path(item, remaining_steps, check_errors=check_errors) for item in node]
    elif step.isdecimal():
        child = node[int(step)]
    else:
        child = [item for item in node if isinstance(item, dict) and item.get("name") == step][0]  # noqa: RUF015
    return _follow_path(child, remaining_steps, check_errors=check_errors)


def _find_indices(items: Sequence[Any]) -> list[int] | None:
    """Return the values of the first index field that every item holds as an integer."""
    if items and all(isinstance(item, dict) for item in items):
        for name in _INDEX_FIELDS:
            if indices := parse_indices([item.get(name) for item in items]):
                return indices
    return None


def _split_into_rows(values: list[Any], width: int) -> list[list[Any]]:
    return [values[start : start + width] for start in range(0, len(values), width)]
