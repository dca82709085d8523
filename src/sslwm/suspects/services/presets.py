"""The URL paths, request templates and reply paths of well-known servers."""

import json
import re
from typing import Any, NamedTuple

import httpx

from sslwm.errors import SslwmError
from sslwm.suspects.options import AnswerKind, Api, Layout, SuspectOptions
from sslwm.suspects.services.endpoint import Endpoint
from sslwm.suspects.services.templates import (
    COUNT,
    DOCUMENTS,
    INPUT,
    PAIR,
    PLACEHOLDER,
    REPEAT_MARKER,
    SHAPE,
    TENSOR,
)


class Preset(NamedTuple):
    """A server's reply path, and a template for each input type that it supports."""

    reply_path: str
    text: Any
    pair: Any = None
    image: Any = None
    tensor: Any = None
    answer: AnswerKind = "auto"
    layout: Layout = "chw"


_RERANK_PATH = re.compile(r"/rerank(ing)?$")
_VERSIONED_PATH = re.compile(r"/v\d+/")
_GEMINI_PATH = re.compile(r"(?P<model>[^/]+):(embedContent|batchEmbedContents)$")
_OPENAI_BASE_PATH = re.compile(r"(/v1|^/openai/deployments/[^/]+)$")
_OLLAMA_PORT = 11_434
# The first match selects the preset. Paths that end in a model's name come first, since it may be any word.
_PATH_PATTERNS: dict[Api, str | re.Pattern[str]] = {
    "gradio": r"/gradio_api/",
    "v2": r"/v2/models/.+/infer$",
    "tfserving": r":(predict|classify)$",
    "gemini": _GEMINI_PATH,
    "torchserve": r"^/predictions/",
    "hf": r"^(/hf-inference)?/models/[^/]+/[^/]+$",
    "openai": r"/embeddings$",
    "rerank": _RERANK_PATH,
    # TEI and SageMaker containers also serve this path. They accept MLflow's request for a single text.
    "mlflow": r"/invocations$",
    "tei": r"^/embed$",
}
# These APIs require a model name. Without one, such a path is more likely TEI behind a reverse proxy.
_MODEL_PATH_PATTERNS: dict[Api, str] = {"cohere": r"/v[12]/embed$", "ollama": r"/api/embed$"}
# For a URL that names only the host.
_DEFAULT_PATHS: dict[Api, str] = {
    "openai": "/v1/embeddings",
    "cohere": "/v2/embed",
    "ollama": "/api/embed",
    "rerank": "/v1/rerank",
    "mlflow": "/invocations",
    "gradio": "/gradio_api/call/predict",
}
APIS_WITH_MODEL: tuple[Api, ...] = ("openai", "cohere", "gemini", "ollama", "rerank")


def infer_api(url: httpx.URL, model: str | None) -> Api:
    """Return the API that the path or port of `url` indicates, and `hf` if there is none."""
    path = url.path.rstrip("/")
    if url.port == _OLLAMA_PORT and (not path or path.startswith("/api/")):
        return "ollama"
    patterns = {**_PATH_PATTERNS, **(_MODEL_PATH_PATTERNS if model else {})}
    return next((api for api, pattern in patterns.items() if re.search(pattern, path)), "hf")


def complete_url(url: httpx.URL, api: Api | None, model: str | None) -> httpx.URL:
    """Return `url` with the usual route of `api` appended, if it is only a host or a base URL."""
    path = url.path.rstrip("/")
    if not path and api in _DEFAULT_PATHS:
        return url.copy_with(path=_DEFAULT_PATHS[api])
    if api == "openai" and _OPENAI_BASE_PATH.search(path):
        return url.copy_with(path=f"{path}/embeddings")
    if api == "gemini" and model and path in ("", "/v1", "/v1beta"):
        model_name = model.removeprefix("models/")
        return url.copy_with(path=f"{path or '/v1beta'}/models/{model_name}:batchEmbedContents")
    return url


