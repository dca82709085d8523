"""Convert a suspect's output for one input to a label, a vector or a list of items."""

import dataclasses
import math
import re
import reprlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from enum import Enum
from itertools import compress
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from sslwm.lineup.queries import ItemList, ScoredLabel, Vector
from sslwm.suspects import item_lists
from sslwm.suspects.options import AnswerKind
from sslwm.suspects.services.error_messages import is_error_message

MAX_LABEL_LENGTH = 20_000
MAX_VECTOR_WIDTH = 65_536
# A single score is the probability of class 1.
_BINARY_THRESHOLD = 0.5
# The relative rounding error allowed in the sum of a probability distribution.
_SUM_TOLERANCE = 0.02
_PERCENT = 100
# float64 does not hold larger integers exactly.
_MAX_EXACT_INTEGER = 2**53

_LABEL_FIELDS = ("label", "class")
_SCORE_FIELDS = ("score", "confidence", "probability")
_VECTOR_FIELDS = ("embedding", "embeddings", "logits", "probabilities", "scores")
# In order of precedence.
ANSWER_FIELDS = (*_LABEL_FIELDS, "prediction", "predictions", *_VECTOR_FIELDS, *_SCORE_FIELDS)
# Without an answer field, the first of these that holds a list or an object is parsed.
_CONTAINER_FIELDS = (
    *("sources", "source_documents", "results", "hits", "matches", "points", "neighbors", "ids"),
    *("documents", "docs", "items", "entities", "ents", "spans", "tags", "labels", "classes", "categories"),
    "keywords",
)
# Without a container either, the first of these is parsed.
_VALUE_FIELDS = ("answer", "generated_text", "response", "value")
_LABEL_ARRAY_FIELDS = (
    *("labels", "classes", "categories", "class_names", "displayNames"),
    *("class_ids", "label_ids", "indices", "ids"),
)
_SCORE_ARRAY_FIELDS = ("scores", "probabilities", "probs", "confidences", "logits")
_TOKEN_ARRAY_FIELDS = (*item_lists.TOKEN_ARRAY_FIELDS, "token_ids", "input_ids")
_ERROR_FIELDS = ("error", "errors", "error_code", "errorCode", "error_message", "errorMessage", "exception")
_NO_ERROR_VALUES = ("0", "none", "null", "false", "ok", "success")
_ERROR_STATUS_VALUES = ("error", "failed", "failure")
_MESSAGE_FIELDS = ("message", "msg", "detail")

# Fields that describe the request or the server, and are never a class.
_METADATA_FIELD = re.compile(
    r"latency|elapsed|took|timestamp|threshold|(inference|processing|execution)_?time|\w+_(ms|seconds)"
    r"|(model|api)_?(name|id|version)|(request|trace)_?id|status_?code|retry_?after",
    re.IGNORECASE,
)
# Fields that are usually metadata or an echo of the input, but can be a class.
_AUXILIARY_FIELD = re.compile(
    r"status|success|ok|message|code|model|version|time|duration|count|limit|remaining|usage|text|inputs?"
    r"|errors?",
    re.IGNORECASE,
)
# Fields that usually hold a class index or its confidence.
_CLASS_INDEX_FIELD = re.compile(
    r"(\w+_)?(id|idx|index)|(?-i:\w+(Id|Index))|pred\w*|result|output|category|conf|proba?|certainty",
    re.IGNORECASE,
)
_LIST_SCHEMA = "list of "
_WIDTH_SCHEMA = ", width "
_SCORE_MAPPING_SCHEMA = "label-to-score object"


class ResponseParseError(ValueError):
    """The suspect's output holds no answer. The message is a clause that gives the cause."""


@dataclass(frozen=True)
class Prediction:
    """One answer, and where and in which form the output held it.

    `schema` names the fields that lead to the answer and its type, as in `list of field 'label': string`.
    It omits what varies between valid outputs: other fields, list lengths, class names, int against float.
    An output that shows less, such as an empty list, has a prefix of the schema (see `merge_schemas`).
    `is_scored` is true for a label that came with a score.
    """

    answer: str | Vector | ItemList
    schema: str
    is_scored: bool = False

    @property
    def is_error_message(self) -> bool:
        return isinstance(self.answer, str) and not self.is_scored and is_error_message(self.answer)

    def nest_in_field(self, name: str) -> Self:
        return replace(self, schema=f"field {name!r}: {self.schema}")

    def nest_in_list(self) -> Self:
        return replace(self, schema=_LIST_SCHEMA + self.schema.removeprefix(_LIST_SCHEMA))


