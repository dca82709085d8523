import itertools
import json

import pytest
from fastapi import Response

from sslwm import SslwmError
from sslwm.suspects.protocol import Reply
from sslwm.suspects.services.responses import parse_recorded_response
from tests.suspects.services.mock_servers import app, embed_text
from tests.suspects.serving import (
    IMAGE_LABELS,
    IMAGES,
    PAIR_LABELS,
    PAIRS,
    TEXT_LABELS,
    TEXTS,
    collect_replies,
    open_test_suspect,
    query_suspect,
    serve_app,
    sort_answers,
)

DATASETS = {
    "text": (TEXTS, TEXT_LABELS),
    "pair": (PAIRS, PAIR_LABELS),
    "image": (IMAGES, IMAGE_LABELS),
    "vector": (TEXTS, [embed_text(text) for text in TEXTS]),
    "image-vector": (IMAGES, [[float(label == "red"), 0.5] for label in IMAGE_LABELS]),
    "class": (TEXTS, ["2" if label == "long" else "0" for label in TEXT_LABELS]),
}
BATCH_TEMPLATE = '{"n": "{{count}}", "rows": [{"q": "query: {{input}}"}, "..."]}'
PRESET_CASES = [
    ("/hf/serverless", "text pair image", {"api": "hf"}),
    ("/hf/toolkit", "text image", {"image_format": "jpeg"}),
    ("/hf/features", "vector", {"api": "hf"}),
    ("/hf/sentence", "vector", {"api": "hf"}),
    ("/hf/tokens", "vector", {"api": "hf"}),
    ("/embed", "vector", {}),
    ("/predict", "text pair", {"api": "tei"}),
    ("/predict", "text", {"api": "tei", "batch_size": 2}),
    ("", "text pair", {"api": "tei"}),
    ("/v1", "vector", {"api": "openai", "model": "small"}),
    ("/v1/embeddings", "vector", {"model": "small"}),
    ("/embeddings", "vector", {}),
    ("/openai/deployments/small/embeddings?api-version=2024-10-21", "vector", {}),
    ("/openai/deployments/small?api-version=2024-10-21", "vector", {"api": "openai"}),
    ("/llama/embeddings", "vector", {}),
    ("", "vector image-vector", {"api": "cohere", "model": "small"}),
    ("/v1/embed", "vector", {"model": "small"}),
    ("", "vector image-vector", {"api": "gemini", "model": "models/small"}),
    ("/v1beta/models/small:batchEmbedContents", "vector", {}),
    ("/v1beta/models/small:embedContent", "vector image-vector", {"model": "small"}),
    ("", "vector", {"api": "ollama", "model": "small"}),
    ("/api/embed", "vector", {"model": "small"}),
    ("/api/embeddings", "vector", {"api": "ollama", "model": "small"}),
    ("/tei-embedder/invocations", "vector", {}),
    ("/tei-classifier/invocations", "text", {}),
    ("/tei-classifier/invocations", "text", {"batch_size": 2}),
    ("/triton/v2/models/single/infer", "text", {}),
    ("/triton/v2/models/pair/infer", "pair", {}),
    ("/v2/models/m/infer", "text pair image", {}),
    ("/v2/models/m/infer", "image", {"image_size": 8}),
    ("/v2/models/m/infer", "class", {"reply_path": "outputs.logits", "answer": "scores"}),
    ("/predictions/bare", "text pair image", {}),
    ("/predictions/json", "text", {"api": "torchserve"}),
    ("/v1/models/m:predict", "text pair image", {}),
    ("/v1/models/m:predict", "image", {"image_size": 8}),
    ("/v1/models/m:classify", "text pair image", {}),
    ("", "text pair image", {"api": "mlflow"}),
    ("/invocations", "text", {"input_name": "review"}),
    ("", "text pair image", {"api": "gradio"}),
    ("/custom/upload", "image", {"request": "multipart:file", "reply_path": "out.name"}),
    ("/custom/form", "text", {"request": "multipart:text"}),
    ("/custom/batch", "text", {"request": BATCH_TEMPLATE, "reply_path": "rows.*.best"}),
]


@pytest.fixture(scope="module")
def url():
    with serve_app(app) as url:
        yield url


@pytest.mark.parametrize(
    ("path", "dataset", "options"),
    [(path, dataset, options) for path, datasets, options in PRESET_CASES for dataset in datasets.split()],
)
def test_answers_are_correct_and_can_be_parsed_again(url, path, dataset, options):
    inputs, expected = DATASETS[dataset]
    suspect = open_test_suspect(url + path, "image" if inputs is IMAGES else "text", retries=0, **options)
    replies = collect_replies(suspect, inputs)
    assert sort_answers(replies) == expected
    settings = json.loads(json.dumps(suspect.settings()))
    reparsed = [
        Reply(
            reply.positions,
            parse_recorded_response(settings, reply.body, len(reply.positions), case_version=2),
        )
        for reply in replies
    ]
    assert sort_answers(reparsed) == expected


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/models/embeddings", "openai"),
        ("/v1/embeddings/", "openai"),
        ("/predictions/embeddings", "torchserve"),
        ("/gradio_api/call/embeddings", "gradio"),
        ("/hf-inference/models/acme/embeddings", "hf"),
        ("/v2/models/embeddings/versions/2/infer", "v2"),
        ("/v1beta/models/embeddings:embedContent", "gemini"),
        ("/predictions/rerank", "torchserve"),
        ("/v1/reranking", "rerank"),
        ("/api/embed", "hf"),
        (":11434/v1/embeddings", "openai"),
    ],
)
def test_the_path_selects_the_preset(path, api):
    assert open_test_suspect(f"http://127.0.0.1{path}").settings()["api"] == api


