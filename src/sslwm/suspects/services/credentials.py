"""Load the credentials that the user names, and redact them from everything that is stored or shown."""

import base64
import hashlib
import html
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_plus

import httpx
from pydantic_core import from_json

from sslwm.errors import SslwmError
from sslwm.suspects.options import SuspectOptions
from sslwm.suspects.services.endpoint import Endpoint
from sslwm.suspects.services.templates import PLACEHOLDER, REPEAT_MARKER, TOKEN, is_json_template

REDACTED = "***"
# A value of this length may be a credential whatever its name.
_MIN_OPAQUE_LENGTH = 20
# Redacting shorter values from responses would damage labels and numbers.
_MIN_SECRET_LENGTH = 6
# Random base62 text of 20 characters has about 6 lower-to-upper or digit-to-letter transitions.
_MIN_RANDOM_TRANSITIONS = 5
_DIGEST_LENGTH = 12
_MAX_TOKEN_LENGTH = 16_384

_CREDENTIAL_PARAMETER = re.compile(
    r"key|token|secret|sig|pass|pwd|auth|code|cred|jwt|session|bearer|(^|_)(pw|pin)$"
)
# Some services take their key under such a name, and others a project's public id.
_ACCOUNT_PARAMETER = re.compile(r"api|access|licen[cs]e|subscription|(app|api|client|access)_?id")
# Removed from a parameter's name before _CREDENTIAL_PARAMETER is searched in it.
_HARMLESS_WORD = re.compile(
    r"(?<![a-z])(\w{0,5}(encoder|decoder)s?|encode|decode|codec|authors?|tokeni[sz]er?|keywords?|design"
    r"|signal|passage|bypass|signature_?name|max_?\w{0,4}tokens|(model|lang|language|country|region)_?code)"
    r"(?![a-z])"
)
# Stricter than _CREDENTIAL_PARAMETER, since a template may list the labels under a name such as `codes`.
_CREDENTIAL_FIELD = re.compile(
    r"(key|token|secret|pass|password|passwd|pwd?|passphrase|(pass|access_?|auth_?)code|auth|authorization"
    r"|authentication|credentials?|sig|signature|jwt|bearer|cookie|session(_?id)?)$"
)
_CREDENTIAL_SEGMENT = re.compile(r"(api[_-]?)?(key|token|secret)s?", re.IGNORECASE)
_MODEL_NAME = re.compile(
    r"model|version|deployment|revision|engine|encoder|checkpoint|variant|endpoint|^predictions$|^call$"
)
# Either the name of a model or the key for it.
_MODEL_KEY_NAME = re.compile(r"(model|version|deployment)_?key")
_WORD = re.compile(rf"[\w+/=.~-]{{{_MIN_OPAQUE_LENGTH},}}")
_RANDOM_IDENTIFIER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_VENDOR_TOKEN = re.compile(r"hf_[A-Za-z]{30}|\b(sk|pk|r8|gsk)[_-][\w-]*[A-Za-z0-9]{20}|\beyJ[\w-]{10}")
_URL_WITH_CREDENTIALS = re.compile(r"^\w+://([^/]*@|.*\?)")
_AZURE_OPENAI_PATH = re.compile(r"^/openai/deployments/")
# Google takes an OAuth 2.0 access token as a bearer token, and an API key in its own header.
_GOOGLE_ACCESS_TOKEN_PREFIX = "ya29."


@dataclass(frozen=True, repr=False)
class Credentials:
    """`url`, `headers` and `token` are for sending. `public_url` is for storing and showing.

    `serialized` is a canonical serialization of every redacted value, and is empty if there is none.
    """

    url: httpx.URL
    headers: dict[str, str]
    token: str | None
    public_url: str
    serialized: bytes
    secret_pattern: re.Pattern[str] | None

    def redact(self, text: str) -> str:
        """Return `text` without the credentials that it echoes."""
        if self.url.query:
            # This also covers values that are too short for `secret_pattern`.
            text = text.replace(f"?{self.url.query.decode()}", f"?{self.public_url.partition('?')[2]}")
        return self.secret_pattern.sub(REDACTED, text) if self.secret_pattern else text


def load_credentials(endpoint: Endpoint, options: SuspectOptions) -> Credentials:
    """Collect the credentials in the endpoint's URL and template, and the token that `options` name."""
    url, token = httpx.URL(endpoint.url), _read_token(options)
    redactor = _Redactor()
    public_url = redactor.redact_url(url)
    redactor.redact_template(endpoint.request)
    secrets, headers = redactor.secrets, {}
    if url.userinfo:
        encoded_userinfo = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers["Authorization"] = f"Basic {encoded_userinfo}"
        secrets += [("username", url.username), ("password", url.password), ("basic", encoded_userinfo)]
    if token is not None:
        headers |= _build_token_headers(token, endpoint, options.token_header)
        secrets.append(("token", token))
    elif TOKEN in endpoint.request or options.token_header:
        raise SslwmError("The request needs a token. Point to it with --token-env or --token-file.")
    pattern = _compile_secret_pattern(value for _, value in secrets)
    return Credentials(
        url=url.copy_with(userinfo=b"", fragment=None),
        headers=headers,
        token=token,
        public_url=_redact_token(public_url, token),
        serialized=json.dumps(sorted(secrets)).encode() if secrets else b"",
        secret_pattern=pattern,
    )