def merge_schemas(expected: str, actual: str) -> str | None:
    """Return the more specific of two schemas that one suspect may give, or None if they conflict.

    An empty list has no item type, and a list of integers has no width, since it may hold any number of ids.
    """
    shorter, longer = sorted((expected, actual), key=len)
    is_empty_vector = shorter.endswith(_LIST_SCHEMA) and _WIDTH_SCHEMA in longer
    is_open_ended = shorter.endswith((_LIST_SCHEMA, f"{_LIST_SCHEMA}number")) and not is_empty_vector
    return longer if shorter == longer or (is_open_ended and longer.startswith(shorter)) else None


def convert_to_builtin(value: Any) -> Any:
    """Convert an array, a tensor, a tuple, an enum or a NumPy scalar to a built-in list, number or string."""
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def ensure_no_reported_error(fields: Mapping[Any, Any]) -> None:
    """Raise ResponseParseError if the object `fields` reports an error."""
    is_numeric = all(map(_is_number, fields.values()))
    for name in _ERROR_FIELDS:
        value = fields.get(name)
        if isinstance(value, Mapping) and not any(value.values()):
            continue
        is_class_score = isinstance(value, float) or (is_numeric and len(fields) > 1 and value == 1)
        if value and not is_class_score and not _is_one_of(value, _NO_ERROR_VALUES):
            raise ResponseParseError(f"it reports the error {reprlib.repr(value)}")
    if (
        get_reported_status(fields)
        or _is_one_of(fields.get("status"), _ERROR_STATUS_VALUES)
        or any(fields.get(name) is False for name in ("success", "ok"))
    ):
        raise ResponseParseError(f"it reports the error {reprlib.repr(fields)}")


def get_reported_status(fields: Mapping[Any, Any]) -> int | None:
    """Return the HTTP error status (400 to 599) that the object `fields` states, if any."""
    names = ["status", "status_code", "statusCode"]
    # Next to an answer and without a message, `code` may be a class index.
    if fields.keys().isdisjoint(ANSWER_FIELDS) or not fields.keys().isdisjoint(_MESSAGE_FIELDS):
        names.append("code")
    statuses = (fields.get(name) for name in names)
    return next((status for status in statuses if type(status) is int and 400 <= status < 600), None)


