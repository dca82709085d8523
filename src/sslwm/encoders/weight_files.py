"""Read and rewrite files of tensors, and match stored tensors with those of a loaded model."""

import argparse
import copy
import hashlib
import io
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from sslwm.errors import SslwmError

# The keys and indices that lead to a value through a file's nested containers.
type KeyPath = tuple[Any, ...]
# A tensor's shape, and the SHA-256 of its values as float32.
type Fingerprint = tuple[tuple[int, ...], bytes]

# The part of a tensor's name that differs between the routes of a sentence-transformers Router.
_ROUTE_COMPONENT = re.compile(r"sub_modules\.[^.]+\.")


@dataclass(frozen=True)
class WeightFile:
    """The content of a safetensors file, with its header `metadata`, or of a PyTorch pickle."""

    path: Path
    content: Any
    metadata: Mapping[str, str]

    @property
    def tensors(self) -> dict[KeyPath, Tensor]:
        return {
            key_path: value for key_path, value in iterate_leaves(self.content) if isinstance(value, Tensor)
        }

    @property
    def loader_metadata(self) -> dict[str, str]:
        """The header entries that loaders use: the framework, and the aliases of tied tensors."""
        return {
            name: value for name, value in self.metadata.items() if name == "format" or value in self.content
        }

    def write(
        self, destination: Path, replacements: Mapping[KeyPath, Tensor], removals: Set[KeyPath]
    ) -> None:
        """Write the file again, with `replacements` cast to the stored dtypes and without `removals`."""
        content = _rebuild_value(self.content, (), replacements, removals)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if self.path.suffix != ".safetensors":
            # Given a path, torch reports a full disk as a RuntimeError with no cause.
            torch.save(content, buffer := io.BytesIO())
            destination.write_bytes(buffer.getbuffer())
            return
        # `save_file` sets mode 0600, so the mode that the umask gives is restored.
        destination.touch()
        mode = destination.stat().st_mode
        try:
            save_file(content, destination, self.loader_metadata or None)
        except SafetensorError as error:
            raise SslwmError(
                f"Cannot write {destination.name} ({error}). Check the free disk space."
            ) from None
        destination.chmod(mode)


def read_weight_file(path: Path) -> WeightFile:
    """Memory-map a safetensors file, or unpickle any other file with `weights_only`."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return WeightFile(path, load_file(path), file.metadata() or {})
    try:
        # Training scripts often save their arguments, which are plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return WeightFile(path, torch.load(path, map_location="cpu", weights_only=True), {})
    except pickle.UnpicklingError:
        raise SslwmError(
            f"{path} is damaged, has the format of PyTorch before 1.6, or holds Python objects that could "
            "run code when loaded. Save its state dict alone with a current PyTorch, and mark that."
        ) from None


def get_children(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a container by key or index, or None if `value` is not a container."""
    match value:
        case dict():
            return value
        case list() | tuple() if not isinstance(value, torch.Size):
            return dict(enumerate(value))
        case argparse.Namespace():
            return vars(value)
    return None


def iterate_leaves(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value nested in `value` that is not itself a container, with its key path."""
    if (children := get_children(value)) is None:
        yield key_path, value
        return
    for key, child in children.items():
        yield from iterate_leaves(child, (*key_path, key))


def format_key_path(key_path: KeyPath) -> str:
    return ".".join(map(str, key_path))


def compute_fingerprint(tensor: Tensor) -> Fingerprint:
    values = tensor.detach().to("cpu", torch.float32).contiguous().numpy()
    return tuple(tensor.shape), hashlib.sha256(values.reshape(-1).data).digest()


def locate_tensors(
    state_dict: Mapping[str, Tensor],
    fingerprints: Mapping[str, Fingerprint],
    stored_tensors: Mapping[KeyPath, Tensor],
) -> dict[str, list[KeyPath]]:
    """Map each name in `state_dict` to the key paths at which its tensor is stored, if there are any.

    Tensors are matched by their `fingerprints`, since libraries rename them on loading. Among tensors with
    equal values, the most similar name wins.
    """
    alias_groups: dict[Fingerprint, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    group_ids: dict[tuple[Fingerprint, str], int] = {}
    for name, tensor in state_dict.items():
        # Tied weights share their memory. Equal tensors at the same position of two routes count as tied.
        group_id = group_ids.setdefault(
            (fingerprints[name], _ROUTE_COMPONENT.sub("", name)), tensor.data_ptr()
        )
        alias_groups[fingerprints[name]][group_id].append(name)
    locations: dict[str, list[KeyPath]] = defaultdict(list)
    for key_path, tensor in stored_tensors.items():
        candidates = list(alias_groups.get(compute_fingerprint(tensor), {}).values())
        if len(candidates) > 1:
            candidates.sort(key=lambda names: -SequenceMatcher(None, names[0], str(key_path[-1])).ratio())
        for name in candidates[0] if candidates else ():
            locations[name].append(key_path)
    return dict(locations)


def _rebuild_value(
    value: Any, key_path: KeyPath, replacements: Mapping[KeyPath, Tensor], removals: Set[KeyPath]
) -> Any:
    """Copy `value`. A removed list item becomes None, so that the others keep their indices."""
    if key_path in replacements:
        return replacements[key_path].to("cpu", value.dtype, memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, Tensor):
        # `torch.save` writes a view's whole storage, which may hold the unmarked values of other tensors.
        is_view = value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes
        return value.detach().clone() if is_view else value
    if (children := get_children(value)) is None:
        return value
    rebuilt = {
        key: _rebuild_value(child, (*key_path, key), replacements, removals)
        for key, child in children.items()
        if (*key_path, key) not in removals
    }
    if isinstance(value, list | tuple):
        return type(value)(map(rebuilt.get, children))
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**rebuilt)
    # A shallow copy keeps the dictionary's type, and the module versions that a state dict carries.
    dictionary = copy.copy(value)
    dictionary.clear()
    dictionary.update(rebuilt)
    return dictionary
