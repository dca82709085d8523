"""Build a service's Endpoint from a preset and the options that override it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from sslwm.constants import Modality, Sample
from sslwm.errors import SslwmError
from sslwm.suspects.options import SuspectOptions
from sslwm.suspects.preprocessing import ImagePreprocessor
from sslwm.suspects.services.documents import read_documents, select_documents
from sslwm.suspects.services.endpoint import Endpoint
from sslwm.suspects.services.presets import APIS_WITH_MODEL, build_preset, complete_url, infer_api
from sslwm.suspects.services.templates import DOCUMENTS, PAIR, InputType, validate_template


def build_endpoint(
    url: httpx.URL, modality: Modality, options: SuspectOptions, samples: Sequence[Sample]
) -> Endpoint:
    """Return the endpoint from the preset that `options` or `url` select. Sends no request.

    A reranker's documents are selected from `samples`, unless `options.documents` is set.
    """
    api = options.api
    if api is None and options.request is None:
        api = infer_api(url, options.model)
    if options.model and (api not in APIS_WITH_MODEL or options.request is not None):
        # Otherwise the verdict would be about the service's default model.
        raise SslwmError(
            f"--model {options.model} is sent only with --api {', '.join(APIS_WITH_MODEL)} and no --request. "
            "Name the model in the URL or in --request, and drop --model."
        )
    url = complete_url(url, api, options.model)
    preset = build_preset(api, url.path.rstrip("/"), options)
    input_type: InputType = "tensor" if modality == "image" and options.image_size else modality

    if options.request is not None:
        request = _read_template(options.request)
        pair_request = request if PAIR in request or DOCUMENTS in request else None
    elif getattr(preset, input_type) is None:
        raise SslwmError(f"--api {api} has no request for {input_type} inputs. Describe one with --request.")
    else:
        request = _serialize_template(getattr(preset, input_type))
        pair_request = _serialize_template(preset.pair) if preset.pair and input_type == "text" else None
    validate_template(request, input_type)
    preprocessor = None
    if options.image_size:
        preprocessor = ImagePreprocessor(
            size=options.image_size,
            layout=options.layout or preset.layout,
            mean=options.mean,
            std=options.std,
        )
    return Endpoint(
        url=str(url),
        api=api,
        request=request,
        pair_request=pair_request,
        reply_path=preset.reply_path if options.reply_path is None else options.reply_path,
        answer=preset.answer if options.answer == "auto" else options.answer,
        image_format=options.image_format,
        pixels=preprocessor,
        documents=_resolve_documents(request, options, samples),
    )


def _resolve_documents(request: str, options: SuspectOptions, samples: Sequence[Sample]) -> tuple[str, ...]:
    if DOCUMENTS in request:
        return select_documents(samples) if options.documents is None else read_documents(options.documents)
    if options.documents is not None:
        raise SslwmError(
            f"--documents is given, but the request has no {DOCUMENTS}. "
            "Give --api rerank or the URL of a reranker, or drop --documents."
        )
    return ()


def _serialize_template(template: Any) -> str:
    return template if isinstance(template, str) else json.dumps(template)


def _read_template(request: str) -> str:
    if not request.startswith("@"):
        return request
    try:
        return Path(request[1:]).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise SslwmError(
            f"Cannot read the template {request[1:]}: {error.strerror}. Check the path."
        ) from None