@dataclass(frozen=True)
class Version1PredictionParser:
    """The parser of case format version 1. Its results must not change, since those cases recheck with it."""

    kind: AnswerKind

    def parse(self, value: Any) -> Prediction:
        """Parse `value`, and convert the result to `kind`. Raises ResponseParseError."""
        prediction = self._parse_value(value)
        answer = prediction.answer
        if isinstance(answer, str):
            if self.kind == "vector":
                raise ResponseParseError(f"{reprlib.repr(answer)} is not a vector")
            if len(answer) > MAX_LABEL_LENGTH:
                raise ResponseParseError(f"a label is over {MAX_LABEL_LENGTH:,} characters long")
        elif self.kind in ("label", "scores") and isinstance(answer, np.ndarray):
            class_index = int(answer.argmax() if len(answer) > 1 else answer[0] >= _BINARY_THRESHOLD)
            return replace(prediction, answer=str(class_index))
        # Only the default kind uses the other labels and the scores.
        if isinstance(answer, ScoredLabel) and not self._keeps_items:
            return replace(prediction, answer=str(answer))
        return prediction

    @property
    def _keeps_items(self) -> bool:
        return False

    def _parse_value(self, value: Any) -> Prediction:
        value = convert_to_builtin(value)
        if isinstance(value, str | bool):
            return Prediction(str(value), _get_type_name(value))
        if isinstance(value, int | float):
            return self._parse_number(value)
        if isinstance(value, Mapping):
            return self._parse_object({name: convert_to_builtin(item) for name, item in value.items()})
        if not isinstance(value, list) or not value:
            raise ResponseParseError(f"{reprlib.repr(value)} is neither a label nor a vector")
        return self._parse_list([convert_to_builtin(item) for item in value]).nest_in_list()

    def _parse_number(self, number: float) -> Prediction:
        is_label = self.kind in ("auto", "label") and number % 1 == 0
        return Prediction(str(int(number)) if is_label else _build_vector([number]), "number")

    def _parse_list(self, items: list[Any]) -> Prediction:
        first = items[0]
        if isinstance(first, Mapping) and len(items) > 1:
            pairs = [(_get_field(item, _LABEL_FIELDS), _get_field(item, _SCORE_FIELDS)) for item in items]
            prediction = _select_top_label(pairs, _get_type_name(pairs[0][0]))
            return prediction.nest_in_field(next(name for name in _LABEL_FIELDS if name in first))
        if _is_scored_label(first):
            return _select_top_label(items, "[label, score]")
        if _is_scored_label(items):
            return Prediction(_build_scored_label(first, items[1]), "[label, score]", is_scored=True)
        if len(items) == 1 and not isinstance(first, float):
            return self._parse_value(first)
        vector = _build_vector(items)
        is_integer_list = all(type(item) is int for item in items)
        return Prediction(vector, "number" if is_integer_list else f"number{_WIDTH_SCHEMA}{len(vector)}")

    def _parse_object(self, fields: dict[Any, Any]) -> Prediction:
        if fields.get("error") and not isinstance(fields["error"], float):
            raise ResponseParseError(f"it reports the error {reprlib.repr(fields['error'])}")
        if name := self._find_answer_field(fields):
            return self._parse_value(fields[name])
        return self._parse_score_mapping(fields)

    def _find_answer_field(self, fields: dict[Any, Any]) -> str | None:
        names = _VECTOR_FIELDS + ANSWER_FIELDS if self.kind == "vector" else ANSWER_FIELDS
        return next((name for name in names if name in fields), None)

    def _parse_score_mapping(self, fields: dict[Any, Any]) -> Prediction:
        # A single integer is more likely a class index in an unknown field than the score of a class.
        score_types = (int, float) if len(fields) > 1 else float
        if not fields or not all(isinstance(score, score_types) for score in fields.values()):
            raise _build_ambiguity_error(fields)
        return _select_top_label(list(fields.items()), _SCORE_MAPPING_SCHEMA)


