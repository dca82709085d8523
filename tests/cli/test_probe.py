import itertools
import json

import pytest
from fastapi import Response
from typer.testing import CliRunner

from sslwm.cli.app import app
from tests.cases.server import serve_bytes
from tests.suspects.services import mock_servers
from tests.suspects.serving import IMAGES, serve_app, serve_handler


@pytest.fixture
def probe(tmp_path):
    (tmp_path / "texts.txt").write_text("a fine film\n")
    (tmp_path / "images").mkdir()
    IMAGES[0].save(tmp_path / "images" / "red.png")

    def run(suspect, *options, samples="texts.txt"):
        arguments = ["probe", suspect, "--samples", str(tmp_path / samples), *options]
        return CliRunner().invoke(app, arguments, env={"MY_TOKEN": "abc"})

    return run


def test_probe_shows_the_request_the_reply_and_the_reading(probe):
    with serve_app(mock_servers.app) as url:
        text = probe(f"{url}/hf/serverless", "--token-env", "MY_TOKEN")
        image = probe(f"{url}/hf/serverless", samples="images")
        vector = probe(f"{url}/embed")
    for part in (
        f"POST {url}/hf",
        "authorization: ***",
        '{"inputs":"a fine film"}',
        '"decoy"',
        "label 'long'",
    ):
        assert part in text.stdout
    assert "bytes that hold the image" in image.stdout and "label 'red'" in image.stdout
    assert "a vector of 2 numbers, starting 11, 0.5" in vector.stdout


def test_a_failed_probe_is_sent_once_and_its_reply_stays_text(probe):
    calls = []

    async def broken(request):
        calls.append(request)
        return Response("\x1b]0;title\x07" + "x" * 5000, 503)

    with serve_handler(broken) as url:
        result = probe(url)
    assert (len(calls), result.exit_code) == (1, 1)
    assert r"\x1b]0;title\x07xxx" in result.stdout and "xxx…" in result.stdout
    assert "HTTP 503" in str(result.exception)


def respond_with_schema_change(count):
    return [{"label": "a", "score": 0.9}] if count < 3 else {"code": 429, "retry_after": 60}


@pytest.mark.parametrize(
    ("respond", "status", "message"),
    [
        (lambda count, text: {"label": text[-1]}, 0, "16 queries got answers of one form"),
        (lambda count, text: {"label": "same"}, 0, "All got the same label"),
        (lambda count, text: {"label": f"Regarding {text!r}: page 7"}, 0, "answers of one form"),
        (lambda count, text: {"hits": [{"id": text[-1]}, {"id": "a"}]}, 0, "a list of 2 items"),
        (lambda count, text: {"tags": []}, 0, "All got the same label or list"),
        (lambda count, text: {"ids": [f"a{count % 7}", f"b{count % 7}"]}, 4, "answers do not repeat"),
        (lambda count, text: {"label": f"a (request {count})"}, 4, "answers do not repeat"),
        (lambda count, text: {"label": f"good (0.9{text[-1]})"}, 0, "answers of one form"),
        (lambda count, text: respond_with_schema_change(count), 1, "retry_after"),
    ],
)
def test_probe_shows_the_doubts_that_would_spoil_a_verification(probe, tmp_path, respond, status, message):
    (tmp_path / "many.txt").write_text("\n".join(f"A fine film, part {number}" for number in range(10)))
    counts = itertools.count()
    with serve_bytes(
        lambda body: json.dumps(respond(next(counts), json.loads(body)["inputs"])).encode()
    ) as url:
        result = probe(url, samples="many.txt")
    assert (result.exit_code, message in result.stdout) == (status, True)
    assert next(counts) <= 16


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("answer", [lambda text: text[-1], lambda text: [int(text[-1]), 0.5]])
def test_probe_notices_batches_that_come_back_in_another_order(probe, tmp_path, answer, is_reversed):
    def respond(body):
        texts = json.loads(body)["inputs"]
        return json.dumps([answer(text) for text in (texts[::-1] if is_reversed else texts)]).encode()

    (tmp_path / "many.txt").write_text("\n".join(f"A fine film, part {number}" for number in range(10)))
    with serve_bytes(respond) as url:
        result = probe(url, "--request", '{"inputs": ["{{input}}", "..."]}', samples="many.txt")
    assert (result.exit_code, "--batch-size 1" in result.stdout) == (4 * is_reversed, is_reversed)


def test_probe_asks_a_function(probe):
    assert "label 'a fine film'" in probe("builtins:list").stdout


def test_an_option_out_of_range_is_a_usage_error(probe):
    result = probe("builtins:list", "--rate", "0")
    assert result.exit_code == 2 and "--rate cannot be 0" in result.stderr
