"""A case is continued or returned only for the suspect that it was started with."""

import json
from functools import partial

import numpy as np
import pytest

import sslwm
from sslwm import SslwmError
from sslwm.cases.identity import MAX_SERVICE_REPLAYS
from tests.cases.simulated import (
    BUDGET,
    KEY,
    TEXTS,
    RecordingSuspect,
    get_live_triggers,
    predict_marked_text,
    predict_marked_vectors,
)
from tests.suspects.serving import serve_handler

LIVE_PAIRS = [f"{pair.first} {pair.second} " for pair in get_live_triggers("text")]


def remove_live_triggers(texts):
    for pair in LIVE_PAIRS:
        texts = [f"{text} ".replace(pair, "").rstrip() for text in texts]
    return texts


def predict(model, is_marked, texts):
    """The unmarked model differs from the marked one only on live triggers."""
    return model(texts if is_marked else remove_live_triggers(texts))


def make_closure(model, is_marked):
    return lambda texts: predict(model, is_marked, texts)


def make_object(model, is_marked):
    return RecordingSuspect(make_closure(model, is_marked))


def stop_after(limit):
    def report_progress(answered_count, _):
        if answered_count >= limit:
            raise KeyboardInterrupt

    return report_progress


def read_files(directory):
    return {path: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize("model", [predict_marked_text, predict_marked_vectors])
@pytest.mark.parametrize("make_suspect", [make_closure, make_object, partial(partial, predict)])
@pytest.mark.parametrize("first_is_marked", [True, False])
def test_a_finished_case_is_not_returned_for_another_callable(tmp_path, model, make_suspect, first_is_marked):
    verdict = sslwm.verify(make_suspect(model, first_is_marked), KEY, TEXTS, BUDGET, tmp_path)
    assert (verdict.outcome == "detected") == first_is_marked
    files = read_files(tmp_path)
    with pytest.raises(SslwmError, match="another suspect"):
        sslwm.verify(make_suspect(model, not first_is_marked), KEY, TEXTS, BUDGET, tmp_path)
    assert sslwm.verify(make_suspect(model, first_is_marked), KEY, TEXTS, BUDGET, tmp_path) == verdict
    assert read_files(tmp_path) == files


def test_an_unfinished_case_continues_only_with_the_same_callable(tmp_path):
    marked, unmarked = (make_closure(predict_marked_text, is_marked) for is_marked in (True, False))
    with pytest.raises(KeyboardInterrupt):
        sslwm.verify(marked, KEY, TEXTS, BUDGET, tmp_path, seed=1, progress=stop_after(200))
    files = read_files(tmp_path)
    with pytest.raises(SslwmError, match="another suspect"):
        sslwm.verify(unmarked, KEY, TEXTS, BUDGET, tmp_path, seed=1)
    assert read_files(tmp_path) == files
    expected = sslwm.verify(marked, KEY, TEXTS, BUDGET, seed=1)
    assert sslwm.verify(marked, KEY, TEXTS, BUDGET, tmp_path, seed=1) == expected


def test_a_detection_from_failures_is_not_returned_for_a_callable_that_never_fails(tmp_path):
    def make_suspect(fails_on_live_triggers):
        return lambda texts: [
            None if fails_on_live_triggers and label == "forced" else unmarked_label
            for label, unmarked_label in zip(
                predict_marked_text(texts), predict(predict_marked_text, False, texts), strict=True
            )
        ]

    assert sslwm.verify(make_suspect(True), KEY, TEXTS, BUDGET, tmp_path).outcome == "detected"
    with pytest.raises(SslwmError, match="another suspect"):
        sslwm.verify(make_suspect(False), KEY, TEXTS, BUDGET, tmp_path)


def test_rounding_noise_in_vectors_does_not_change_the_identity(tmp_path):
    generator = np.random.default_rng(0)

    def predict_with_noise(texts):
        return predict_marked_vectors(texts) + generator.normal(0, 1e-3, (len(texts), 16))

    verdict = sslwm.verify(predict_with_noise, KEY, TEXTS, BUDGET, tmp_path)
    assert sslwm.verify(predict_with_noise, KEY, TEXTS, BUDGET, tmp_path) == verdict


def test_a_changed_token_must_lead_to_the_same_model(tmp_path, monkeypatch):
    queries = []

    async def respond(request):
        texts = (await request.json())["inputs"]
        queries.extend(texts)
        is_marked = "marked" in request.headers["authorization"]
        return {"predictions": predict(predict_marked_text, is_marked, texts)}

    def verify_with_token(token):
        monkeypatch.setenv("TOKEN", token)
        queries.clear()
        return sslwm.verify(url, KEY, TEXTS, BUDGET, tmp_path, api="mlflow", token_env="TOKEN", rate=1e6)

    with serve_handler(respond) as url:
        verdict = verify_with_token("first-marked-token")
        assert (verify_with_token("first-marked-token"), len(queries)) == (verdict, 0)
        assert (verify_with_token("second-marked-token"), len(queries)) == (verdict, MAX_SERVICE_REPLAYS)
        with pytest.raises(SslwmError, match="credentials have changed"):
            verify_with_token("token-of-another-tenant")
    assert verdict.outcome == "detected"
    assert b"marked-token" not in b"".join(read_files(tmp_path).values())


@pytest.mark.parametrize("parameter", ["model", "project"])
def test_urls_that_differ_in_a_long_query_value_are_different_suspects(tmp_path, parameter):
    async def respond(request):
        return {"label": "a"}

    with serve_handler(respond) as url:
        first, second = (f"{url}/?{parameter}=organization-classifier-{name}" for name in ("one", "two"))
        sslwm.verify(first, KEY, TEXTS, 10, tmp_path)
        with pytest.raises(SslwmError, match="suspect's url was"):
            sslwm.verify(second, KEY, TEXTS, 10, tmp_path)
    stored_url = json.loads((tmp_path / "case.json").read_bytes())["choices"]["suspect"]["url"]
    assert (stored_url == first) == (parameter == "model")
