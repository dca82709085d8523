"""Resolve a Hub id, a path or a module to a ModelSource, or explain why it cannot be marked."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch import nn

from sslwm.constants import Modality
from sslwm.encoders.file_trees import FileTree, open_hub_repository
from sslwm.encoders.in_memory import save_module
from sslwm.encoders.model_files import (
    EXPORT_SUFFIXES,
    ModelFiles,
    WeightSet,
    find_included_files,
    read_json,
    select_model_files,
)
from sslwm.encoders.source import Loader, ModelSource, translate_loading_errors
from sslwm.errors import SslwmError, describe_error

_MARK_FLOAT_MODEL = "Mark the floating-point model that it came from, then export or quantise the copy."


@dataclass(frozen=True)
class ModelOptions:
    """How to open a model.

    Attributes:
        architecture: The timm architecture of a training checkpoint.
        prefix: The key prefix of the network to use, in a checkpoint that has several.
        preprocess: The tokenizer, image processor or image transform of a module in memory.
        trust_remote_code: Whether to run Python code that comes with the model.
        include: Paths, directories or glob patterns of further files to ship, relative to the model.
        modality: Which tower of a two-tower model, such as SigLIP, to use. The default is the image tower.
    """

    architecture: str | None = None
    prefix: str | None = None
    preprocess: Any = None
    trust_remote_code: bool = False
    include: tuple[str, ...] = ()
    modality: Modality | None = None


def open_model(
    model: str | PathLike[str] | nn.Module, options: ModelOptions, temporary_directory: Path | None = None
) -> ModelSource:
    """Find or download the files of `model`. A module is first saved to the empty `temporary_directory`.

    A Hub id may end in "@REVISION": a commit, a branch or a tag.
    """
    if isinstance(model, nn.Module):
        if temporary_directory is None:
            raise TypeError("temporary_directory is required for a module in memory")
        loader = save_module(model, options.preprocess, temporary_directory)
        return _open_file_tree(type(model).__name__, FileTree(temporary_directory), options, loader)
    name, path = fspath(model), Path(model).expanduser()
    if path.is_file():
        return _open_checkpoint(path, options)
    if name and path.is_dir():
        return _open_file_tree(name, FileTree(path), options)
    if path.is_absolute() or name.startswith("."):
        raise SslwmError(f"There is no model at {name}. Check the path.")
    hub_id, separator, revision = name.partition("@")
    if separator and not revision:
        raise SslwmError(f"{name!r} has no revision after its '@'. Add a commit, a branch or a tag.")
    tree = open_hub_repository(hub_id.removeprefix("hf-hub:"), revision or None)
    return _open_file_tree(f"{hub_id}@{tree.root.name}", tree, options)


def _open_checkpoint(path: Path, options: ModelOptions) -> ModelSource:
    if path.suffix.lower() in EXPORT_SUFFIXES:
        raise SslwmError(f"{path} is an exported model, which cannot be trained. {_MARK_FLOAT_MODEL}")
    if (architecture := options.architecture) is None:
        raise SslwmError(
            f"{path} is a single file. Give the model's directory or, for a training checkpoint, "
            "its timm architecture with --architecture."
        )
    # Imported here, since timm is slow to import.
    from sslwm.encoders.checkpoints import load_checkpoint

    relative_path = Path(path.name)
    extra_files = find_included_files(FileTree(path.parent), options.include) - {relative_path}
    return ModelSource(
        str(path),
        path.parent,
        ModelFiles([WeightSet((relative_path,))], extra_files=sorted(extra_files)),
        lambda directory: load_checkpoint(directory / relative_path, architecture, options.prefix),
    )


def _open_file_tree(
    name: str, tree: FileTree, options: ModelOptions, loader: Loader | None = None
) -> ModelSource:
    try:
        files = select_model_files(tree, options.include)
    except (AttributeError, KeyError, TypeError, ValueError, SyntaxError) as error:
        raise SslwmError(
            f"A config or code file of {name} is damaged ({describe_error(error)}). Restore it."
        ) from None
    if loader is None:
        adapter = import_module(f"sslwm.encoders.{_detect_family(name, tree, files)}")
        loader = partial(
            adapter.load_encoder, trust_remote_code=options.trust_remote_code, modality=options.modality
        )
    if not options.trust_remote_code:
        for weight_set in files.weight_sets:
            _reject_required_remote_code(name, tree, weight_set)
    tree.download_files([*files.loader_files, *files.extra_files])
    return ModelSource(name, tree.root, files, loader)


def _reject_required_remote_code(name: str, tree: FileTree, weight_set: WeightSet) -> None:
    """Raise SslwmError if `weight_set` has remote code that no class of transformers can replace."""
    directory = weight_set.paths[-1].parent
    config = read_json(tree, directory / "config.json", dict)
    if not any(auto_class.startswith("AutoModel") for auto_class in config.get("auto_map") or ()):
        return
    # Imported here, since transformers is slow to import.
    from sslwm.encoders.transformers_models import is_native_model_type, matches_native_architecture

    if is_native_model_type(config.get("model_type")):
        tree.download_files(weight_set.paths)
        with translate_loading_errors(name):
            if matches_native_architecture(tree.root / directory):
                return
    raise SslwmError(f"{name} needs the code that comes with it. If you trust it, pass --trust-remote-code.")


def _detect_family(name: str, tree: FileTree, files: ModelFiles) -> str:
    """Return the name of the adapter module that loads the model."""
    config = read_json(tree, Path("config.json"), dict)
    if tree.is_file(Path("adapter_config.json")):
        raise SslwmError(f"{name} is a LoRA adapter. Merge it into its base model, and mark the result.")
    if config.get("quantization_config"):
        raise SslwmError(f"{name} is quantised. {_MARK_FLOAT_MODEL}")
    if not files.weight_sets:
        raise SslwmError(
            f"{name} has no safetensors or PyTorch weights. Give the directory that holds model.safetensors "
            "or pytorch_model.bin; for an ONNX or GGUF export, mark the model that it came from."
        )
    # A cross-encoder's directory has a modules.json, but SentenceTransformer would drop its head.
    sentence_model_type = read_json(tree, Path("config_sentence_transformers.json"), dict).get("model_type")
    family_matches = {
        "sentence_models": tree.is_file(Path("modules.json")) and sentence_model_type != "CrossEncoder",
        "open_clip_models": tree.is_file(Path("open_clip_config.json")),
        "timm_models": "architecture" in config,
        "transformers_models": "model_type" in config,
    }
    for family, is_match in family_matches.items():
        if is_match:
            return family
    raise SslwmError(
        f"{name} is not a transformers, sentence-transformers, timm or open_clip model. "
        "Give one of those, or a checkpoint file with --architecture."
    )
