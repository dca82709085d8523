import functools
import json
from operator import itemgetter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sslwm import SslwmError
from sslwm.lineup.queries import ItemList
from sslwm.suspects.predictions import ANSWER_FIELDS
from sslwm.suspects.services.responses import parse_recorded_response
from tests.suspects.serving import open_test_suspect

SETTINGS = {
    api: open_test_suspect("http://127.0.0.1/", api=api).settings()
    for api in ("hf", "openai", "v2", "torchserve", "tfserving", "gradio")
}
FIELD_NAMES = st.sampled_from(
    [
        *("label", "score", "data", "index", "embedding", "outputs", "shape", "predictions", "error"),
        *("labels", "scores", "status", "code", "name", "other"),
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.just(10**400) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELD_NAMES, inner, max_size=3),
    max_leaves=10,
)
FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
ENVELOPES = {
    "openai": '{"data": [{"index": 0, "embedding": %s}]}',
    "v2": '{"outputs": [{"shape": [1], "data": %s}]}',
    "tfserving": '{"predictions": %s}',
    "gradio": "event: complete\ndata: [%s]\n\n",
}

parse_response = functools.partial(parse_recorded_response, case_version=2)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON_VALUES, st.sampled_from(["auto", "label", "scores", "vector"]))
def test_any_response_gives_an_answer_or_a_clear_error(value, kind):
    for api, suspect_settings in SETTINGS.items():
        for envelope in ("%s", ENVELOPES.get(api, "[%s]")):
            try:
                [answer] = parse_response(
                    suspect_settings | {"answer": kind}, envelope % json.dumps(value), 1
                )
            except SslwmError as error:
                assert str(error).isprintable()
            else:
                assert isinstance(answer, str | ItemList) or (
                    answer.ndim == 1 and len(answer) and np.isfinite(answer).all()
                )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(
        st.tuples(st.text(min_size=1, max_size=8), st.floats(0, 1)),
        min_size=1,
        max_size=5,
        unique_by=(itemgetter(0), itemgetter(1)),
    )
)
def test_scored_labels_give_the_top_one_in_any_order_and_form(scored_labels):
    objects = [{"label": label, "score": score} for label, score in scored_labels]
    responses = [
        ("hf", objects),
        ("hf", [objects]),
        (
            "hf",
            {
                "labels": [label for label, _ in scored_labels],
                "scores": [score for _, score in scored_labels],
            },
        ),
        # In an object whose values do not sum to 1, a name such as "label" is a field and not a class.
        (
            "torchserve",
            dict(scored_labels) if dict(scored_labels).keys().isdisjoint(ANSWER_FIELDS) else objects,
        ),
        ("tfserving", {"predictions": [scored_labels]}),
    ]
    for api, response in responses:
        assert parse_response(SETTINGS[api], json.dumps(response), 1) == [
            max(scored_labels, key=itemgetter(1))[0]
        ]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=4), elements=FINITE_FLOATS), st.data())
def test_vectors_are_exact_and_in_input_order(vectors, data):
    rows = vectors.tolist()
    indexed_items = [{"index": index, "embedding": row} for index, row in enumerate(rows)]
    responses = {
        "openai": {"data": data.draw(st.permutations(indexed_items))},
        "v2": {"outputs": [{"shape": vectors.shape, "data": vectors.ravel().tolist()}]},
        "tfserving": {"predictions": rows},
    }
    for api, response in responses.items():
        assert np.array_equal(parse_response(SETTINGS[api], json.dumps(response), len(rows)), vectors)


@pytest.mark.parametrize("api", ["hf", "torchserve"])
def test_a_truncated_response_is_rejected(api):
    body = '[{"label": "cat", "score": 0.25}, {"label": "dog", "score": 0.75}]'
    assert parse_response(SETTINGS[api], body, 1) == ["dog"]
    for end in range(len(body)):
        with pytest.raises(SslwmError):
            parse_response(SETTINGS[api], body[:end], 1)


@pytest.mark.parametrize(
    ("suspect_settings", "body", "message"),
    [
        (SETTINGS["tfserving"], '{"predictions": [1, 2, 3, 4]}', "4 answers for 2 inputs"),
        (SETTINGS["tfserving"], '{"predictions": [[NaN, 1], [0, 1]]}', "NaN"),
        (SETTINGS["tfserving"], '{"outputs": [1, 2]}', "nothing at the reply path"),
        (SETTINGS["openai"], json.dumps({"data": [{"index": 0, "embedding": [1.5]}] * 2}), "not numbered"),
        (SETTINGS["v2"], '{"outputs": [{"shape": [1, 2], "data": [1, 2]}]}', "not a list of 2"),
        ({"kind": "function"}, "[]", "not those of a service"),
    ],
)
def test_a_malformed_batch_response_is_rejected(suspect_settings, body, message):
    with pytest.raises(SslwmError, match=message):
        parse_response(suspect_settings, body, 2)


