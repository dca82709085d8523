"""What all local suspects share: locating a model's files, on disk or on the Hub, and hashing them."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HfUriError, HFValidationError
from huggingface_hub.utils import parse_hf_uri, validate_repo_id
from pydantic import JsonValue

from sslwm.constants import Modality
from sslwm.encoders.file_trees import FileTree, open_hub_repository
from sslwm.encoders.model_files import ModelFiles, read_json, select_model_files
from sslwm.errors import MissingExtraError, SslwmError, describe_error
from sslwm.files import hash_bytes, hash_file
from sslwm.suspects.function import FunctionSuspect, Predict
from sslwm.suspects.options import SuspectOptions

ADAPTER_CONFIG_PATH = Path("adapter_config.json")
TOKENIZER_NAME = "tokenizer.json"
IMAGE_PROCESSOR_NAME = "preprocessor_config.json"

# In peft's order of preference.
_ADAPTER_WEIGHT_PATHS = (Path("adapter_model.safetensors"), Path("adapter_model.bin"))
# In order of preference. A CLIP export has its image tower in vision_model.onnx, and model_*.onnx are
# variants of one graph at lower precisions.
_ONNX_GRAPH_PATTERNS = ("vision_model.onnx", "model.onnx", "model_*.onnx")
_ONNX_DIRECTORIES = ("", "onnx/")


class LocalSuspect(FunctionSuspect):
    """A model that runs in this process, and whose inputs are of `modality`."""

    def __init__(
        self, predict: Predict, identity: dict[str, JsonValue], options: SuspectOptions, modality: Modality
    ) -> None:
        def run_model(batch: list[Any]) -> Any:
            try:
                return predict(batch)
            except SslwmError:
                raise
            except Exception as error:
                raise SslwmError(
                    f"The model {identity['name']} failed on a batch of {len(batch)} inputs "
                    f"({describe_error(error)}). Lower --batch-size if memory ran out, or wrap the model in "
                    "a module:function."
                ) from error

        # A local model's output has no fields. For ONNX, `reply_path` has already selected the output.
        super().__init__(run_model, identity, replace(options, reply_path=None))
        self.modality = modality


@dataclass(frozen=True)
class ModelLocation:
    """The files of a model that has not been loaded. A Hub model's weights are downloaded on demand.

    Attributes:
        name: The Hub id as it was given, or the name of the directory or the ONNX file.
        tree: The directory or the Hub snapshot.
        repository: The Hub repository, or None for local files.
        onnx_file: The path in `tree` of an ONNX graph that was named directly.
    """

    name: str
    tree: FileTree
    repository: str | None = None
    onnx_file: Path | None = None

    @property
    def canonical_name(self) -> str:
        """An absolute path without symbolic links to directories, or "REPOSITORY@COMMIT"."""
        if self.repository:
            return f"{self.repository}@{self.tree.root.name}"
        return str(self.tree.root / (self.onnx_file or ""))

    @property
    def is_adapter(self) -> bool:
        return self.onnx_file is None and self.tree.is_file(ADAPTER_CONFIG_PATH)

    def get_settings(self) -> dict[str, JsonValue]:
        """Return the fields that name the model in a case."""
        if self.repository:
            return {"name": self.name, "revision": self.tree.root.name}
        return {"name": self.name}


def locate_model(name: str) -> ModelLocation:
    """Resolve a directory, an ONNX file, a Hub id with an optional "@REVISION", or a Hub page's URL."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if name and os.path.isdir(path):  # noqa: PTH112 (false for a name that the file system rejects)
        return ModelLocation(path.resolve().name, FileTree(path.resolve()))
    if name.lower().endswith(".onnx") and "://" not in name:
        # An export keeps its tokenizer beside the graph, or one directory above it.
        directory = path.parent.resolve()
        graph_path = (directory / path.name).relative_to(directory.parent)
        return ModelLocation(path.name, FileTree(directory.parent), onnx_file=graph_path)
    if os.path.lexists(path):
        raise SslwmError(f"{name} is neither a directory nor an ONNX file. Give the model's directory.")
    return _locate_hub_model(name)


def _locate_hub_model(name: str) -> ModelLocation:
    repository, revision = _parse_hub_name(name)
    return ModelLocation(name, open_hub_repository(repository, revision), repository)


def _parse_hub_name(name: str) -> tuple[str, str | None]:
    """Return the repository and the revision, which is None for the default branch."""
    with suppress(HfUriError, HFValidationError):
        if "://" not in name:
            repository, separator, revision = name.partition("@")
            validate_repo_id(repository)
            if revision or not separator:
                return repository, revision or None
        elif (uri := parse_hf_uri(name)).type == "model" and not uri.path_in_repo:
            return uri.id, uri.revision
    raise SslwmError(
        f"{name!r} is not a model directory, an ONNX file or a Hub model (OWNER/NAME[@REVISION]). "
        "Check the name."
    )


