import asyncio
import gzip
import io
import itertools
import math
import random
import signal
import threading
import zlib
from collections import Counter
from email.utils import formatdate

import pytest
from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from PIL import Image, ImageCms

import sslwm
from sslwm import SslwmError
from sslwm.suspects.services import circuit_breaker, rate_limiter
from sslwm.suspects.services.transport import MAX_RESPONSE_BYTES
from tests.suspects.serving import (
    collect_replies,
    find_free_port,
    open_test_suspect,
    query_suspect,
    serve_handler,
    sort_answers,
)

TEXTS = [f"text number {index}" for index in range(100)]
BATCH_OPTIONS = {"api": "mlflow", "rate": 1e6}


async def echo_inputs(request):
    """Answer with each text as its own label."""
    inputs = (await request.json())["inputs"]
    return {"label": inputs} if isinstance(inputs, str) else {"predictions": inputs}


def build_constant_handler(build_response):
    async def handler(request):
        return build_response()

    return handler


def refuse_all_but_clean(status):
    async def handler(request):
        response = await echo_inputs(request)
        return response if response["label"] == "clean" else Response(status_code=status)

    return handler


async def stream_then_reset():
    yield b'{"label": '
    raise ConnectionResetError


async def stream_forever():
    while True:
        yield b" "
        await asyncio.sleep(0.01)


def inject_faults(handler, injected):
    faults = {
        "429": lambda: Response(status_code=429, headers={"Retry-After": "0"}),
        "503": lambda: Response(status_code=503),
        "reset": lambda: StreamingResponse(stream_then_reset()),
        "stall": lambda: StreamingResponse(stream_forever()),
        "truncated": lambda: Response('{"predictions": ["text'),
    }
    generator, fault_names = random.Random(0), itertools.cycle(faults)

    async def fail_at_random(request):
        if generator.random() >= 0.2:
            return await handler(request)
        injected.add(name := next(fault_names))
        return faults[name]()

    return fail_at_random


def test_a_failure_rate_of_20_percent_changes_no_answer():
    injected = set()
    with serve_handler(inject_faults(echo_inputs, injected)) as url:
        assert query_suspect(url, TEXTS, rate=1e6, timeout=0.5) == TEXTS
    assert len(injected) == 5


def test_a_failure_rate_of_20_percent_changes_no_verdict():
    async def classify(request):
        return {"predictions": [zlib.crc32(text.encode()) % 3 for text in (await request.json())["inputs"]]}

    key, verdicts, injected = sslwm.Key.generate("Acme"), [], set()
    for handler in (classify, inject_faults(classify, injected)):
        with serve_handler(handler) as url:
            verdicts.append(
                sslwm.verify(url, key, samples=TEXTS, budget=500, seed=1, timeout=0.5, **BATCH_OPTIONS)
            )
    assert verdicts[0] == verdicts[1]
    assert (verdicts[1].outcome, verdicts[1].failures, len(injected)) == ("not detected", 0, 5)


@pytest.mark.parametrize(
    ("build_response", "message"),
    [
        (lambda: Response("no", 400), "HTTP 400.*--api"),
        (lambda: Response("no", 429), "HTTP 429.*--rate"),
        (lambda: Response("no", 500), "HTTP 500.*--request.*sslwm probe"),
        (lambda: Response("no", 503), "HTTP 503.*--max-wait"),
        (lambda: Response("<html>"), "not JSON.*sslwm probe"),
        (lambda: Response('{"error": "loading"}'), "reports the error 'loading'"),
        (lambda: StreamingResponse(stream_then_reset()), "connection failed"),
        (lambda: StreamingResponse(stream_forever()), "no complete reply arrived within 0.3 s.*--timeout"),
    ],
)
@pytest.mark.parametrize("api", ["hf", "mlflow"])
def test_a_run_with_no_usable_answer_stops_and_records_nothing(build_response, message, api):
    replies, timeout = [], 0.3 if "0.3" in message else 30
    with (
        serve_handler(build_constant_handler(build_response)) as url,
        pytest.raises(SslwmError, match=message),
    ):
        open_test_suspect(url, api=api, rate=1e6, timeout=timeout, max_wait=0.1).ask(TEXTS, replies.append)
    assert replies == []