def parse_one(response, answer="auto", reply_path="", case_version=2):
    suspect_settings = SETTINGS["hf"] | {"answer": answer, "reply_path": reply_path}
    [parsed] = parse_recorded_response(suspect_settings, json.dumps(response), 1, case_version=case_version)
    return parsed if isinstance(parsed, str) else parsed.tolist()


@pytest.mark.parametrize("kind", ["auto", "label", "scores"])
@pytest.mark.parametrize(
    "response",
    [
        {"code": 429, "retry_after": 60},
        {"limit": 100, "remaining": 0},
        {"retry_after": 0.5},
        {"detail": "Not found"},
        {"message": "Endpoint request timed out"},
        {"status": "error"},
        {"status": "error", "label": "unknown"},
        {"success": False, "prediction": 0},
        {"code": 503, "message": "busy", "label": "neutral"},
        {"errors": ["no capacity"], "label": ""},
        [{"error": "no capacity"}],
        {"label": "Error: CUDA out of memory"},
        {"label": "Too many requests", "score": 0},
        "Rate limit exceeded",
        ["Service temporarily unavailable"],
        "Model is currently loading",
        "Invalid API key",
        "<html><body>Please sign in</body></html>",
        '{"error": "serialized twice"}',
    ],
    ids=str,
)
def test_an_error_is_never_a_label(response, kind):
    with pytest.raises(SslwmError):
        parse_one(response, kind)


@pytest.mark.parametrize("body", ["Rate limit exceeded", "Too Many Requests", "<html>Bad gateway</html>"])
def test_an_error_in_plain_text_is_never_a_label(body):
    with pytest.raises(SslwmError):
        parse_response(SETTINGS["torchserve"], body, 1)


def test_an_error_outside_the_reply_path_is_detected():
    with pytest.raises(SslwmError, match="reports the error"):
        parse_one({"error": "overloaded", "result": {"top": 0}}, reply_path="result.top")
    assert parse_one({"error": None, "code": 404, "result": {"top": 3}}, reply_path="result.top") == "3"


@pytest.mark.parametrize(
    ("response", "reply_path", "expected"),
    [
        ("error", "", "error"),
        ("timeout", "", "timeout"),
        ({"label": "error"}, "", "error"),
        ({"status": "error"}, "status", "error"),
        ({"label": "Rate limit exceeded", "score": 0.9}, "", "Rate limit exceeded"),
        ({"error": 0.7, "timeout": 0.3}, "", "error"),
        ({"error": 1, "timeout": 0}, "", "error"),
        ({"error": 2.5, "timeout": -1}, "", "error"),
        ({"code": 0.6, "time": 0.3, "status": 0.05}, "", "code"),
        ({"label": 0.2, "bottle": 0.8}, "", "bottle"),
        ({"score": 0.7, "schedule": 0.3}, "", "score"),
        ({"label": "airliner", "code": 404}, "", "airliner"),
        ({"cat": 90, "dog": 10}, "", "cat"),
    ],
    ids=str,
)
def test_a_class_may_be_named_like_an_error_or_a_field(response, reply_path, expected):
    assert parse_one(response, reply_path=reply_path) == expected


@pytest.mark.parametrize("kind", ["auto", "label", "scores"])
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"sequence": "text", "labels": ["b", "a"], "scores": [0.9, 0.1]}, "b"),
        ([{"labels": ["a", "b"], "scores": [0.1, 0.9]}], "b"),
        ({"classes": [[7, 3]], "probabilities": [[0.9, 0.1]]}, "7"),
        ({"displayNames": ["a", "b"], "ids": ["11", "12"], "confidences": [0.1, 0.9]}, "b"),
        ({"label": ["b", "a"], "score": [0.9, 0.1]}, "b"),
        ({"topics": ["b", "a"], "scores": [1, 0]}, "b"),
        ([[7, 0.9], [3, 0.1]], "7"),
    ],
    ids=str,
)
def test_parallel_arrays_give_the_top_label(response, expected, kind):
    assert parse_one(response, kind) == expected


def test_parallel_arrays_give_a_vector_in_label_order():
    assert parse_one({"labels": ["b", "a"], "scores": [0.9, 0.1]}, "vector") == [0.1, 0.9]


