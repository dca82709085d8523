"""The options of a suspect. The command line is built from these fields, so imports here must be fast."""

# ruff: noqa: RUF009 (`_define_option` returns a dataclass field)

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from sslwm.errors import SslwmError

# Not `type` statements, which would hide the choices from get_args.
Api = Literal[
    "hf",
    "tei",
    "openai",
    "cohere",
    "gemini",
    "ollama",
    "rerank",
    "v2",
    "torchserve",
    "tfserving",
    "mlflow",
    "gradio",
]
AnswerKind = Literal["auto", "label", "scores", "vector"]
ImageFormat = Literal["png", "jpeg"]
Layout = Literal["chw", "hwc"]
Channels = tuple[float, float, float]

# Default rate limits, in queries per second.
REMOTE_RATE = 10
LOOPBACK_RATE = 200


def _define_option(default: Any, metavar: str | None, help: str, **constraints: Any) -> Any:
    """Return a dataclass field. `constraints` are `choices` (a Literal type) or `bounds` (inclusive)."""
    return field(default=default, metadata={"metavar": metavar, "help": help, **constraints})


@dataclass(frozen=True, kw_only=True)
class SuspectOptions:
    """How to query a suspect and parse its answers. None selects the default for the type of suspect."""

    api: Api | None = _define_option(
        None, None, "The service's format. Default: inferred from the URL's path, else hf.", choices=Api
    )
    request: str | None = _define_option(
        None, "TEMPLATE", "A custom request: JSON with {{input}} in it, @FILE, raw, or multipart:FIELD."
    )
    reply_path: str | None = _define_option(
        None, "PATH", "Where a reply holds the answers, as in data.*.label."
    )
    answer: AnswerKind = _define_option(
        "auto", None, "How to parse answers; scores takes an array's argmax as the label.", choices=AnswerKind
    )
    model: str | None = _define_option(None, "NAME", "The model to request from an embedding or rerank API.")
    documents: Path | None = _define_option(
        None, "FILE", "The texts that a reranker scores for each query. Default: 8 of the samples."
    )
    input_name: str | None = _define_option(None, "NAME", "The name of the service's input tensor or column.")
    image_format: ImageFormat = _define_option("png", None, "How images are sent.", choices=ImageFormat)
    image_size: int | None = _define_option(
        None, "PIXELS", "Pass images as square tensors of this size.", bounds=(1, 1024)
    )
    layout: Layout | None = _define_option(None, None, "The order of an image tensor's axes.", choices=Layout)
    mean: Channels = _define_option(
        (0.485, 0.456, 0.406), "R G B", "Subtracted from a tensor's 0-to-1 pixels."
    )
    std: Channels = _define_option((0.229, 0.224, 0.225), "R G B", "Divides a tensor's pixels after --mean.")
    token_env: str | None = _define_option(
        None, "VARIABLE", "The environment variable that holds the API token."
    )
    token_file: Path | None = _define_option(None, "FILE", "The file that holds the API token.")
    token_header: str | None = _define_option(
        None, "NAME", "Send the token in this header, not as Authorization: Bearer."
    )
    rate: float | None = _define_option(
        None,
        "PER_SECOND",
        f"Queries per second to a URL. Default: {REMOTE_RATE}, or {LOOPBACK_RATE} to a loopback address.",
        bounds=(0.001, math.inf),
    )
    concurrency: int | None = _define_option(
        None, "REQUESTS", "Concurrent requests. Default: up to 8, within 64 queries.", bounds=(1, 256)
    )
    batch_size: int | None = _define_option(
        None,
        "QUERIES",
        "Queries per request. Default: 8 if the service takes batches, 32 locally.",
        bounds=(1, 2048),
    )
    timeout: float = _define_option(30.0, "SECONDS", "The timeout of one request.", bounds=(0.01, 3600))
    retries: int = _define_option(
        10, "COUNT", "The maximum number of retries of a failed request.", bounds=(0, 100)
    )
    max_wait: float = _define_option(
        600.0, "SECONDS", "How long to wait for a cold start, a rate limit or an outage.", bounds=(0, 86_400)
    )
    pause: float = _define_option(
        0.0, "SECONDS", "The mean of a random pause between requests.", bounds=(0, 3600)
    )

    def __post_init__(self) -> None:
        for name, option in self.__dataclass_fields__.items():
            value, flag = getattr(self, name), "--" + name.replace("_", "-")
            choices, bounds = get_args(option.metadata.get("choices")), option.metadata.get("bounds")
            if value is None:
                continue
            if choices and value not in choices:
                raise SslwmError(f"{flag} cannot be {value!r}. Choose from {', '.join(choices)}.")
            if bounds and not bounds[0] <= value <= bounds[1]:
                raise SslwmError(f"{flag} cannot be {value}. Give a number from {bounds[0]} to {bounds[1]}.")
        if len(self.mean) != 3 or len(self.std) != 3 or not min(self.std) > 0:
            raise SslwmError("--mean and --std take three numbers each. Give a positive --std.")
        if self.token_env and self.token_file:
            raise SslwmError("--token-env and --token-file both name a token. Give one of them.")
        # The value is not quoted, since it may be a whole header that includes the token.
        if self.token_header and not re.fullmatch(r"[A-Za-z0-9_.-]+", self.token_header):
            raise SslwmError("--token-header is not a header name. Give the name alone, as in X-API-Key.")