def locate_base_model(adapter: ModelLocation) -> ModelLocation:
    """Return the model that the config of `adapter` names as its base."""
    config = read_json(adapter.tree, ADAPTER_CONFIG_PATH, dict)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise SslwmError(
            f"The adapter {adapter.name} names no base model. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG_PATH}."
        )
    # A path in a Hub upload refers to its author's machine. Here, it could be the owner's own marked copy.
    parents = [] if adapter.repository else [Path(), adapter.tree.root, adapter.tree.root.parent]
    directory = next(filter(os.path.isdir, (parent / name for parent in parents)), None)
    try:
        if directory:
            base = locate_model(str(directory))
        else:
            base = _locate_hub_model(f"{name}@{revision}" if revision else name)
    except SslwmError as error:
        raise SslwmError(
            f"The base model of the adapter {adapter.name} is not available: {error.cause}. Obtain it, and "
            f"set base_model_name_or_path to its directory in a local copy of {ADAPTER_CONFIG_PATH}."
        ) from error
    if base.is_adapter:
        raise SslwmError(f"The base of the adapter {adapter.name} is an adapter too. Merge it into its base.")
    return base


def find_onnx_graph(location: ModelLocation) -> Path | None:
    """Return the path in `location.tree` of the ONNX graph to run, or None to use the PyTorch weights."""
    if location.onnx_file:
        return location.onnx_file
    tree = location.tree
    graphs = sorted(path for directory in _ONNX_DIRECTORIES for path in tree.find_files(f"{directory}*.onnx"))
    if not graphs or location.is_adapter or _select_files(location).weight_sets:
        return None
    preferred = [path for pattern in _ONNX_GRAPH_PATTERNS for path in graphs if path.match(pattern)]
    if not preferred and len(graphs) > 1:
        raise SslwmError(
            f"{location.name} has {len(graphs)} ONNX graphs, such as {graphs[0]} and {graphs[1]}, and no "
            "model.onnx. Name the file to test."
        )
    return (preferred or graphs)[0]


def find_companion_file(tree: FileTree, graph_path: Path, name: str) -> Path | None:
    """Look beside the graph, then one directory up, since Hub exports keep the graph in onnx/."""
    return next(filter(tree.is_file, (directory / name for directory in graph_path.parents[:2])), None)


def list_external_data(tree: FileTree, graph_path: Path) -> list[Path]:
    """Return the files that hold the external tensors of the ONNX graph, sorted by their stored names."""
    try:
        import onnx
    except ModuleNotFoundError:
        raise MissingExtraError("An ONNX suspect", "onnx") from None
    try:
        graph = onnx.load_model_from_string(tree.read_bytes(graph_path))
    except SslwmError:
        raise
    except Exception as error:
        raise build_onnx_error(tree.root / graph_path, describe_error(error)) from None
    names = sorted(set(_iterate_external_locations(graph)))
    for name in map(Path, names):
        if name.anchor or ".." in name.parts or not tree.is_file(graph_path.parent / name):
            cause = f"its external data {str(name)!r} is not a file in its directory"
            raise build_onnx_error(tree.root / graph_path, cause)
    return [graph_path.parent / name for name in names]


def build_onnx_error(path: Path, cause: str) -> SslwmError:
    return SslwmError(f"Cannot load the ONNX model {path} ({cause}). Check the file.")


def _iterate_external_locations(message: Any) -> Iterator[str]:
    """Yield the file name of each external tensor in a protobuf `message`, including those of subgraphs."""
    if hasattr(message, "external_data"):
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in value if isinstance(value, Sequence) else [value]:
                yield from _iterate_external_locations(child)


def list_model_files(location: ModelLocation) -> list[Path]:
    """Return the paths in `location.tree` of the files that determine the model's outputs."""
    tree = location.tree
    if graph_path := find_onnx_graph(location):
        companions = (
            find_companion_file(tree, graph_path, name) for name in (TOKENIZER_NAME, IMAGE_PROCESSOR_NAME)
        )
        return [graph_path, *list_external_data(tree, graph_path), *filter(None, companions)]
    files = _select_files(location)
    if not location.is_adapter:
        return files.loader_files
    if (weight_path := next(filter(tree.is_file, _ADAPTER_WEIGHT_PATHS), None)) is None:
        raise SslwmError(f"The adapter {location.name} has no {_ADAPTER_WEIGHT_PATHS[0]}. Restore it.")
    return [ADAPTER_CONFIG_PATH, weight_path, *files.support_files]


def _select_files(location: ModelLocation) -> ModelFiles:
    try:
        return select_model_files(location.tree)
    except (AttributeError, KeyError, TypeError, ValueError, SyntaxError) as error:
        raise SslwmError(
            f"The model {location.name} is damaged ({describe_error(error)}). Restore it."
        ) from None


def hash_model_files(location: ModelLocation) -> str:
    """Download `list_model_files` if necessary, and return one SHA-256 of their paths and contents."""
    paths = list_model_files(location)
    location.tree.download_files(paths)
    digests = {path.as_posix(): hash_file(location.tree.root / path).hex() for path in paths}
    return hash_bytes(json.dumps(digests, sort_keys=True).encode())
