"""Recognize the lists in a suspect's output: search hits, rerank results, tags, token labels and spans."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sslwm.lineup.queries import MAX_ITEMS, ItemList, Mention

# A longer name, such as a document's text, is stored as a prefix of this length and a digest.
MAX_NAME_LENGTH = 200
_NAME_DIGEST_BYTES = 8

# Each tuple is in order of precedence. `index` comes last, since it may be the rank of a hit.
ID_FIELDS = ("id", "_id", "doc_id", "document_id", "corpus_id", "uuid")
_NAME_FIELDS = (
    *("label", "class", *ID_FIELDS, "key", "tag", "name"),
    *("url", "page_content", "text", "content", "document", "passage", "title", "description", "index"),
)
_SCORE_FIELDS = (
    *("score", "_score", "relevance_score", "relevanceScore", "similarity", "confidence", "probability"),
    *("logit", "distance", "_distance"),
)
_TYPE_FIELDS = ("entity_group", "entity", "entity_type", "label", "tag", "type", "category", "pos")
_WORD_FIELDS = ("word", "token")
# These hold a span's text only next to offsets or a field that names an entity type.
_SPAN_TEXT_FIELDS = ("text", "span", "value")
_ENTITY_FIELDS = ("entity_group", "entity", "entity_type")
_OFFSET_FIELDS = (("start", "end"), ("start_char", "end_char"), ("start_offset", "end_offset"))

TOKEN_ARRAY_FIELDS = ("tokens", "words")
_TAG_ARRAY_FIELDS = ("tags", "ner_tags", "labels", "entities", "predictions")
_ID_ARRAY_FIELDS = ("ids", "indices", "documents")


class ParsedItems(NamedTuple):
    """`item_schema` describes one item, as `Prediction.schema` describes an answer."""

    items: ItemList
    item_schema: str


def build_item_list(
    names: Sequence[object],
    scores: Sequence[Any] | None = None,
    mentions: Sequence[Mention] | None = None,
    *,
    is_ranked: bool = True,
) -> ItemList:
    """Return the first MAX_ITEMS items. `scores` are dropped unless all are finite numbers."""
    has_scores = bool(scores) and all(map(_is_finite_number, scores or ()))
    return ItemList(
        names=tuple(_shorten_name(str(name)) for name in names[:MAX_ITEMS]),
        scores=tuple(map(float, scores[:MAX_ITEMS])) if scores and has_scores else None,
        mentions=tuple(map(_shorten_mention, mentions[:MAX_ITEMS])) if mentions else None,
        is_ranked=is_ranked and not mentions,
    )


def parse_spans(rows: Sequence[Any]) -> ParsedItems | None:
    """Parse labelled tokens or spans, as objects or tuples. Returns None for any other `rows`."""
    spans = list(map(_parse_span, rows))
    if None in spans:
        return None
    types, mentions = zip(*filter(None, spans), strict=True)
    items = build_item_list(types, mentions=mentions)
    if isinstance(rows[0], Mapping):
        return ParsedItems(items, "labelled span")
    # One row of two strings may also be a wrapped list of two ids or tags, so both have one schema.
    is_wrapped_list = len(rows) == 1 and len(rows[0]) == 2 and not items.names[0].isupper()
    return None if is_wrapped_list else ParsedItems(items, "string")


def parse_named_objects(rows: Sequence[Any]) -> ParsedItems | None:
    """Parse objects, or (object, score) pairs, that all have a field which identifies them. Else None."""
    objects = [_merge_score(row) for row in rows]
    if not all(isinstance(fields, Mapping) for fields in objects):
        return None
    name_fields = [name for name in objects[0] if all(_is_name(fields.get(name)) for fields in objects)]
    string_fields = [name for name in name_fields if isinstance(objects[0][name], str)]
    name_field = next((name for name in _NAME_FIELDS if name in name_fields), None)
    if name_field is None and len(string_fields) != 1:
        return None
    name_field = name_field or string_fields[0]
    score_field = next((name for name in _SCORE_FIELDS if name in objects[0]), None)
    names = [fields[name_field] for fields in objects]
    items = build_item_list(names, [fields.get(score_field) for fields in objects])
    return ParsedItems(items, f"field {name_field!r}: {'string' if isinstance(names[0], str) else 'number'}")


def parse_columns(arrays: Mapping[Any, Sequence[Any]]) -> tuple[str, ParsedItems] | None:
    """Parse parallel arrays of tokens and tags, or of ids and distances. Returns the names' field too."""
    tokens = next((arrays[name] for name in TOKEN_ARRAY_FIELDS if name in arrays), None)
    distances = arrays.get("distances")
    if (column := distances if tokens is None else tokens) is None:
        return None
    for name in _ID_ARRAY_FIELDS if tokens is None else _TAG_ARRAY_FIELDS:
        if name in arrays and len(arrays[name]) == len(column) and all(map(_is_name, arrays[name])):
            if tokens is None:
                return name, ParsedItems(
                    build_item_list(arrays[name], distances), "ids parallel to distances"
                )
            items = build_item_list(arrays[name], mentions=list(map(str, tokens)))
            return name, ParsedItems(items, "tags parallel to tokens")
    return None


def _parse_span(row: Any) -> tuple[str | int, Mention] | None:
    """Return the type and the mention of a labelled token or span."""
    match row:
        case [str(word), str(span_type)] | [str(word), str(span_type), int() | float(), *_]:
            return span_type, word
        case [int(start), int(end), str(span_type), *_] | [str(span_type), int(start), int(end)]:
            return span_type, (start, end)
        case Mapping():
            return _parse_span_object(row)
    return None


def _parse_span_object(fields: Mapping[Any, Any]) -> tuple[str | int, Mention] | None:
    span_type = next((fields[name] for name in _TYPE_FIELDS if _is_name(fields.get(name))), None)
    offsets = [
        (fields[start], fields[end])
        for start, end in _OFFSET_FIELDS
        if type(fields.get(start)) is type(fields.get(end)) is int
    ]
    is_span = offsets or not fields.keys().isdisjoint(_ENTITY_FIELDS)
    word_fields = (*_WORD_FIELDS, *_SPAN_TEXT_FIELDS) if is_span else _WORD_FIELDS
    words = [fields[name] for name in word_fields if isinstance(fields.get(name), str)]
    # Offsets come first, since a tokenizer may have changed the word.
    mentions = offsets or words
    return (span_type, mentions[0]) if span_type is not None and mentions else None


def _merge_score(row: Any) -> Any:
    match row:
        case [Mapping() as fields, int() | float() as score]:
            return {**fields, "score": score}
    return row


def _is_name(value: Any) -> bool:
    return type(value) is int or isinstance(value, str)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _shorten_mention(mention: Mention) -> Mention:
    if isinstance(mention, str):
        return escape_surrogates(mention[:MAX_NAME_LENGTH])
    start, end = (max(0, min(offset, sys.maxsize)) for offset in mention)
    return start, end


def _shorten_name(name: str) -> str:
    name = escape_surrogates(name)
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[:MAX_NAME_LENGTH]} {hashlib.shake_128(name.encode()).hexdigest(_NAME_DIGEST_BYTES)}"


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON allows and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()
