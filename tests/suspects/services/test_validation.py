import itertools
import json
import math

import pytest
from fastapi.responses import JSONResponse

from sslwm import SslwmError
from tests.suspects.serving import open_test_suspect, query_suspect, serve_handler

TEXTS = [f"text {index}" for index in range(24)]
OPTIONS = {"rate": 1e6, "retries": 2, "concurrency": 1}
SCORED_LABEL = [{"label": "cat", "score": 0.9}]
# Each second response is a valid answer on its own.
SCHEMA_CHANGES = [
    (SCORED_LABEL, "Bitte warten"),
    (SCORED_LABEL, 429),
    ({"label": "cat"}, {"prediction": "cat"}),
    ({"label": 3}, {"label": "busy"}),
    ({"cat": 0.9, "dog": 0.1}, [0.9, 0.1]),
    ([0.5, 0.25, 0.125], [0.5, 0.25]),
]


def switch_response(normal, changed, start, stop=math.inf):
    """Return a handler that sends `changed` to the requests numbered from `start` to `stop`."""
    request_indices = itertools.count()

    async def handler(request):
        return JSONResponse(changed if start <= next(request_indices) < stop else normal)

    return handler


async def echo_json(request):
    """Answer with the JSON document that the input text holds."""
    return JSONResponse(json.loads((await request.json())["inputs"]))


@pytest.fixture(scope="module")
def echo_url():
    with serve_handler(echo_json) as url:
        yield url


@pytest.mark.parametrize(("normal", "changed"), SCHEMA_CHANGES, ids=str)
def test_a_temporary_change_of_schema_is_waited_out(normal, changed):
    with serve_handler(switch_response(normal, changed, start=3, stop=30)) as url:
        answers = query_suspect(url, TEXTS[:8], **OPTIONS)
    assert answers[0] is not None and answers == [answers[0]] * 8


@pytest.mark.parametrize(("normal", "changed"), SCHEMA_CHANGES, ids=str)
def test_a_permanent_change_of_schema_stops_the_run(normal, changed):
    replies = []
    with (
        serve_handler(switch_response(normal, changed, start=3)) as url,
        pytest.raises(SslwmError, match=r"schema changed from \(.+\) to \(.+\).*repeat the command"),
    ):
        open_test_suspect(url, max_wait=0.1, **OPTIONS).ask(TEXTS, replies.append)
    assert [reply.error for reply in replies] == [None] * 3


@pytest.mark.parametrize(("normal", "changed"), SCHEMA_CHANGES, ids=str)
def test_another_schema_for_some_inputs_fails_those_inputs(echo_url, normal, changed):
    answers = query_suspect(echo_url, list(map(json.dumps, [normal, changed, normal])), **OPTIONS)
    assert [answer is None for answer in answers] == [False, True, False]


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([SCORED_LABEL, [{"label": "dog", "score": 1}, {"label": "cat", "score": 0}]], ["cat", "dog"]),
        ([{"label": "cat"}, {"label": "dog", "score": 0.5, "warning": "truncated"}], ["cat", "dog"]),
        ([{"cat": 0.9}, {"dog": 0.6, "fox": 0.3}, {"owl": 1, "cat": 0}], ["cat", "dog", "owl"]),
        ([[0.5, 0.5], [1, 0]], [[0.5, 0.5], [1, 0]]),
        ([[[[1.0, 2.0]]], [[[1.0, 2.0], [3.0, 4.0]]]], [[1, 2], [2, 3]]),
        ([{"score": 0.5}, {"score": 1}], [[0.5], [1]]),
        ([{"label": 2}, {"label": 3.0}], ["2", "3"]),
        ([{"labels": ["a"], "scores": [1]}, {"labels": ["b", "a"], "scores": [0.6, 0.4]}], ["a", "b"]),
    ],
    ids=str,
)
def test_variation_within_a_schema_is_accepted(echo_url, responses, expected):
    assert query_suspect(echo_url, list(map(json.dumps, responses)), **OPTIONS) == expected


def test_a_probe_is_checked_against_earlier_probes(echo_url):
    suspect = open_test_suspect(echo_url)
    assert suspect.probe(json.dumps(SCORED_LABEL)).answer == "cat"
    assert "schema changed" in str(suspect.probe('"cat"').error)


def test_the_reference_response_fixes_the_schema_across_runs(echo_url):
    suspect, replies = open_test_suspect(echo_url, **OPTIONS), []
    suspect.set_reference_response(json.dumps(SCORED_LABEL), 1)
    with pytest.raises(SslwmError, match="schema changed"):
        suspect.ask(['"cat"'], replies.append)
    assert replies == []


def get_class_index(text, class_count):
    return -int(text.split()[-1]) % class_count


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("class_count", [2, 8, 100])
@pytest.mark.parametrize("index_role", ["input position", "class index"])
def test_an_input_position_is_distinguished_from_a_class_index(index_role, class_count, batch_size):
    async def classify(request):
        class_indices = [get_class_index(text, class_count) for text in (await request.json())["inputs"]]
        is_position = index_role == "input position"
        items = [
            {"index": position if is_position else class_index, "label": f"class {class_index}"}
            for position, class_index in enumerate(class_indices)
        ]
        return {"predictions": items[::-1] if is_position else items}

    # From the second text on, the class indices of a whole batch can form a permutation.
    with serve_handler(classify) as url:
        answers = query_suspect(url, TEXTS[1:], api="mlflow", batch_size=batch_size, **OPTIONS)
    assert answers == [f"class {get_class_index(text, class_count)}" for text in TEXTS[1:]]


def test_token_vectors_are_pooled_without_the_padding_of_a_batch():
    async def embed_tokens(request):
        texts = (await request.json())["inputs"][0]["data"]
        token_count = max(map(len, texts))
        data = [
            value for text in texts for token in text.ljust(token_count, "0") for value in (float(token), 1.0)
        ]
        return {"outputs": [{"name": "hidden", "shape": [len(texts), token_count, 2], "data": data}]}

    with serve_handler(embed_tokens) as url:
        answers = query_suspect(f"{url}/v2/models/m/infer", ["13", "4444", "26", "8"], **OPTIONS)
    assert answers == [[2, 1], [4, 1], [4, 1], [8, 1]]