@pytest.mark.parametrize(("path", "route"), [("", "/api/embed"), ("/api/embeddings", "/api/embeddings")])
def test_the_default_port_of_ollama_selects_its_preset(path, route):
    settings = open_test_suspect(f"http://127.0.0.1:11434{path}", model="small").settings()
    assert (settings["api"], settings["url"]) == ("ollama", f"http://127.0.0.1:11434{route}")


@pytest.mark.parametrize("api", ["cohere", "gemini"])
def test_a_batch_over_the_documented_limit_is_split(url, api):
    answers = query_suspect(url, TEXTS * 11, api=api, model="small", batch_size=110, rate=1e6)
    assert answers == list(map(embed_text, TEXTS * 11))


@pytest.mark.parametrize(
    ("api", "token", "expected_headers"),
    [
        ("gemini", "AIza-secret", {"x-goog-api-key": "AIza-secret"}),
        ("gemini", "ya29.secret", {"authorization": "Bearer ya29.secret"}),
        ("cohere", "a-secret", {"authorization": "Bearer a-secret"}),
    ],
)
def test_the_token_is_sent_in_the_documented_header(api, token, expected_headers, monkeypatch):
    received_headers = {}

    async def record_headers(scope, receive, send):
        received_headers.update((name.decode(), value.decode()) for name, value in scope["headers"])
        await app(scope, receive, send)

    monkeypatch.setenv("API_TOKEN", token)
    with serve_app(record_headers) as url:
        query_suspect(url, ["a"], api=api, model="small", token_env="API_TOKEN")
    assert {name: value for name, value in received_headers.items() if token in value} == expected_headers


def test_model_metadata_changes_the_request_and_not_the_settings(url):
    suspect = open_test_suspect(f"{url}/triton/v2/models/single/infer")
    settings = suspect.settings()
    exchange = suspect.probe("a longer one")
    [tensor] = json.loads(exchange.request_body)["inputs"]
    assert (tensor["name"], tensor["shape"], exchange.answer) == ("TEXT", [1, 1], "long")
    assert suspect.settings() == settings


def test_model_metadata_is_fetched_again_after_a_cold_start():
    request_indices = itertools.count()

    async def start_slowly(scope, receive, send):
        await (Response(status_code=503) if next(request_indices) < 12 else app)(scope, receive, send)

    with serve_app(start_slowly) as url:
        assert query_suspect(f"{url}/triton/v2/models/single/infer", TEXTS) == TEXT_LABELS


def test_a_template_can_come_from_a_file(url, tmp_path):
    (tmp_path / "request.json").write_text(BATCH_TEMPLATE, encoding="utf-8-sig")
    request = f"@{tmp_path}/request.json"
    assert (
        query_suspect(url + "/custom/batch", TEXTS, request=request, reply_path="rows.*.best") == TEXT_LABELS
    )


def test_a_gradio_error_event_is_a_failure_and_not_a_label(url):
    assert query_suspect(url, ["a", "fail"], api="gradio", retries=1) == ["short", None]


def test_settings_hold_only_the_options_that_affect_answers(url):
    settings = open_test_suspect(url).settings()
    assert settings == open_test_suspect(url, rate=1, concurrency=2, timeout=3, retries=4, pause=5).settings()
    for change in ({"api": "tei"}, {"reply_path": "x"}, {"answer": "scores"}, {"image_format": "jpeg"}):
        assert open_test_suspect(url, **change).settings() != settings


def test_the_estimate_follows_the_rate_and_the_pauses(url):
    assert open_test_suspect("https://service.invalid/").estimate_min_seconds(2100) == 210
    assert open_test_suspect(url).estimate_min_seconds(2100) == 10.5
    assert open_test_suspect(url, api="openai", rate=4, pause=2).estimate_min_seconds(80) == 20 + 10 * 2


@pytest.mark.parametrize(
    ("inputs", "options", "remedy"),
    [
        (IMAGES, {"api": "openai"}, "--request"),
        (PAIRS, {"api": "openai"}, "second sentence"),
        (TEXTS, {"request": '["{{input}}", "{{pair}}"]'}, "--pair-column"),
        (TEXTS, {"request": '{"a": {{input}}}'}, "not JSON"),
        (TEXTS, {"request": "[" * 100_000}, "not JSON"),
        (TEXTS, {"request": '{"a": "{{text}}"}'}, "Use {{input}}"),
        (IMAGES, {"request": '{"a": "{{tensor}}"}'}, "--image-size"),
        (TEXTS, {"request": "@missing.json"}, "Check the path"),
        (TEXTS, {"api": "hf", "batch_size": 4}, "Drop --batch-size"),
        (TEXTS, {"api": "hf", "model": "large"}, "--model large is sent only with --api openai"),
        (TEXTS, {"api": "ollama"}, "Give it with --model"),
        (TEXTS, {"api": "gemini"}, ":batchEmbedContents"),
        (TEXTS, {"api": "hf", "documents": ["a document"]}, "drop --documents"),
        (TEXTS, {"api": "rerank", "documents": "missing.txt"}, "Check the path"),
        (TEXTS, {"api": "rerank", "documents": IMAGES}, "--documents holds images"),
        (IMAGES, {"api": "rerank"}, "no request for image inputs"),
        (TEXTS, {"api": "sagemaker"}, "Choose from hf"),
        (TEXTS, {"rate": float("nan")}, "--rate"),
    ],
)
def test_an_invalid_request_configuration_is_rejected(url, inputs, options, remedy):
    with pytest.raises(SslwmError, match=remedy):
        query_suspect(url, inputs, **options)