class PredictionParser(Version1PredictionParser):
    """The current parser. It also reads lists of items and parallel arrays, and rejects ambiguous outputs."""

    @property
    def _keeps_items(self) -> bool:
        return self.kind == "auto"

    def _parse_value(self, value: Any) -> Prediction:
        value = _convert_object(value)
        if self._keeps_items and isinstance(value, list | Set | Mapping):
            if not value:
                schema = _SCORE_MAPPING_SCHEMA if isinstance(value, Mapping) else _LIST_SCHEMA
                return Prediction(ItemList(()), schema)
            if isinstance(value, Set):
                tags = sorted(str(convert_to_builtin(tag)) for tag in value)
                return Prediction(item_lists.build_item_list(tags, is_ranked=False), "set")
        return super()._parse_value(value)

    def _parse_number(self, number: float) -> Prediction:
        if self.kind == "scores" and _is_class_index(number):
            raise ResponseParseError(f"{reprlib.repr(number)} is an integer, not a score; use --answer label")
        return super()._parse_number(number)

    def _parse_list(self, items: list[Any]) -> Prediction:
        if not _is_number(items[0]):
            items = list(map(_convert_row, items))
        if len(items) == 1 and isinstance(items[0], Mapping):
            ensure_no_reported_error(items[0])
        if parsed := _parse_item_rows(items):
            if not self._keeps_items:
                raise ResponseParseError(
                    f"{reprlib.repr(items)} is a list of items, which --answer {self.kind} does not read; "
                    "drop that option, or select one item with --reply-path"
                )
            return Prediction(parsed.items, parsed.item_schema)
        if self._keeps_items and _are_large_ids(items):
            return Prediction(item_lists.build_item_list(items), "number")
        if self.kind != "vector" and _are_scored_class_indices(items):
            return _select_top_label(items, "[label, score]")
        is_array = len(items) > 1 and _is_number(items[0])
        if self.kind == "label" and is_array and any(map(_is_class_index, items)):
            raise ResponseParseError(
                f"{reprlib.repr(items)} may hold class indices; select one with --reply-path, "
                "or use --answer scores if they are scores"
            )
        return super()._parse_list(items)

    def _parse_object(self, fields: dict[Any, Any]) -> Prediction:
        ensure_no_reported_error(fields)
        arrays = {
            name: _unwrap_single_row(value) for name, value in fields.items() if isinstance(value, list)
        }
        if self._keeps_items and (columns := item_lists.parse_columns(arrays)):
            column_name, parsed = columns
            return Prediction(parsed.items, parsed.item_schema).nest_in_list().nest_in_field(column_name)
        name = self._find_answer_field(fields)
        has_label_array = name in _LABEL_FIELDS and isinstance(fields[name], list)
        may_be_parallel = has_label_array or name in (None, *_SCORE_ARRAY_FIELDS, *_SCORE_FIELDS)
        if may_be_parallel and (prediction := self._parse_parallel_arrays(fields, arrays)):
            return prediction
        has_answer = name not in (None, *_SCORE_FIELDS) and fields[name] != []
        if self._keeps_items and not has_answer and (fallback_name := _find_fallback_field(fields)):
            return self._parse_value(fields[fallback_name]).nest_in_field(fallback_name)
        if name is None or _is_distribution_over_classes(fields):
            return self._parse_score_mapping(fields)
        value = fields[name]
        if _is_number(value) and (name in _SCORE_FIELDS or (name in _LABEL_FIELDS and value % 1)):
            # Next to an unknown field, this is probably the confidence of the label in that field.
            if not all(_is_non_answer_field(other) for other in fields if other != name):
                raise _build_ambiguity_error(fields)
            return Prediction(_build_vector([value]), "number").nest_in_field(name)
        prediction = self._parse_value(value).nest_in_field(name)
        score = next((fields[other] for other in _SCORE_FIELDS if other in fields), None)
        if type(prediction.answer) is str and isinstance(score, int | float):
            prediction = replace(prediction, answer=_build_scored_label(prediction.answer, score))
        # A score of 0 is the placeholder that accompanies an error message.
        has_score = any(fields.get(other) for other in (*_SCORE_FIELDS, *_SCORE_ARRAY_FIELDS))
        return replace(prediction, is_scored=prediction.is_scored or has_score)

    def _parse_parallel_arrays(
        self, fields: dict[Any, Any], arrays: dict[Any, list[Any]]
    ) -> Prediction | None:
        """Parse an array of labels and one of scores among the `arrays` of `fields`. Else returns None."""
        score_name = next((name for name in (*_SCORE_ARRAY_FIELDS, *_SCORE_FIELDS) if name in arrays), None)
        if score_name is None:
            return None
        scores = arrays[score_name]
        names = [name for name, array in arrays.items() if array and set(map(type, array)) in ({str}, {int})]
        names = [name for name in names if name not in (*_VECTOR_FIELDS, *_SCORE_ARRAY_FIELDS, score_name)]
        names = [name for name in _LABEL_ARRAY_FIELDS if name in names] or [
            name for name in names if len(arrays[name]) == len(scores)
        ]
        if not names:
            return None
        label_name, labels = names[0], arrays[names[0]]
        is_ambiguous = label_name not in _LABEL_ARRAY_FIELDS and (
            len(names) > 1 or label_name in _TOKEN_ARRAY_FIELDS or not isinstance(labels[0], str)
        )
        if is_ambiguous or len(labels) != len(scores):
            raise _build_ambiguity_error(fields)
        pairs = list(zip(labels, scores, strict=True))
        prediction = _select_top_label(pairs, "labels parallel to scores").nest_in_list()
        if self.kind == "vector":
            # The arrays may be sorted by score, so the labels decide the order of the entries.
            pairs.sort()
            vector = _build_vector([score for _, score in pairs])
            prediction = Prediction(vector, f"scores of {[label for label, _ in pairs]}")
        return prediction.nest_in_field(label_name)

    def _parse_score_mapping(self, fields: dict[Any, Any]) -> Prediction:
        names, scores = list(map(str, fields)), list(fields.values())
        are_flags = all(isinstance(score, bool) for score in scores)
        if self._keeps_items and are_flags and not any(map(_is_non_answer_field, names)):
            tags = item_lists.build_item_list(sorted(compress(names, scores)), is_ranked=False)
            return Prediction(tags, "tag-to-boolean object")
        prediction = super()._parse_score_mapping(fields)
        if not all(map(_is_number, scores)) or any(map(_METADATA_FIELD.fullmatch, names)):
            raise _build_ambiguity_error(fields)
        if all(0 <= score <= 1 for score in scores):
            return prediction
        # Logits and percentages must be told apart from statuses, counters and class indices.
        is_percentages = _sums_to(scores, _PERCENT)
        if any(_AUXILIARY_FIELD.fullmatch(name) and name != "error" for name in names) or (
            not is_percentages and len(names) > 1 and any(map(_CLASS_INDEX_FIELD.fullmatch, names))
        ):
            raise _build_ambiguity_error(fields)
        if self.kind == "auto" and not is_percentages and all(type(score) is int for score in scores):
            raise _build_ambiguity_error(fields, ", or use --answer scores if the values are class scores")
        return prediction