@pytest.mark.parametrize(
    ("response", "kind", "option"),
    [
        ({"status": 200, "positive": 0.9, "negative": 0.1}, "auto", "--reply-path"),
        ({"toxicity": 0.02, "latency": 0.03}, "auto", "--reply-path"),
        ({"class_id": 3, "latency_ms": 12}, "auto", "--reply-path"),
        ({"winner": 3, "certainty": 0.9}, "auto", "--reply-path"),
        ({"winner": 3, "total": 12}, "auto", "--answer scores"),
        ({"sentiment": "positive", "score": 0.98}, "auto", "--reply-path"),
        ({"class_id": 3, "confidence": 0.98}, "label", "--reply-path"),
        ({"toxic": True, "success": True}, "auto", "--reply-path"),
        ({"tokens": ["a", "film"], "scores": [0.1, 0.9]}, "auto", "--reply-path"),
        ([{"entity": "PER", "score": 0.9, "word": "Ann", "start": 0, "end": 3}], "label", "--reply-path"),
        ([7, 3, 12], "label", "--reply-path"),
        (7, "scores", "--answer label"),
    ],
    ids=str,
)
def test_an_ambiguous_response_names_the_option_that_resolves_it(response, kind, option):
    with pytest.raises(SslwmError, match=option):
        parse_one(response, kind)


def test_a_score_field_is_a_vector_even_when_it_is_an_integer():
    assert parse_one({"score": 1, "model": "m", "latency_ms": 12}) == [1.0]


@pytest.mark.parametrize("reply_path", ["predictions", "predictions.*.label"])
@pytest.mark.parametrize(("field", "start"), [("index", 0), ("idx", 0), ("input_index", 0), ("id", 1)])
def test_a_batch_is_ordered_by_its_index_field(field, start, reply_path):
    items = [{field: start + index, "label": label} for index, label in [(2, "c"), (0, "a"), (1, "b")]]
    suspect_settings = SETTINGS["tfserving"] | {"reply_path": reply_path}
    assert parse_response(suspect_settings, json.dumps({"predictions": items}), 3) == ["a", "b", "c"]


def test_token_vectors_in_a_flat_tensor_are_averaged():
    tensor = {"shape": [2, 2, 2], "data": [0, 1, 2, 3, 4, 5, 6, 7]}
    assert np.array_equal(
        parse_response(SETTINGS["v2"], json.dumps({"outputs": [tensor]}), 2), [[1, 2], [5, 6]]
    )


@pytest.mark.parametrize("reply_path", ["outputs.0", "outputs.hidden.data"])
@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize(
    ("shape", "pooled_axes"),
    [
        ((2, 3, 4), 1),
        ((2, 1, 4), 1),
        ((2, 1, 3, 4), (1, 2)),
        ((2, 5, 1, 1), (2, 3)),
        ((2, 5, 3, 3), (2, 3)),
        ((2, 3, 3, 5), (1, 2)),
    ],
)
def test_a_tensor_is_pooled_over_its_tokens_or_pixels(shape, pooled_axes, is_flat, reply_path):
    array = np.random.default_rng(0).normal(size=shape)
    tensor = {"name": "hidden", "shape": shape, "data": (array.ravel() if is_flat else array).tolist()}
    answers = parse_response(
        SETTINGS["v2"] | {"reply_path": reply_path}, json.dumps({"outputs": [tensor]}), 2
    )
    np.testing.assert_allclose(answers, array.mean(pooled_axes))


@pytest.mark.parametrize("shape", [[1, 2, 2], [2, 2]])
@pytest.mark.parametrize("reply_path", ["outputs.0", "outputs.0.data"])
def test_a_tensor_is_pooled_for_a_request_of_one_input(shape, reply_path):
    assert parse_one({"outputs": [{"shape": shape, "data": [0.5, 1, 2.5, 3]}]}, reply_path=reply_path) == [
        1.5,
        2,
    ]


def test_case_version_1_keeps_a_token_tensor_flat():
    body = json.dumps({"outputs": [{"shape": [1, 2, 2], "data": [0, 1, 2, 3]}]})
    assert np.array_equal(parse_recorded_response(SETTINGS["v2"], body, 1, case_version=1), [[0, 1, 2, 3]])


def test_json_in_a_bytes_tensor_is_decoded():
    data = [json.dumps({"label": "cat", "score": 0.9}), "[unknown]"]
    body = json.dumps({"outputs": [{"shape": [2, 1], "datatype": "BYTES", "data": data}]})
    assert parse_response(SETTINGS["v2"], body, 2) == ["cat", "[unknown]"]


@pytest.mark.parametrize(
    ("response", "kind", "expected"),
    [
        ({"code": 429, "retry_after": 60}, "auto", "code"),
        ("Rate limit exceeded", "auto", "Rate limit exceeded"),
        ({"labels": ["b", "a"], "scores": [0.9, 0.1]}, "label", "0"),
        ({"sentiment": "positive", "score": 0.98}, "auto", [0.98]),
        ({"score": 1}, "auto", "1"),
        ([[7, 0.5], [3, 0.25]], "auto", [5, 0.375]),
    ],
    ids=str,
)
def test_case_version_1_keeps_its_results(response, kind, expected):
    assert parse_one(response, kind, case_version=1) == expected