def apply_model_metadata(endpoint: Endpoint, metadata: Any, *, keep_names: bool) -> Endpoint:
    """Give the `v2` preset's input tensors the names and ranks that the model's `metadata` declares."""
    declared_inputs = metadata.get("inputs") if isinstance(metadata, dict) else None
    if not isinstance(declared_inputs, list):
        return endpoint
    shapes = {
        declared["name"]: declared.get("shape")
        for declared in declared_inputs
        if isinstance(declared, dict) and isinstance(declared.get("name"), str)
    }

    def adapt_template(template: str) -> str:
        tensors = json.loads(template)["inputs"]
        if len(tensors) == len(shapes) == 1 and not keep_names:
            [name] = shapes
            tensors[0]["name"] = PLACEHOLDER.sub("", name)
        for tensor in tensors:
            # With batching enabled, Triton declares one string per input as [-1, 1].
            shape = shapes.get(tensor["name"])
            if tensor["datatype"] == "BYTES" and shape in ([-1, 1], [-1, -1], [1, 1]):
                tensor["shape"] = [COUNT, 1]
        return json.dumps({"inputs": tensors})

    pair_request = endpoint.pair_request and adapt_template(endpoint.pair_request)
    return endpoint.model_copy(
        update={"request": adapt_template(endpoint.request), "pair_request": pair_request}
    )


def build_preset(api: Api | None, path: str, options: SuspectOptions) -> Preset:
    """Return the preset of `api` for the route `path`, which has no trailing slash."""
    text_name, image_name = options.input_name or "text", options.input_name or "image"
    model_field = {"model": options.model} if options.model else {}
    data_uri = f"data:image/{options.image_format};base64,{INPUT}"
    match api:
        case None:
            return Preset("", None)
        case "hf":
            # One text per request, since a flat list in the response could hold inputs or classes.
            return Preset("", {"inputs": INPUT}, {"inputs": {"text": INPUT, "text_pair": PAIR}}, "raw")
        case "rerank":
            return _build_rerank_preset(path, options.api, model_field)
        case "cohere" | "tei" if _RERANK_PATH.search(path):
            return _build_rerank_preset(path, options.api, model_field)
        case "cohere" | "ollama" if not options.model and options.request is None:
            raise SslwmError(f"--api {api} requires the name of the model. Give it with --model.")
        case "tei" if path.endswith("/embed"):
            return Preset("", {"inputs": [INPUT, REPEAT_MARKER]}, answer="vector")
        case "tei" if path.endswith("/predict"):
            # Here a list of two strings is a pair, so each text gets a list of its own.
            return Preset(
                "", {"inputs": [[INPUT], REPEAT_MARKER]}, {"inputs": [[INPUT, PAIR], REPEAT_MARKER]}
            )
        case "tei":
            return Preset("", {"inputs": INPUT}, {"inputs": [INPUT, PAIR]})
        case "openai":
            body = {**model_field, "input": [INPUT, REPEAT_MARKER], "encoding_format": "float"}
            return Preset("data", body, answer="vector")
        case "cohere":
            shared_fields = {**model_field, "embedding_types": ["float"]}
            return Preset(
                "embeddings.float",
                {**shared_fields, "input_type": "search_document", "texts": [INPUT, REPEAT_MARKER]},
                # Embed v3 takes one image per request.
                image={**shared_fields, "input_type": "image", "images": [data_uri]},
                answer="vector",
            )
        case "gemini":
            return _build_gemini_preset(path, options)
        case "ollama" if path.endswith("/embeddings"):
            return Preset("embedding", {**model_field, "prompt": INPUT}, answer="vector")
        case "ollama":
            return Preset("embeddings", {**model_field, "input": [INPUT, REPEAT_MARKER]}, answer="vector")
        case "v2":
            tensor = {"name": image_name, "shape": SHAPE, "datatype": "FP32", "data": [TENSOR, REPEAT_MARKER]}
            return Preset(
                "outputs.0",
                {"inputs": [_build_v2_bytes_input(text_name, INPUT, "str")]},
                {
                    "inputs": [
                        _build_v2_bytes_input(text_name, INPUT, "str"),
                        _build_v2_bytes_input("text_pair", PAIR, "str"),
                    ]
                },
                {"inputs": [_build_v2_bytes_input(image_name, INPUT, "base64")]},
                {"inputs": [tensor]},
            )
        case "torchserve":
            return Preset("", "raw", {"text": INPUT, "text_pair": PAIR}, "raw")
        case "tfserving" if path.endswith(":classify"):
            return Preset(
                "results|result",
                {"examples": [{text_name: INPUT}, REPEAT_MARKER]},
                {"examples": [{text_name: INPUT, "text_pair": PAIR}, REPEAT_MARKER]},
                {"examples": [{image_name: {"b64": INPUT}}, REPEAT_MARKER]},
            )
        case "tfserving":
            return Preset(
                "predictions",
                {"instances": [INPUT, REPEAT_MARKER]},
                {"instances": [{text_name: INPUT, "text_pair": PAIR}, REPEAT_MARKER]},
                {"instances": [{"b64": INPUT}, REPEAT_MARKER]},
                {"instances": [TENSOR, REPEAT_MARKER]},
                layout="hwc",
            )
        case "mlflow":
            return Preset(
                "predictions",
                {"dataframe_records": [{text_name: INPUT}, REPEAT_MARKER]}
                if options.input_name
                else {"inputs": [INPUT, REPEAT_MARKER]},
                {"dataframe_records": [{text_name: INPUT, "text_pair": PAIR}, REPEAT_MARKER]},
                {"dataframe_records": [{image_name: INPUT}, REPEAT_MARKER]},
                {"inputs": [TENSOR, REPEAT_MARKER]},
            )
        case "gradio":
            file = {"url": data_uri, "meta": {"_type": "gradio.FileData"}}
            return Preset("0", {"data": [INPUT]}, {"data": [INPUT, PAIR]}, {"data": [file]})


