import itertools
import re
import shlex

import pytest
from fastapi.responses import JSONResponse
from typer.testing import CliRunner

from sslwm.cli.app import app
from tests.suspects.serving import open_test_suspect, serve_handler

TEXTS = [f"A fine film, part {number}" for number in range(8)]
BATCH_TEMPLATE = '{"inputs": ["{{input}}", "..."]}'
REQUEST_INDICES = itertools.count()


def classify_text(text):
    return "odd" if int(text[-1]) % 2 else "even"


def embed_text(text):
    return [int(text[-1]) / 8, 0.5]


def add_metadata(text, **fields):
    """Return `fields` next to others that vary between requests or inputs, or are constant."""
    return {
        "uid": f"request-{next(REQUEST_INDICES)}",
        "runtime": 1.5 ** (next(REQUEST_INDICES) % 50),
        "engine": "v3",
        "original": text,
        "usage": {"characters": int(text[-1])},
        **fields,
    }


def predict_sentiment(texts):
    return [add_metadata(text, verdict={"polarity": classify_text(text), "weight": 0.5}) for text in texts]


@pytest.mark.parametrize(
    ("build_fields", "expected_paths"),
    [
        (lambda text: {"sentiment": classify_text(text)}, ["sentiment"]),
        (
            lambda text: {"strength": 0.01 + embed_text(text)[0], "sentiment": classify_text(text)},
            ["sentiment", "strength"],
        ),
        (lambda text: {"payload": {"label": classify_text(text), "score": 0.9}}, ["payload"]),
        (
            lambda text: {"topic": classify_text(text), "payload": {"dense": embed_text(text), "a.b": 1}},
            ["payload.dense", "topic"],
        ),
    ],
)
def test_paths_to_varying_answers_are_proposed_best_first(build_fields, expected_paths):
    suspect = open_test_suspect(lambda texts: [add_metadata(text, **build_fields(text)) for text in texts])
    assert [proposal.reply_path for proposal in suspect.propose_reply_paths(TEXTS)] == expected_paths


def test_a_constant_answer_is_proposed_if_no_answer_varies():
    suspect = open_test_suspect(lambda texts: [{"sentiment": "good", "original": text} for text in texts])
    assert suspect.propose_reply_paths(TEXTS) == [("sentiment", 1)]


def test_the_search_ends_for_an_output_that_contains_itself():
    output = {"sentiment": "good"}
    output["parent"] = output
    assert open_test_suspect(lambda texts: [output]).propose_reply_paths(TEXTS)[0] == ("sentiment", 1)


@pytest.fixture
def run_probe(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return lambda *arguments: CliRunner().invoke(
        app, ["probe", *arguments, "--samples", f"{tmp_path}/texts.txt"]
    )


def assert_proposal_is_usable(run_probe, arguments, expected_path):
    result = run_probe(*arguments)
    assert result.exit_code == 1
    proposed_options = shlex.split(re.search(r"Proposed:\n(.*)  \(", result.stdout)[1])
    assert proposed_options == ["--reply-path", expected_path]
    assert run_probe(*arguments, *proposed_options).exit_code == 0


def build_tensor_response(body):
    labels = list(map(classify_text, body["inputs"][0]["data"]))
    tensors = [("trace", [None] * len(labels)), ("polarity", labels)]
    return {"outputs": [{"name": name, "shape": [len(data)], "data": data} for name, data in tensors]}


@pytest.mark.parametrize(
    ("options", "build_response", "expected_path"),
    [
        ([], lambda body: predict_sentiment([body["inputs"]])[0], "verdict.polarity"),
        (
            ["--request", BATCH_TEMPLATE],
            lambda body: {"rows": predict_sentiment(body["inputs"])},
            "rows.*.verdict.polarity",
        ),
        (
            ["--api", "openai"],
            lambda body: {"result": {"vectors": list(map(embed_text, body["input"]))}},
            "result.vectors",
        ),
        (["--api", "v2"], build_tensor_response, "outputs.polarity"),
    ],
)
def test_probe_proposes_a_usable_path_for_a_service(run_probe, options, build_response, expected_path):
    async def handler(request):
        return JSONResponse(build_response(await request.json()))

    with serve_handler(handler) as url:
        assert_proposal_is_usable(run_probe, [url, *options], expected_path)


def test_probe_proposes_a_usable_path_for_a_function(run_probe):
    assert_proposal_is_usable(run_probe, [f"{__name__}:predict_sentiment"], "verdict.polarity")


@pytest.mark.parametrize("response", [{"detail": "Not found"}, {"error": "bad input", "hint": "retry"}])
def test_probe_proposes_no_path_into_an_error(run_probe, response):
    async def handler(request):
        return JSONResponse(response)

    with serve_handler(handler) as url:
        result = run_probe(url)
    assert result.exit_code == 1 and "Proposed" not in result.stdout
