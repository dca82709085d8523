"""A function and a service alike get each answer of a batch matched to its input."""

import json

import pytest

from tests.cases.server import serve_bytes
from tests.suspects.serving import query_suspect

TEXTS = list("abcdefghijk")
BATCH_REQUEST = '["{{input}}", "..."]'
POSITION_FIELDS = {
    "quoted index": lambda index, text: {"id": str(index)},
    "index with another name": lambda index, text: {"n": index + 1},
    "index beside an unrelated id": lambda index, text: {"id": 900 + ord(text), "item_id": index},
    "echo of the input": lambda index, text: {"text": text},
}


@pytest.mark.parametrize("field", POSITION_FIELDS)
def test_a_reversed_batch_is_matched_to_its_inputs(field):
    def predict(texts):
        items = [
            {"label": text.upper(), **POSITION_FIELDS[field](index, text)} for index, text in enumerate(texts)
        ]
        return items[::-1]

    expected = [text.upper() for text in TEXTS]
    assert query_suspect(predict, TEXTS) == expected
    with serve_bytes(lambda body: json.dumps(predict(json.loads(body))).encode()) as url:
        assert query_suspect(url, TEXTS, request=BATCH_REQUEST) == expected