def _build_rerank_preset(path: str, requested_api: Api | None, model_field: dict[str, str]) -> Preset:
    """Return a request without `top_n`, for which every server scores all documents."""
    # Logits keep the differences between irrelevant documents, which a sigmoid maps to nearly 0.
    tei_body = {"query": INPUT, "texts": DOCUMENTS, "raw_scores": True}
    body: dict[str, Any] = {**model_field, "query": INPUT, "documents": DOCUMENTS}
    if requested_api == "tei":
        body = tei_body
    elif requested_api is None and not _VERSIONED_PATH.search(path):
        # /rerank is the route of both formats, and servers of each ignore the fields of the other.
        body |= tei_body
    # TEI's response is the bare list.
    return Preset("results|", body, body)


def _build_gemini_preset(path: str, options: SuspectOptions) -> Preset:
    route = _GEMINI_PATH.search(path)
    if route is None:
        raise SslwmError(
            "--api gemini requires a URL that ends in :embedContent or :batchEmbedContents, "
            "or else the host alone and --model."
        )
    if options.model and options.model.removeprefix("models/") != route["model"]:
        raise SslwmError(f"--model is {options.model}, but the URL names another model. Drop --model.")
    image_part = {"inline_data": {"mime_type": f"image/{options.image_format}", "data": INPUT}}
    text, image = ({"content": {"parts": [part]}} for part in ({"text": INPUT}, image_part))
    if path.endswith(":embedContent"):
        return Preset("embedding.values", text, image=image, answer="vector")
    text_batch, image_batch = (
        {"requests": [{"model": f"models/{route['model']}", **body}, REPEAT_MARKER]} for body in (text, image)
    )
    return Preset("embeddings.*.values", text_batch, image=image_batch, answer="vector")


def _build_v2_bytes_input(name: str, placeholder: str, content_type: str) -> dict[str, Any]:
    return {
        "name": name,
        "shape": [COUNT],
        "datatype": "BYTES",
        "parameters": {"content_type": content_type},
        "data": [placeholder, REPEAT_MARKER],
    }