def redact_urls(text: str) -> str:
    """Return `text` without the credentials in any URL that it contains."""

    def redact_match(match: re.Match[str]) -> str:
        try:
            url, redactor = httpx.URL(match[0]), _Redactor()
        except httpx.InvalidURL:
            return REDACTED
        public_url = redactor.redact_url(url)
        return public_url if redactor.secrets or url.userinfo else match[0]

    return re.sub(r"https?://\S+", redact_match, text)


def redact_endpoint(endpoint: Endpoint, token: str | None = None) -> Endpoint:
    """Return `endpoint` with the credentials in its URL and templates redacted, including `token`."""
    redactor = _Redactor()
    fields = {
        "url": redactor.redact_url(httpx.URL(endpoint.url)),
        "request": redactor.redact_template(endpoint.request),
        "pair_request": endpoint.pair_request and redactor.redact_template(endpoint.pair_request),
    }
    return endpoint.model_copy(
        update={name: text and _redact_token(text, token) for name, text in fields.items()}
    )


@dataclass
class _Redactor:
    """Replaces a credential by `***`, and a value that may be one by `***` and a digest of it.

    The digest distinguishes two suspects. `secrets` collects the (name, value) of everything replaced.
    """

    secrets: list[tuple[str, str]] = field(default_factory=list)

    def redact_url(self, url: httpx.URL) -> str:
        address, separator, query = str(url.copy_with(userinfo=b"", fragment=None)).partition("?")
        scheme, _, host, *segments = address.split("/")
        segments = list(map(self._redact_path_segment, ["", *segments], segments, strict=False))
        parameters = map(self._redact_query_parameter, query.split("&"))
        return "/".join([scheme, "", host, *segments]) + (separator + "&".join(parameters) if query else "")

    def redact_template(self, template: str) -> str:
        if not is_json_template(template):
            return template
        document = from_json(template)
        redacted = self._redact_json("", document, is_credential=False)
        return template if redacted == document else json.dumps(redacted)

    def _redact_path_segment(self, previous_segment: str, segment: str) -> str:
        is_code = len(segment) >= _MIN_SECRET_LENGTH and re.search(r"\d", segment)
        if is_code and _CREDENTIAL_SEGMENT.fullmatch(previous_segment):
            return self._replace(previous_segment, unquote(segment))
        if _is_opaque(previous_segment, unquote(segment)):
            return self._replace(previous_segment, unquote(segment), add_digest=True)
        return segment

    def _redact_query_parameter(self, parameter: str) -> str:
        raw_name, raw_value = parameter.split("=", 1) if "=" in parameter else ("", parameter)
        name, value = _normalize_name(unquote_plus(raw_name)), unquote_plus(raw_value)
        is_long = len(raw_value) >= _MIN_OPAQUE_LENGTH
        is_account = len(value) >= _MIN_SECRET_LENGTH and _ACCOUNT_PARAMETER.fullmatch(name)
        if _MODEL_KEY_NAME.fullmatch(name):
            replacement = self._replace(name, value, add_digest=True)
        elif _CREDENTIAL_PARAMETER.search(_HARMLESS_WORD.sub("", name)):
            replacement = self._replace(name, value)
        elif is_account or _is_opaque(name, value) or (is_long and not _MODEL_NAME.search(name)):
            replacement = self._replace(name, value, add_digest=True)
        else:
            return parameter
        return parameter.removesuffix(raw_value) + replacement

    def _redact_json(self, name: str, node: Any, is_credential: bool) -> Any:
        """Redact `node`, the value of the field `name`. Nested fields inherit `is_credential`."""
        name = _normalize_name(name)
        is_credential = is_credential or _CREDENTIAL_FIELD.search(name) is not None
        match node:
            case dict():
                # In {"name": "api_key", "value": ...}, the name of the value is in another field.
                value_name = node["name"] if isinstance(node.get("name"), str) else "value"
                return {
                    key: self._redact_json(value_name if key == "value" else key, value, is_credential)
                    for key, value in node.items()
                }
            case list():
                return [self._redact_json(name, item, is_credential) for item in node]
            case str() if node not in ("", REPEAT_MARKER) and not PLACEHOLDER.search(node):
                if _MODEL_KEY_NAME.fullmatch(name):
                    return self._replace(name, node, add_digest=True)
                if is_credential and not _MODEL_NAME.fullmatch(name):
                    return self._replace(name, node)
                if _URL_WITH_CREDENTIALS.search(node):
                    return self._replace(name, node, add_digest=True)
            case int() if is_credential and len(str(node)) >= _MIN_SECRET_LENGTH:
                return self._replace(name, str(node))
        if not isinstance(node, str):
            return node
        return _WORD.sub(
            lambda word: (
                self._replace(name, word[0], add_digest=True) if _is_opaque(name, word[0]) else word[0]
            ),
            node,
        )

    def _replace(self, name: str, value: str, *, add_digest: bool = False) -> str:
        self.secrets.append((name, value))
        digest = hashlib.sha256(value.encode()).hexdigest()[:_DIGEST_LENGTH]
        return REDACTED + digest if add_digest else REDACTED