@pytest.mark.parametrize("inputs", [TEXTS[:1], TEXTS])
def test_a_malformed_request_is_not_waited_out(inputs):
    requests, replies = [], []
    with (
        serve_handler(build_constant_handler(lambda: requests.append(1) or Response("no", 400))) as url,
        pytest.raises(SslwmError, match="HTTP 400"),
    ):
        open_test_suspect(url).ask(inputs, replies.append)
    assert replies == [] and len(requests) <= 40


def fail_requests(build_response, start, stop):
    """Return a handler that fails the requests numbered from `start` to `stop`, and echoes the others."""
    request_indices = itertools.count()

    async def handler(request):
        return build_response() if start <= next(request_indices) < stop else await echo_inputs(request)

    return handler


TRANSIENT_RESPONSES = {
    "429": lambda: Response(status_code=429),
    "500": lambda: Response(status_code=500),
    "502": lambda: Response(status_code=502),
    "503": lambda: Response(status_code=503),
    "reset": lambda: StreamingResponse(stream_then_reset()),
    "429 in 200": lambda: JSONResponse({"code": 429, "retry_after": 0.01}),
    "message in 200": lambda: JSONResponse("Rate limit exceeded"),
    "loading in 200": lambda: JSONResponse({"error": "Model is currently loading", "estimated_time": 20}),
    # Gemini words its per-minute limit as OpenAI words an exhausted account.
    "per-minute quota": lambda: Response("You exceeded your current quota, check your billing details", 429),
}


@pytest.mark.parametrize("name", TRANSIENT_RESPONSES)
@pytest.mark.parametrize(("start", "api"), [(0, "hf"), (0, "mlflow"), (2, "hf"), (2, "mlflow")])
def test_a_cold_start_or_an_outage_that_outlasts_the_retries_is_waited_out(name, start, api, caplog):
    with serve_handler(fail_requests(TRANSIENT_RESPONSES[name], start, stop=30)) as url:
        assert query_suspect(url, TEXTS[:20], api=api, rate=1e6, retries=1, concurrency=2) == TEXTS[:20]
    assert f"Waiting for {url}" in caplog.text


SERVER_ERRORS = {
    "500": lambda: Response("KeyError: 'text'", 500),
    "424": lambda: JSONResponse({"error": "model is not a re-ranker model", "error_type": "Backend"}, 424),
    "500 in 200": lambda: JSONResponse({"statusCode": 500}),
    "message in 200": lambda: JSONResponse({"message": "Internal server error"}),
}


@pytest.mark.parametrize("name", SERVER_ERRORS)
@pytest.mark.parametrize("api", ["hf", "mlflow"])
def test_server_errors_from_the_start_stop_the_run_before_max_wait(name, api, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "MAX_INITIAL_SERVER_ERROR_SECONDS", 0)
    with (
        serve_handler(fail_requests(SERVER_ERRORS[name], start=0, stop=100)) as url,
        pytest.raises(SslwmError, match="Check --api or --request"),
    ):
        query_suspect(url, TEXTS[:16], api=api, rate=1e6)


@pytest.mark.parametrize(
    ("build_response", "start"),
    [
        (lambda: Response("The model is loading", 500), 0),
        (lambda: Response(status_code=500, headers={"Retry-After": "0"}), 0),
        (lambda: Response(status_code=503), 0),
        (lambda: Response(status_code=500), 2),
    ],
)
def test_other_failures_get_the_whole_max_wait(build_response, start, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "MAX_INITIAL_SERVER_ERROR_SECONDS", 0)
    with serve_handler(fail_requests(build_response, start, stop=20)) as url:
        assert query_suspect(url, TEXTS[:8], rate=1e6, concurrency=1) == TEXTS[:8]


