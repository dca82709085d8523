import base64
import html
import json
import logging
import re
from urllib.parse import quote_plus

import pytest
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse

from sslwm import SslwmError
from sslwm.suspects.manual import ManualSuspect
from tests.suspects.serving import collect_replies, open_test_suspect, query_suspect, serve_handler

SECRET = "s3cret/To+ken"
ENCODED_SECRET = "s3cret%2FTo%2Bken"
BASIC_CREDENTIALS = base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture(scope="module")
def echo_server():
    """Yield the URL and the request log of a server that echoes each request, with the status in its text."""
    requests = []

    async def echo_request(request):
        body = await request.json()
        requests.append(
            {
                **request.headers,
                "url": str(request.url),
                "path": request.scope["path"],
                **request.query_params,
                **body,
            }
        )
        return JSONResponse(
            {"label": "fine", "echo": list(reversed(requests[-1].values()))}, int(body["inputs"])
        )

    with serve_handler(echo_request) as url:
        yield url, requests


@pytest.mark.parametrize(
    ("address", "options", "expected_field"),
    [
        ("http://HOST/", {"token_env": "MY_TOKEN"}, ("authorization", f"Bearer {SECRET}")),
        ("http://HOST/", {"token_file": "token", "token_header": "X-Key"}, ("x-key", SECRET)),
        (
            "http://HOST/",
            {"token_env": "MY_TOKEN", "request": '{"inputs": "{{input}}", "k": "{{token}}"}'},
            ("k", SECRET),
        ),
        (
            "http://HOST/",
            {"request": json.dumps({"inputs": "{{input}}", "api_key": SECRET})},
            ("api_key", SECRET),
        ),
        (f"http://me:{ENCODED_SECRET}@HOST/", {}, ("authorization", f"Basic {BASIC_CREDENTIALS}")),
        (f"http://HOST/?v=2&api_key={ENCODED_SECRET}", {}, ("api_key", SECRET)),
        (f"http://HOST/?k={ENCODED_SECRET}0123456789", {}, ("k", f"{SECRET}0123456789")),
        (f"http://HOST/key/{ENCODED_SECRET}/", {}, ("path", f"/key/{SECRET}/")),
        ("http://HOST/openai/deployments/d/x", {"token_env": "MY_TOKEN"}, ("api-key", SECRET)),
        (
            "http://HOST/",
            {"request": json.dumps({"inputs": "{{input}}", "auth": {"login": f"Bearer {SECRET}"}})},
            ("auth", {"login": f"Bearer {SECRET}"}),
        ),
    ],
)
def test_a_secret_reaches_the_service_and_nothing_else(
    echo_server, address, options, expected_field, monkeypatch, tmp_path, caplog
):
    url, requests = echo_server
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "token").write_text(f"{SECRET}\r\n", encoding="utf-8-sig", newline="")
    suspect = open_test_suspect(address.replace("HOST", url.removeprefix("http://")), **options)
    replies = collect_replies(suspect, ["200", "400"])
    with pytest.raises(SslwmError) as caught:
        suspect.ask(["401"], replies.append)
    assert requests[-1][expected_field[0]] == expected_field[1]
    stored_text = repr([suspect.settings(), replies, caught.value, suspect.probe("200"), caplog.text])
    assert "***" in stored_text and "s3cret" not in stored_text and BASIC_CREDENTIALS not in stored_text


def test_plain_query_values_stay_in_the_settings_and_a_new_key_changes_nothing():
    old, new = (open_test_suspect(f"http://127.0.0.1/x?model=b&key={key}").settings() for key in ("a", "b"))
    assert old == new
    assert old["url"] == "http://127.0.0.1/x?model=b&key=***"


def test_ambient_credentials_are_not_sent(echo_server, monkeypatch, tmp_path):
    url, requests = echo_server
    (tmp_path / ".netrc").write_text(f"default login me password {SECRET}\n")
    for name, value in {"HOME": tmp_path, "NETRC": tmp_path / ".netrc", "HF_TOKEN": SECRET}.items():
        monkeypatch.setenv(name, str(value))
    query_suspect(url, ["200"], api="hf")
    assert "authorization" not in requests[-1]


def test_a_redirect_is_reported_and_not_followed(echo_server, monkeypatch):
    target_url, requests = echo_server
    monkeypatch.setenv("MY_TOKEN", SECRET)
    requests.clear()

    async def redirect_request(request):
        return RedirectResponse(target_url)

    with (
        serve_handler(redirect_request) as url,
        pytest.raises(SslwmError, match=f"307 '{target_url}'. Redirects"),
    ):
        query_suspect(url, ["200"], token_env="MY_TOKEN")
    assert requests == []


@pytest.mark.parametrize(
    ("address", "options"),
    [
        ("http://127.0.0.1/", {"token_env": SECRET}),
        ("http://127.0.0.1/", {"token_file": SECRET}),
        ("http://127.0.0.1/", {"token_env": "TWO_LINES"}),
        ("http://127.0.0.1/", {"token_header": "X-Key"}),
        ("http://127.0.0.1/", {"token_header": f"X-Key: {SECRET}", "token_env": "PATH"}),
        (f"http://me:{SECRET}@127.0.0.1/", {}),
        (f"ftp://127.0.0.1/?key={SECRET}", {}),
        (f"127.0.0.1/?key={SECRET}", {}),
    ],
)
def test_an_invalid_option_does_not_print_the_secret(address, options, monkeypatch):
    monkeypatch.setenv("TWO_LINES", f"{SECRET}\nmore")
    with pytest.raises(SslwmError) as caught:
        open_test_suspect(address, **options)
    assert "s3cret" not in str(caught.value)


