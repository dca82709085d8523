"""Every kind of answer passes through each preset's envelope with default options."""

import itertools
import json

import pytest
from fastapi.responses import JSONResponse

from sslwm.lineup.queries import get_items
from sslwm.suspects.services.responses import parse_recorded_response
from tests.suspects.serving import open_test_suspect, query_suspect, serve_handler


def build_entity(entity_type):
    return {"entity_group": entity_type, "score": 0.9, "word": "Ann", "start": 0, "end": 3}


# Each kind converts a list of names to one input's output.
OUTPUT_BUILDERS = {
    "tags": list,
    "tags in a field": lambda names: {"tags": names},
    "entities": lambda names: list(map(build_entity, names)),
    "hits": lambda names: {"took": 3, "results": [{"id": name, "score": 0.5} for name in names]},
}
# Inputs are JSON lists of the names to answer with.
NAME_LISTS = [[], ["a", "b"], ["c"], ["a", "b", "c"], []]


def build_v2_response(outputs):
    tensor = {"name": "output", "shape": [len(outputs)], "datatype": "BYTES"}
    return {"outputs": [tensor | {"data": list(map(json.dumps, outputs))}]}


# For each preset: its request's texts, and its response to a list of outputs.
ENVELOPES = {
    "hf": (lambda body: [body["inputs"]], lambda outputs: outputs[0]),
    "mlflow": (lambda body: body["inputs"], lambda outputs: {"predictions": outputs}),
    "tfserving": (lambda body: body["instances"], lambda outputs: {"predictions": outputs}),
    "v2": (lambda body: body["inputs"][0]["data"], build_v2_response),
}


@pytest.fixture(scope="module")
def url():
    async def handler(request):
        api, kind = request.path_params["path"].split("/")
        get_texts, build_response = ENVELOPES[api]
        name_lists = map(json.loads, get_texts(await request.json()))
        return JSONResponse(build_response(list(map(OUTPUT_BUILDERS[kind], name_lists))))

    with serve_handler(handler) as url:
        yield url


@pytest.mark.parametrize(("api", "kind"), list(itertools.product(ENVELOPES, OUTPUT_BUILDERS)))
def test_lists_of_any_length_are_delivered(url, api, kind):
    texts = list(map(json.dumps, NAME_LISTS))
    answers = query_suspect(f"{url}/{api}/{kind}", texts, api=api, retries=0, concurrency=1)
    assert [[answer] if isinstance(answer, str) else list(answer.names) for answer in answers] == NAME_LISTS


def parse_batch(api, response, count):
    settings = open_test_suspect("http://127.0.0.1/", api=api).settings()
    return parse_recorded_response(settings, json.dumps(response), count, case_version=2)


@pytest.mark.parametrize(("shape", "data"), [([2, 2], ["a", "b", "c", "d"]), ([2, 0], [])])
def test_each_row_of_a_string_tensor_is_a_list(shape, data):
    answers = parse_batch("v2", {"outputs": [{"shape": shape, "data": data}]}, 2)
    assert [list(answer.names) for answer in answers] == [data[:2], data[2:]]


def test_zero_shot_output_keeps_every_score():
    output = {"sequence": "a text", "labels": ["b", "a"], "scores": [0.75, 0.25]}
    for answer in (*parse_batch("hf", output, 1), *parse_batch("mlflow", {"predictions": [output] * 2}, 2)):
        assert (answer, get_items(answer).scores) == ("b", (0.75, 0.25))


def test_a_flat_batch_of_regression_values_gives_one_to_each_input():
    for api, response in {
        "mlflow": {"predictions": [1.5, -0.25]},
        "v2": {"outputs": [{"shape": [2], "data": [1.5, -0.25]}]},
    }.items():
        assert [answer.tolist() for answer in parse_batch(api, response, 2)] == [[1.5], [-0.25]]
