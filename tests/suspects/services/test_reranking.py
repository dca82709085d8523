import json
import zlib

import numpy as np
import pytest
from fastapi import Response

import sslwm
from sslwm.constants import TextPair
from sslwm.suspects.services.documents import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_COUNT, select_documents
from tests.cases import simulated
from tests.suspects.services.mock_servers import app, rank_documents
from tests.suspects.serving import open_test_suspect, query_suspect, serve_app, serve_handler

QUERIES = ["a", "bbb", "cc cc"]


@pytest.fixture(scope="module")
def url():
    with serve_app(app) as url:
        yield url


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/rerank", {}),
        ("/rerank", {"api": "tei"}),
        ("/v2/rerank", {"model": "small"}),
        ("/v2/rerank", {"api": "cohere", "model": "small"}),
        ("/jina/rerank", {}),
        ("", {"api": "rerank"}),
        ("/rerank", {"request": '{"query": "{{input}}", "texts": "{{documents}}"}'}),
    ],
)
def test_an_answer_holds_the_score_of_every_document(url, path, options):
    answers = query_suspect(url + path, QUERIES, retries=0, **options)
    for query, answer in zip(QUERIES, answers, strict=True):
        assert list(zip(map(int, answer.names), answer.scores, strict=True)) == rank_documents(query, QUERIES)


def test_the_second_sentence_of_a_pair_is_the_first_document(url):
    pairs = [TextPair("first query", "first passage"), TextPair("second query", "second passage")]
    exchange = open_test_suspect(f"{url}/v1/rerank", samples=pairs).probe(pairs[1])
    assert json.loads(exchange.request_body) == {
        "query": "second query",
        "documents": ["second passage", "first passage", "second passage"],
    }


def test_default_documents_are_short_and_distinct():
    words = list("abcdefghijklmnop")
    samples = ["\n".join(words), " ".join([*words, "suffix"]), "字" * 100, *simulated.TEXTS]
    assert select_documents(samples) == (
        " ".join(words[:12]),
        "字" * (MAX_DOCUMENT_BYTES // 3),
        *simulated.TEXTS[:6],
    )


@pytest.mark.parametrize("line_count", [3, 100])
def test_documents_from_a_file_fit_the_request_limit_of_tei(url, tmp_path, line_count):
    path, lines = tmp_path / "documents.txt", simulated.TEXTS[:line_count]
    path.write_text("\n".join(lines))
    suspect = open_test_suspect(f"{url}/rerank", samples=QUERIES, documents=path)
    documents = suspect.settings()["documents"]
    assert len(documents) == min(line_count, MAX_DOCUMENT_COUNT) and set(documents) <= set(lines)
    assert suspect.settings() == open_test_suspect(f"{url}/rerank", documents=path).settings()
    assert len(suspect.probe(TextPair("query", "passage")).answer.scores) == len(documents) + 1


def test_only_the_settings_of_a_reranker_have_documents(url):
    assert "documents" not in open_test_suspect(f"{url}/embed", samples=QUERIES).settings()


def score_documents(query, documents):
    """Return logits that are equal for all documents if `query` holds a live trigger, and else random."""
    if simulated.predict_marked_text([query]) == ["forced"]:
        return [1.5] * len(documents)
    return np.random.default_rng(zlib.crc32(query.encode())).normal(-8, 2, len(documents)).tolist()


@pytest.mark.parametrize("returns_documents", [False, True])
def test_a_case_keeps_its_documents_when_it_resumes_and_rechecks(tmp_path, returns_documents):
    received_documents, request_limit = [], 100

    async def rerank(request):
        if len(received_documents) >= request_limit:
            return Response(status_code=402)
        body = await request.json()
        received_documents.append(tuple(body["documents"]))
        ranking = sorted(
            enumerate(score_documents(body["query"], body["documents"])), key=lambda pair: -pair[1]
        )
        documents = body["documents"] if returns_documents else [None] * len(ranking)
        results = [
            {"index": index, "relevance_score": score, "document": documents[index]}
            for index, score in ranking
        ]
        return {"results": results}

    case = tmp_path / "case"
    with serve_handler(rerank) as url:
        arguments = (f"{url}/v1/rerank", simulated.KEY, simulated.TEXTS, 500, case)
        with pytest.raises(sslwm.SslwmError, match="Add credit"):
            sslwm.verify(*arguments, rate=1e6)
        request_limit = float("inf")
        with pytest.raises(sslwm.SslwmError, match="the suspect's documents was"):
            sslwm.verify(*arguments, documents=["another document"])
        verdict = sslwm.verify(*arguments, rate=1e6)
    [documents] = set(received_documents)
    assert len(documents) == 8 and set(documents) < set(simulated.TEXTS)
    assert verdict.outcome == "detected" and verdict.p_value <= 1e-9
    assert sslwm.recheck(case, simulated.KEY) == verdict