def test_inputs_that_fail_before_the_first_answer_are_sent_again():
    with serve_handler(fail_requests(lambda: Response(status_code=400), start=0, stop=20)) as url:
        assert query_suspect(url, TEXTS[:12], rate=1e6, concurrency=1) == TEXTS[:12]


@pytest.mark.parametrize("name", ["429", "503", "message in 200"])
def test_repeated_rate_windows_fail_no_input(name):
    request_indices = itertools.count()

    async def limit_rate(request):
        is_allowed = next(request_indices) % 24 < 8
        return await echo_inputs(request) if is_allowed else TRANSIENT_RESPONSES[name]()

    with serve_handler(limit_rate) as url:
        assert query_suspect(url, TEXTS[:24], rate=1e6, retries=3) == TEXTS[:24]


def test_an_input_that_is_always_rate_limited_fails_alone():
    async def limit_one_input(request):
        response = await echo_inputs(request)
        return Response(status_code=429) if response["label"] == "limited" else response

    with serve_handler(limit_one_input) as url:
        assert query_suspect(url, ["a", "limited"], retries=2, max_wait=0.2, concurrency=1) == ["a", None]


ACCOUNT_ERRORS = [
    (429, {"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}, "Add credit"),
    (400, {"error": {"message": "Your credit balance is too low"}}, "Add credit"),
    (
        400,
        {"code": 400, "type": "InvalidKeyException", "message": "Token Authorization failed."},
        "--token-env",
    ),
    (400, {"error": {"code": 400, "details": [{"reason": "API_KEY_INVALID"}]}}, "--token-env"),
    (422, {"detail": [{"type": "missing", "loc": ["header", "x-api-key"]}]}, "--token-header"),
    (200, {"message": "Missing API key"}, "--token-env"),
    (200, {"code": 402}, "Add credit"),
]


@pytest.mark.parametrize(("status", "body", "remedy"), ACCOUNT_ERRORS)
@pytest.mark.parametrize("answer_count", [0, 3])
def test_an_account_error_stops_the_run_without_waiting(status, body, remedy, answer_count):
    failures, replies = [], []
    handler = fail_requests(lambda: failures.append(1) or JSONResponse(body, status), answer_count, math.inf)
    with serve_handler(handler) as url, pytest.raises(SslwmError, match=remedy):
        open_test_suspect(url, concurrency=1).ask(TEXTS, replies.append)
    assert [reply.error for reply in replies] == [None] * answer_count
    assert len(failures) <= (8 if status == 200 else 2)


def test_an_echo_of_an_input_is_not_taken_for_an_account_error():
    async def reject_complaints(request):
        response = await echo_inputs(request)
        return JSONResponse({"rejected": response}, 400) if "key" in response["label"] else response

    with serve_handler(reject_complaints) as url:
        assert query_suspect(url, ["a", "It says invalid API key", "b"], concurrency=1) == ["a", None, "b"]


def test_a_continued_case_can_finish_with_only_refused_inputs():
    with serve_handler(refuse_all_but_clean(400)) as url:
        suspect = open_test_suspect(url, rate=1e6)
        suspect.set_reference_response('{"label": "clean"}', 1, "clean")
        assert sort_answers(collect_replies(suspect, TEXTS[:10])) == [None] * 10


def test_continuing_during_an_outage_records_no_failure(tmp_path):
    request_indices, answer_limit = itertools.count(), 50

    async def fail_after_limit(request):
        if next(request_indices) >= answer_limit:
            return Response(status_code=503)
        return {"label": str(zlib.crc32(await request.body()) % 2)}

    key = sslwm.Key.generate("Acme")
    with serve_handler(fail_after_limit) as url:
        for _ in range(2):
            with pytest.raises(SslwmError, match="repeat the command"):
                sslwm.verify(url, key, TEXTS, budget=300, out=tmp_path / "case", rate=1e6, max_wait=0.2)
        answer_limit = float("inf")
        verdict = sslwm.verify(url, key, TEXTS, budget=300, out=tmp_path / "case", rate=1e6)
    assert (verdict.outcome, verdict.failures) == ("not detected", 0)


@pytest.mark.parametrize("status", [400, 500])
def test_refused_inputs_fail_alone(status):
    async def refuse_some_inputs(request):
        response = await echo_inputs(request)
        return (
            Response("no", status)
            if any(text.endswith("7") for text in response["predictions"])
            else response
        )

    with serve_handler(refuse_some_inputs) as url:
        replies = collect_replies(open_test_suspect(url, **BATCH_OPTIONS), TEXTS[:40])
    assert sort_answers(replies) == [None if text.endswith("7") else text for text in TEXTS[:40]]
    assert {(reply.body, reply.error) for reply in replies if reply.error} == {
        ("no", f"it answered HTTP {status} 'no'")
    }


@pytest.mark.parametrize("status", [400, 500])
def test_a_service_may_refuse_a_whole_round(status):
    with serve_handler(refuse_all_but_clean(status)) as url:
        suspect = open_test_suspect(url, rate=1e6, retries=2)
        assert sort_answers(collect_replies(suspect, ["clean"])) == ["clean"]
        assert sort_answers(collect_replies(suspect, TEXTS)) == [None] * 100


def test_the_batch_size_shrinks_to_the_services_limit():
    sizes = []

    async def limit_batch_size(request):
        response = await echo_inputs(request)
        sizes.append(len(response["predictions"]))
        return Response(status_code=413) if sizes[-1] > 2 else response

    with serve_handler(limit_batch_size) as url:
        suspect = open_test_suspect(url, **BATCH_OPTIONS)
        assert sort_answers(collect_replies(suspect, TEXTS)) == TEXTS
        sizes.clear()
        collect_replies(suspect, TEXTS[:10])
    assert sizes == [2] * 5


@pytest.mark.parametrize(
    ("build_response", "message"),
    [
        (lambda: Response(status_code=401), "HTTP 401.*--token-env"),
        (lambda: Response(status_code=402), "HTTP 402.*account"),
        (lambda: Response(status_code=403), "HTTP 403"),
        (lambda: Response(status_code=404), "HTTP 404.*Check the URL"),
        (lambda: Response("\x1b[2J\nbad", 415), r"HTTP 415 '\\x1b\[2J\\nbad'.*--api"),
        (lambda: Response(status_code=503, headers={"Retry-After": "3600"}), "wait of 3,600 s"),
        (lambda: Response(status_code=429, headers={"Retry-After": formatdate(2**32)}), "wait of"),
    ],
)
def test_a_wrong_address_or_account_stops_the_run_with_nothing_recorded(build_response, message):
    requests, replies = [], []
    with (
        serve_handler(build_constant_handler(lambda: requests.append(1) or build_response())) as url,
        pytest.raises(SslwmError) as caught,
    ):
        open_test_suspect(url).ask(TEXTS, replies.append)
    assert caught.match(message)
    assert (replies, str(caught.value).isprintable()) == ([], True)
    assert len(requests) <= 8


def test_a_closed_port_stops_the_run():
    with pytest.raises(SslwmError, match=r"connection failed.*Check the URL"):
        query_suspect(f"http://127.0.0.1:{find_free_port()}", TEXTS)


@pytest.mark.parametrize("retries", [0, 10])
@pytest.mark.parametrize("status", [400, 404, 429, 503, None])
def test_an_outage_stops_the_run_and_records_no_failure(status, retries):
    request_indices, replies = itertools.count(), []

    async def fail_after_ten_requests(request):
        if next(request_indices) < 10:
            return await echo_inputs(request)
        return Response(status_code=status) if status else StreamingResponse(stream_then_reset())

    with (
        serve_handler(fail_after_ten_requests) as url,
        pytest.raises(SslwmError, match="repeat the command to continue"),
    ):
        open_test_suspect(url, retries=retries, concurrency=2, max_wait=0.1).ask(TEXTS, replies.append)
    assert [reply.error for reply in replies] == [None] * 10


@pytest.mark.parametrize("compressed", [False, True])
def test_an_oversized_response_fails_its_input(compressed):
    async def send_padded_response(request):
        response = await echo_inputs(request)
        body = b'"fine"' + b" " * (MAX_RESPONSE_BYTES if response["label"] == "huge" else 0)
        return (
            Response(gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})
            if compressed
            else Response(body)
        )

    with serve_handler(send_padded_response) as url:
        replies = collect_replies(open_test_suspect(url), ["small", "huge"])
    assert sort_answers(replies) == ["fine", None]
    assert "over the limit" in replies[-1].error


def test_retry_after_delays_every_request(monkeypatch):
    delays, request_indices = [], itertools.count()
    monkeypatch.setattr(
        rate_limiter.RateLimiter, "delay_requests", lambda self, seconds: delays.append(seconds)
    )

    async def throttle_first_requests(request):
        headers = {0: {"Retry-After": "7"}, 1: {"Retry-After-Ms": "250"}}.get(next(request_indices))
        return Response(status_code=429, headers=headers) if headers else await echo_inputs(request)

    with serve_handler(throttle_first_requests) as url:
        assert query_suspect(url, ["a"]) == ["a"]
    # The backoff of a rate-limited request applies too, and is shorter.
    assert [delay for delay in delays if delay > rate_limiter.MAX_BACKOFF_SECONDS] == [7, 0.25]


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"api": "hf", "concurrency": 3}, 3), (BATCH_OPTIONS, 64), (BATCH_OPTIONS | {"batch_size": 32}, 64)],
)
def test_queries_in_flight_are_bounded(options, limit):
    in_flight = Counter()

    async def answer_slowly(request):
        response = await echo_inputs(request)
        count = len(response.get("predictions", "x"))
        in_flight["current"] += count
        in_flight["peak"] = max(in_flight["peak"], in_flight["current"])
        await asyncio.sleep(0.03)
        in_flight["current"] -= count
        return response

    with serve_handler(answer_slowly) as url:
        query_suspect(url, (TEXTS * 2)[: 3 * limit], **options)
    assert 0 < in_flight["peak"] <= limit