def _convert_object(value: Any) -> Any:
    """Apply `convert_to_builtin`, and convert a dataclass or a pydantic model to a dict of its fields."""
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return convert_to_builtin(value)


def _convert_row(row: Any) -> Any:
    """Convert an item of a list, and its fields, to built-in types."""
    row = _convert_object(row)
    if isinstance(row, Mapping):
        return {name: convert_to_builtin(value) for name, value in row.items()}
    # A row of floats, such as a token's vector, is long and needs no conversion.
    return (
        list(map(_convert_object, row))
        if isinstance(row, list) and row and type(row[0]) is not float
        else row
    )


def _parse_item_rows(rows: list[Any]) -> item_lists.ParsedItems | None:
    """Parse a list of items. Returns None for scored labels, and for a list that only wraps one answer."""
    first = rows[0]
    if len(rows) > 1 and all(isinstance(row, str) for row in rows):
        return item_lists.ParsedItems(item_lists.build_item_list(rows), "string")
    if _is_number(first):
        return None
    if spans := item_lists.parse_spans(rows):
        return spans
    if isinstance(first, Mapping):
        is_scored_label = all(not first.keys().isdisjoint(names) for names in (_LABEL_FIELDS, _SCORE_FIELDS))
        if is_scored_label or (len(rows) == 1 and _is_whole_output(first)):
            return None
    return item_lists.parse_named_objects(rows)


def _is_whole_output(fields: Mapping[Any, Any]) -> bool:
    """Return whether the only object of a list holds the answer or a message, and is not a single hit."""
    has_answer = not (fields.keys() - set(_SCORE_FIELDS)).isdisjoint((*ANSWER_FIELDS, *_VALUE_FIELDS))
    has_container = any(isinstance(fields.get(name), list) for name in _CONTAINER_FIELDS)
    # A hit may list its own tags.
    has_id = not fields.keys().isdisjoint(item_lists.ID_FIELDS)
    return has_answer or (has_container and not has_id) or fields.keys() <= set(_MESSAGE_FIELDS)


def _find_fallback_field(fields: Mapping[Any, Any]) -> str | None:
    """Return the field that holds a list of results or a generated answer, if any."""
    containers = (name for name in _CONTAINER_FIELDS if isinstance(fields.get(name), list | Set | Mapping))
    # Among other numbers, `value` or `answer` is the name of a class.
    is_score_mapping = len(fields) > 1 and all(
        _is_number(value) and not _is_non_answer_field(name) for name, value in fields.items()
    )
    values = (name for name in _VALUE_FIELDS if name in fields and not is_score_mapping)
    return next(containers, None) or next(values, None)


def _build_ambiguity_error(fields: Mapping[Any, Any], alternative: str = "") -> ResponseParseError:
    return ResponseParseError(
        f"it is not clear which field of {reprlib.repr(fields)} is the answer; "
        f"name it with --reply-path{alternative}"
    )


def _get_type_name(label: Any) -> str:
    return "boolean" if isinstance(label, bool) else "string" if isinstance(label, str) else "number"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_class_index(value: Any) -> bool:
    """Return whether `value` is an integer that cannot be a probability."""
    return type(value) is int and value > 1