RANDOM_VALUES = ["9f8e7d6c5b4a39281706f5e4d3c2b1a0", "Zx8-Qk2Lm9_Pw4Rt7-Vb1Nc5Hd3"]
UUIDS = ["123e4567-e89b-12d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174001"]


def open_with_fields(**fields):
    return open_test_suspect("http://127.0.0.1/", request=json.dumps({"inputs": "{{input}}", **fields}))


@pytest.mark.parametrize(
    "address",
    [
        "http://127.0.0.1:8080",
        "http://127.0.0.1/classify?model=sentence-transformers/all-MiniLM-L6-v2&top_k=3",
        "http://127.0.0.1/classify?encoder=resnet50&author=acme&max_tokens=64&lang_code=en&flag",
        f"http://127.0.0.1/classify?modelVersion={RANDOM_VALUES[0]}&deployment={UUIDS[0]}",
        f"http://127.0.0.1/v1/deployments/{UUIDS[0]}/sentiment-classifier-v2",
        "http://127.0.0.1/hf-inference/models/meta-llama/Meta-Llama-3-8B-Instruct",
    ],
)
def test_an_address_that_names_a_model_stays_readable(address):
    suspect = open_test_suspect(address)
    assert (suspect.settings()["url"], suspect.get_credentials()) == (address, b"")


def test_a_template_without_credentials_is_stored_verbatim():
    fields = {
        "model": RANDOM_VALUES[0],
        "signature_name": "serve",
        "codes": ["billing"],
        "max_tokens": 100_000,
    }
    template = json.dumps({"key": ["{{input}}", "..."], **fields}, indent=1)
    assert open_test_suspect("http://127.0.0.1/", request=template).settings()["request"] == template


@pytest.mark.parametrize("name", ["apiKey", "access_token", "X-Amz-Signature", "code", "jwt", "model_token"])
def test_a_query_value_with_a_credential_name_leaves_no_digest(name):
    old, new = (open_test_suspect(f"http://127.0.0.1/?{name}={value}") for value in RANDOM_VALUES)
    assert old.settings()["url"] == new.settings()["url"] == f"http://127.0.0.1/?{name}=***"
    assert old.get_credentials() != new.get_credentials()


@pytest.mark.parametrize(
    "fields",
    [
        {"api_key": "zq1"},
        {"Authorization": "zq1"},
        {"credentials": {"user": "zq1", "pin": 918273}},
        {"parameters": [{"name": "password", "value": "zq1"}]},
        {"callback": "https://user:zq1@127.0.0.1/"},
        {"model": "hf_" + "zq" * 17},
    ],
    ids=str,
)
def test_a_template_credential_is_in_neither_the_settings_nor_a_probe(echo_server, fields):
    url, _ = echo_server
    suspect = open_test_suspect(url, request=json.dumps({"inputs": "{{input}}", **fields}))
    for text in (suspect.settings()["request"], suspect.probe("200").request_body):
        assert "***" in text and not re.search("zq|918273", text)
    assert b"zq" in suspect.get_credentials()


@pytest.mark.parametrize("values", [RANDOM_VALUES, UUIDS])
@pytest.mark.parametrize(
    "open_with_value",
    [
        lambda value: open_test_suspect(f"http://127.0.0.1/?app={value}"),
        lambda value: open_test_suspect(f"http://127.0.0.1/?model_key={value}"),
        lambda value: open_test_suspect(f"http://127.0.0.1/hooks/{value}/predict"),
        lambda value: open_with_fields(app=value),
    ],
)
def test_a_value_that_may_be_a_credential_is_hidden_and_distinguishes_suspects(open_with_value, values):
    first, second, first_again = (open_with_value(value).settings() for value in [*values, values[0]])
    assert first == first_again != second
    assert values[0] not in str(first)


def test_the_credentials_follow_the_token_and_the_user(monkeypatch):
    serializations = []
    for token, userinfo in [("a", ""), ("b", ""), ("a", "me:x@"), ("a", "you:x@"), ("a", "")]:
        monkeypatch.setenv("MY_TOKEN", token)
        suspect = open_test_suspect(f"http://{userinfo}127.0.0.1/", token_env="MY_TOKEN")
        serializations.append(suspect.get_credentials())
    assert len(set(serializations)) == 4 and serializations[0] == serializations[-1]


@pytest.mark.parametrize(
    "escape", [html.escape, quote_plus, lambda text: text.replace("&", r"\u0026").replace("/", r"\/")]
)
def test_an_escaped_echo_of_the_token_is_redacted(escape, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cret&to/ken")

    async def reject_token(request):
        return PlainTextResponse(escape(request.headers["authorization"].removeprefix("Bearer ")), 400)

    with serve_handler(reject_token) as url:
        assert open_test_suspect(url, token_env="MY_TOKEN").probe("text").reply == "***"


def test_a_numeric_credential_does_not_damage_a_score():
    async def send_score(request):
        return [0.123456, 0.5]

    with serve_handler(send_score) as url:
        assert query_suspect(f"{url}/?key=123456", ["text"]) == [[0.123456, 0.5]]


@pytest.mark.parametrize("parameter", ["pw", "user_pw", "pin", "appid", "clientId", "api"])
def test_a_short_credential_under_a_less_common_name_is_not_stored(parameter, tmp_path):
    url = f"http://127.0.0.1:1/form?{parameter}=k3y12345&lang=en"
    for suspect in (open_test_suspect(url), ManualSuspect(f"The form at {url}", tmp_path)):
        settings = json.dumps(suspect.settings())
        assert "k3y12345" not in settings and "lang=en" in settings
