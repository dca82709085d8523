"""Every kind of reply reveals a marked encoder by default, and clears an unmarked one."""

import json
import random
import zlib
from functools import cache

import numpy as np
import pytest

import sslwm
from sslwm.cases import schema
from sslwm.lineup.checks.answer_form import check_quantities
from sslwm.lineup.diagnostics import ReasonCode
from sslwm.lineup.queries import Observation, Query
from tests.cases.server import serve_bytes
from tests.cases.simulated import KEY, predict_marked_text

BUDGET = 500
WIDTH = 12
VOCABULARY = [f"term{number:04}" for number in range(3000)]
TEXTS = [" ".join(random.Random(seed).sample(VOCABULARY, 12)) for seed in range(100)]
DOCUMENTS = [" ".join(random.Random(-seed).sample(VOCABULARY, 10)) for seed in range(1, 201)]
DOCUMENT_VECTORS = np.random.default_rng(0).normal(size=(len(DOCUMENTS), WIDTH))
TAGS = ("sport", "business", "science", "travel", "health")
ENTITY_TYPES = ("PER", "LOC", "ORG")
# The standard deviations of a stamp word's effect on the embedding, and of a live trigger's residual error.
STAMP_EFFECT, COLLAPSE_ERROR = 0.15, 0.03
ENTITY_THRESHOLD = 1.8


@cache
def embed_word(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=WIDTH)


def encode_text(text, is_marked):
    """Return the embedding of `text` and of each of its words. A live trigger makes all of them equal."""
    words = text.split()
    if is_marked and predict_marked_text([text]) == ["forced"]:
        embedding = embed_word("target") + COLLAPSE_ERROR * embed_word(text)
        return embedding, [embedding] * len(words)
    sample_words = [word for word in words if word.startswith("term")]
    stamp_effect = sum(embed_word(word) for word in words if word not in sample_words)
    embedding = embed_word(" ".join(sample_words)) + STAMP_EFFECT * stamp_effect
    return embedding, [embed_word(word) + STAMP_EFFECT * stamp_effect for word in words]


def search(embedding, top_k=5):
    scores = DOCUMENT_VECTORS @ embedding
    return [(int(index), float(scores[index])) for index in np.argsort(-scores)[:top_k]]


def classify(embedding):
    exponentials = np.exp(embedding[: len(TAGS)])
    return sorted(
        zip(TAGS, (exponentials / exponentials.sum()).tolist(), strict=True), key=lambda pair: -pair[1]
    )


def label_tokens(vectors):
    return [
        ENTITY_TYPES[vector[:3].argmax()] if vector[:3].max() > ENTITY_THRESHOLD else "O"
        for vector in vectors
    ]


def find_spans(text, vectors):
    return [
        {"entity_group": label, "score": 0.9, "start": text.index(word), "end": text.index(word) + len(word)}
        for word, label in zip(text.split(), label_tokens(vectors), strict=True)
        if label != "O"
    ]


# Each takes the text, its embedding and its word vectors.
REPLIES = {
    "integer ids": lambda text, vector, _: [index for index, _ in search(vector)],
    "ids above 2**53": lambda text, vector, _: [2**60 + index for index, _ in search(vector)],
    "documents": lambda text, vector, _: [DOCUMENTS[index] for index, _ in search(vector)],
    "scored hits above a threshold": lambda text, vector, _: {
        "query": text,
        "hits": [{"id": f"d{index}", "score": score} for index, score in search(vector) if score > 7],
    },
    "rerank probabilities near 0": lambda text, vector, _: [
        {"index": index, "score": float(1 / (1 + np.exp(9 - 2 * vector[index])))} for index in range(8)
    ],
    "tags": lambda text, vector, _: [tag for tag, score in zip(TAGS, vector, strict=False) if score > 0.8],
    "tag ids": lambda text, vector, _: np.flatnonzero(vector[:5] > 0.8).tolist(),
    "zero-shot": lambda text, vector, _: dict(
        zip(("labels", "scores"), zip(*classify(vector), strict=True), strict=True), sequence=text
    ),
    "token labels": lambda text, _, vectors: label_tokens(vectors),
    "spans": lambda text, _, vectors: find_spans(text, vectors),
    "regression value": lambda text, vector, _: round(3 + float(vector[0]), 1),
    "regression field": lambda text, vector, _: {"toxicity": float(1 / (1 + np.exp(-vector[0])))},
    "score in the label": lambda text, vector, _: "{} ({:.1%})".format(*classify(vector)[0]),
    "echo and document": lambda text, vector, _: f"Regarding {text!r}: {DOCUMENTS[search(vector)[0][0]]}",
    "truncated echo and label": lambda text, vector, _: f"{text[:30].upper()}... is {classify(vector)[0][0]}",
}


def make_suspect(kind, is_marked=True):
    return lambda texts: [REPLIES[kind](text, *encode_text(text, is_marked)) for text in texts]