def _are_large_ids(items: list[Any]) -> bool:
    """Return whether `items` are several integers that a float64 vector would round."""
    return len(items) > 1 and all(type(item) is int for item in items) and max(items) > _MAX_EXACT_INTEGER


def _is_one_of(value: Any, words: Sequence[str]) -> bool:
    return isinstance(value, str) and value.lower() in words


def _is_non_answer_field(name: Any) -> bool:
    return any(pattern.fullmatch(str(name)) for pattern in (_METADATA_FIELD, _AUXILIARY_FIELD))


def _is_scored_label(value: Any) -> bool:
    match value:
        case [str(), int() | float()]:
            return True
    return False


def _are_scored_class_indices(items: list[Any]) -> bool:
    """Return whether `items` are `[class index, score]` pairs, as opposed to one vector for each token."""
    if not all(isinstance(item, list) and len(item) == 2 and type(item[0]) is int for item in items):
        return False
    # A single row such as [1, 0.001] may be two probabilities.
    return (len(items) > 1 or _is_class_index(items[0][0])) and any(
        type(score) is float for _, score in items
    )


def _sums_to(scores: Sequence[float], total: float) -> bool:
    is_in_range = all(0 <= score <= total for score in scores)
    return is_in_range and math.isclose(sum(scores), total, rel_tol=_SUM_TOLERANCE)


def _is_distribution_over_classes(fields: dict[Any, Any]) -> bool:
    """Return whether `fields` maps classes to probabilities, although a class is named as an answer field."""
    return (
        all(map(_is_number, fields.values()))
        and _sums_to(list(fields.values()), 1)
        and not all(name in ANSWER_FIELDS or _is_non_answer_field(name) for name in fields)
        and all(fields[name] % 1 for name in fields if name in ANSWER_FIELDS)
    )


def _unwrap_single_row(array: list[Any]) -> list[Any]:
    items = [convert_to_builtin(item) for item in array]
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _get_field(item: Any, names: Sequence[str]) -> Any:
    for name in names:
        if isinstance(item, Mapping) and name in item:
            return convert_to_builtin(item[name])
    raise ResponseParseError(f"{reprlib.repr(item)} has no field {names[0]!r}")


def _select_top_label(pairs: Sequence[Any], schema: str) -> Prediction:
    """Return the label with the highest score among (label, score) pairs. An empty label is its index."""
    candidates = []
    for index, pair in enumerate(pairs):
        match pair:
            case [str() | int() as label, int() | float() as score] if abs(score) < math.inf:
                candidates.append((-score, str(label) or str(index)))
            case _:
                raise ResponseParseError(f"{reprlib.repr(pair)} is not a label with a finite score")
    negated_scores, labels = zip(*sorted(candidates), strict=True)
    items = item_lists.build_item_list(labels, [-score for score in negated_scores])
    return Prediction(ScoredLabel.from_items(labels[0], items), schema, is_scored=True)


def _build_scored_label(label: str, score: float) -> ScoredLabel:
    return ScoredLabel.from_items(label, item_lists.build_item_list([label], [score]))


def _build_vector(numbers: list[Any]) -> Vector:
    """Convert numbers of shape (width,), or average those of shape (tokens, width), to a float64 vector."""
    try:
        # An object array comes first, since NumPy would pad every item to the length of the longest string.
        items = np.array(numbers, dtype=object)
        if items.ndim > 2 or not set(map(type, items.flat)) <= {int, float, bool}:
            raise ValueError
        array = items.astype(np.float64)
    except ValueError, OverflowError:
        raise ResponseParseError(f"{reprlib.repr(numbers)} is not an array of numbers") from None
    if not 0 < array.shape[-1] <= MAX_VECTOR_WIDTH:
        raise ResponseParseError(f"a vector has {array.shape[-1]:,} entries, not 1 to {MAX_VECTOR_WIDTH:,}")
    if not np.isfinite(array).all():
        raise ResponseParseError("a vector holds NaN or infinity")
    # Dividing first keeps the sum from overflowing.
    vector: Vector = (array / len(array)).sum(axis=0) if array.ndim == 2 else array
    return vector
