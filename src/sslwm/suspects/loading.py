"""Resolve the target that the user names to a Suspect."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sslwm.constants import Modality, Sample
from sslwm.errors import SslwmError
from sslwm.suspects.function import Predict, open_callable, open_named_function
from sslwm.suspects.options import SuspectOptions
from sslwm.suspects.protocol import Suspect
from sslwm.suspects.services.service import ServiceSuspect

if TYPE_CHECKING:
    from sslwm.suspects.local_suspect import LocalSuspect, ModelLocation

type Target = Suspect | Predict | str | os.PathLike[str]

_FUNCTION_NAME = re.compile(r"([\w.]+|.+\.py):[^\W\d][\w.]*")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")


def open_suspect(
    target: Target, modality: Modality, options: SuspectOptions, samples: Sequence[Sample] = ()
) -> Suspect:
    """Open a callable, URL, model directory, Hub id, ONNX file or `module:function`. No query is sent.

    `samples` are the source of a reranking service's default documents.
    """
    if isinstance(target, Suspect):
        return target
    if callable(target):
        return open_callable(target, options)
    name = _get_name(target)
    if "://" in name:
        return ServiceSuspect(name, modality, options, samples)
    if options.api or options.request or options.documents:
        raise SslwmError(
            "--api, --request and --documents are for a URL. Start the suspect with http:// or https://."
        )
    if _is_local_model(name):
        suspect = open_local_suspect(name, options, modality, use_head=True)
        if suspect.modality != modality:
            raise SslwmError(
                f"The model {name} reads {suspect.modality}, but the samples are {modality}. "
                f"Give {suspect.modality} samples, or wrap the model in a module:function."
            )
        return suspect
    if name.endswith(".py"):
        raise SslwmError(f"{name} needs the name of a function after it, as in {name}:predict.")
    if _FUNCTION_NAME.fullmatch(name):
        return open_named_function(name, options)
    raise SslwmError(
        "The suspect is not a URL, a model directory or Hub id, an ONNX file or module:function. "
        "Check the path, or start a URL with http:// or https://."
    )


def open_encoder_suspect(
    target: Target, options: SuspectOptions, tower: Modality | None = None
) -> LocalSuspect:
    """Open a local model without its head, so that its answers to samples of any domain are informative."""
    if not _is_local_model(name := _get_name(target)):
        raise SslwmError(
            "Only a model directory, a Hub id or an ONNX file can be tested without samples. "
            "Check the path, or give --samples of the suspect's domain."
        )
    return open_local_suspect(name, options, tower, use_head=False)


def open_local_suspect(
    model: str | ModelLocation, options: SuspectOptions, tower: Modality | None, *, use_head: bool
) -> LocalSuspect:
    """Load a model's weights, and never its code.

    `tower` selects the encoder of a model that reads both images and text. An ONNX graph keeps its head
    whatever `use_head` is.
    """
    # These imports are deferred, since a service or a function needs neither the Hub client nor torch.
    from sslwm.suspects.local_suspect import find_onnx_graph, locate_model
    from sslwm.suspects.onnx_model import open_onnx_model

    location = locate_model(model) if isinstance(model, str) else model
    if graph_path := find_onnx_graph(location):
        return open_onnx_model(location, graph_path, options)
    from sslwm.suspects.local_model import open_local_model

    return open_local_model(location, options, tower, use_head=use_head)


def _get_name(target: Target) -> str:
    return os.fspath(target) if isinstance(target, str | os.PathLike) else ""


def _is_local_model(name: str) -> bool:
    # A directory comes first: an upload that is named like `module:function` must not be imported.
    if os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112 (Path's methods differ for "" and "~x")
        return True
    is_hub_id = bool(_HUB_ID.fullmatch(name)) and not name.endswith(".py")
    return is_hub_id or (name.lower().endswith(".onnx") and "://" not in name)