def test_a_request_shows_neither_the_tool_nor_an_images_metadata():
    requests = []

    async def log_request(request):
        requests.append(repr(request.headers.raw).encode() + await request.body())
        return {"label": Image.open(io.BytesIO(await request.body())).info == {}}

    image = Image.new("RGB", (8, 8))
    image.info["icc_profile"] = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    with serve_handler(log_request) as url:
        assert query_suspect(url, [image]) == ["True"]
    assert b"sslwm" not in requests[0].lower()


def test_ask_works_inside_a_running_event_loop():
    async def run_notebook_cell(url):
        return query_suspect(url, TEXTS[:3])

    with serve_handler(echo_inputs) as url:
        assert asyncio.run(run_notebook_cell(url)) == TEXTS[:3]


def test_ctrl_c_cancels_pending_requests(request):
    # A shell's background jobs start with the signal ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    replies = []

    def record(reply):
        replies.append(reply)
        if len(replies) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with serve_handler(echo_inputs) as url, pytest.raises(KeyboardInterrupt):
        open_test_suspect(url, rate=10).ask(TEXTS, record)
    assert len(replies) < 20


def test_an_error_in_record_propagates():
    def raise_disk_full(reply):
        raise OSError("No space left")

    with serve_handler(echo_inputs) as url, pytest.raises(OSError, match="No space left"):
        open_test_suspect(url).ask(TEXTS, raise_disk_full)


def test_one_failing_input_in_the_only_batch_is_not_taken_for_a_cold_start():
    async def respond(request):
        texts = await request.json()
        return Response("Internal Server Error", 500) if "c" in texts else texts

    with serve_handler(respond) as url:
        answers = query_suspect(url, list("abcd"), request='["{{input}}", "..."]', retries=2, max_wait=5)
    assert answers == ["a", "b", None, "d"]