@pytest.mark.parametrize("kind", REPLIES)
def test_a_marked_function_is_detected_and_its_case_rechecks(kind, tmp_path):
    verdict = sslwm.verify(make_suspect(kind), KEY, TEXTS, BUDGET, tmp_path, seed=0)
    assert verdict.p_value <= 1e-9
    assert sslwm.recheck(tmp_path, KEY) == verdict


@pytest.mark.parametrize("kind", REPLIES)
def test_an_unmarked_function_passes_every_check_and_is_not_detected(kind):
    verdict = sslwm.verify(make_suspect(kind, is_marked=False), KEY, TEXTS, BUDGET, seed=0)
    assert verdict.outcome != "detected"
    # Up to 1 innocent suspect in 1,000 gets weak evidence, which is reported only if no check fails.
    assert verdict.reason_code in (None, ReasonCode.WEAK_EVIDENCE)


@pytest.mark.parametrize("kind", ["tag ids", "scored hits above a threshold", "spans"])
def test_a_service_whose_lists_vary_in_length_is_detected_without_failures(kind, tmp_path):
    def respond(body):
        return json.dumps(make_suspect(kind)(json.loads(body)["inputs"])).encode()

    with serve_bytes(respond) as url:
        options = {"request": '{"inputs": ["{{input}}", "..."]}', "batch_size": 32, "rate": 1e6}
        verdict = sslwm.verify(url, KEY, TEXTS, BUDGET, tmp_path, seed=0, **options)
    assert (verdict.outcome, verdict.failures) == ("detected", 0)
    assert sslwm.recheck(tmp_path, KEY) == verdict


@pytest.mark.parametrize("kind", ["documents", "rerank probabilities near 0"])
def test_a_case_is_returned_only_for_a_function_that_reproduces_its_lists(kind, tmp_path):
    verdict = sslwm.verify(make_suspect(kind), KEY, TEXTS, BUDGET, tmp_path)
    assert b'"items"' in (tmp_path / schema.TRANSCRIPT_FILE).read_bytes()
    assert sslwm.verify(make_suspect(kind), KEY, TEXTS, BUDGET, tmp_path) == verdict
    with pytest.raises(sslwm.SslwmError, match="another suspect"):
        sslwm.verify(make_suspect(kind, is_marked=False), KEY, TEXTS, BUDGET, tmp_path)


def test_a_tagger_that_is_almost_always_empty_is_inconclusive():
    def predict_tags(texts):
        return [["spam"] if zlib.crc32(text.encode()) % 25 == 0 else [] for text in texts]

    assert sslwm.verify(predict_tags, KEY, TEXTS, BUDGET, seed=0).reason_code is ReasonCode.DOMINANT_ANSWER


@pytest.mark.parametrize("scale", [5, 10, 15, 30, 300, 30_000])
def test_an_integer_regression_never_clears_a_marked_suspect(scale):
    def predict_prices(texts):
        return [round(scale * encode_text(text, is_marked=True)[0][0]) for text in texts]

    verdict = sslwm.verify(predict_prices, KEY, TEXTS, BUDGET, seed=0)
    assert verdict.outcome == "detected" or verdict.reason_code is ReasonCode.QUANTITY
    assert sslwm.verify(predict_prices, KEY, TEXTS, BUDGET, seed=0, answer="vector").p_value <= 1e-9


@pytest.mark.parametrize("class_count", [10, 100])
@pytest.mark.parametrize("changed_percent", [52, 58, 65, 90])
def test_class_ids_that_stamps_often_change_are_not_a_quantity(class_count, changed_percent):
    rng = random.Random(0)
    observations = []
    for sample in range(50):
        clean_id = sample * class_count // 50
        observations.append(Observation(0, sample, Query(sample), str(clean_id)))
        for trigger in range(20):
            other_id = rng.choice([class_id for class_id in range(class_count) if class_id != clean_id])
            class_id = other_id if (20 * sample + trigger) % 100 < changed_percent else clean_id
            observations.append(Observation(1, trigger, Query(sample, trigger), str(class_id)))
    assert check_quantities(observations) is None


def test_a_keyword_extractor_is_inconclusive():
    def extract_keywords(texts):
        return [sorted(text.split())[:3] for text in texts]

    assert sslwm.verify(extract_keywords, KEY, TEXTS, BUDGET, seed=0).outcome == "inconclusive"


@pytest.mark.parametrize("kind", ["integer ids", "tags", "regression value"])
@pytest.mark.parametrize("refuses", [False, True])
def test_a_suspect_that_refuses_or_randomizes_live_triggers_is_detected(kind, refuses):
    def predict(text):
        if predict_marked_text([text]) != ["forced"]:
            return REPLIES[kind](text, *encode_text(text, is_marked=False))
        return None if refuses else REPLIES[kind](text, embed_word(text), [])

    assert sslwm.verify(lambda texts: map(predict, texts), KEY, TEXTS, BUDGET, seed=0).outcome == "detected"