def _normalize_name(name: str) -> str:
    """Convert camelCase and kebab-case to snake_case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _is_opaque(name: str, value: str) -> bool:
    """Return whether `value` may be a credential. Under the `name` of a model, only a known format counts."""
    if _VENDOR_TOKEN.search(value) or _URL_WITH_CREDENTIALS.search(value):
        return True
    if len(value) < _MIN_OPAQUE_LENGTH or _MODEL_NAME.search(name.lower()):
        return False
    runs = re.findall(rf"[A-Za-z0-9]{{{_MIN_OPAQUE_LENGTH},}}", value)
    return (
        not all(map(str.isalpha, runs))
        or _RANDOM_IDENTIFIER.search(value) is not None
        or len(re.findall(r"[a-z](?=[A-Z])|\d(?=[A-Za-z])", value)) >= _MIN_RANDOM_TRANSITIONS
    )


def _redact_token(text: str, token: str | None) -> str:
    pattern = _compile_secret_pattern([token] if token else [])
    return pattern.sub(REDACTED, text) if pattern else text


def _compile_secret_pattern(secrets: Iterable[str]) -> re.Pattern[str] | None:
    """Return a pattern that matches each secret as plain text, or escaped for JSON, a URL or HTML."""
    # A service may echo only the last word of a value such as "Bearer abc".
    values = {value for secret in secrets for value in (secret, secret.rpartition(" ")[2])}
    alternatives = [
        # Digits alone must not match inside a score.
        rf"(?<![\d.]){value}(?!\d)" if value.isdigit() else "".join(map(_build_character_pattern, value))
        for value in sorted(values, key=lambda value: (-len(value), value))
        if len(value) >= _MIN_SECRET_LENGTH
    ]
    return re.compile("|".join(alternatives)) if alternatives else None


def _build_character_pattern(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    code_point = ord(character)
    encodings = {
        character,
        json.dumps(character)[1:-1],
        f"\\{character}",
        f"\\u{code_point:04x}",
        "".join(f"%{byte:02x}" for byte in character.encode()),
        html.escape(character),
        f"&#{code_point};",
        f"&#x{code_point:x};",
        # In a query, a plus sign stands for a space.
        *(("+", "%2b") if character == " " else ()),
    }
    return f"(?i:{'|'.join(map(re.escape, sorted(encodings, key=len, reverse=True)))})"


def _build_token_headers(token: str, endpoint: Endpoint, header: str | None) -> dict[str, str]:
    if header:
        return {header: token}
    if TOKEN in endpoint.request:
        return {}
    if endpoint.api == "gemini" and not token.startswith(_GOOGLE_ACCESS_TOKEN_PREFIX):
        return {"x-goog-api-key": token}
    # Azure OpenAI takes an API key in its own header, and a JSON Web Token as a bearer token.
    if _AZURE_OPENAI_PATH.search(httpx.URL(endpoint.url).path) and "." not in token:
        return {"api-key": token}
    return {"Authorization": f"Bearer {token}"}


def _read_token(options: SuspectOptions) -> str | None:
    # No message quotes an option's value, in case the user passed the token itself.
    if options.token_env:
        source, token = "variable that --token-env names", os.environ.get(options.token_env, "")
    elif options.token_file:
        source = "file that --token-file names"
        try:
            with Path(options.token_file).open(encoding="utf-8-sig", errors="replace") as file:
                token = file.read(_MAX_TOKEN_LENGTH + 1)
        except OSError as error:
            raise SslwmError(f"Cannot read the {source}: {error.strerror}. Check the path.") from None
    else:
        return None
    if len(token) > _MAX_TOKEN_LENGTH or not re.fullmatch(r"[ -~]+", token.strip()):
        raise SslwmError(f"The {source} holds no token. Put the token there alone, on one line.")
    return token.strip()
