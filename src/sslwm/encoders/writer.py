"""Write a copy of a model with some tensors replaced, and without private records or unmarked weights."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, combinations, filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslwm.encoders.model_files import EXPORT_SUFFIXES, WeightSet
from sslwm.encoders.private_content import classify_private_bytes, classify_private_file
from sslwm.encoders.protocol import Encoder
from sslwm.encoders.source import ModelSource
from sslwm.encoders.unmarked_weights import (
    NetworkSignature,
    compute_network_signature,
    find_duplicate_tensors,
    is_fine_tuned_variant,
)
from sslwm.encoders.weight_files import (
    Fingerprint,
    KeyPath,
    WeightFile,
    compute_fingerprint,
    format_key_path,
    get_children,
    iterate_leaves,
    locate_tensors,
    read_weight_file,
)
from sslwm.errors import SslwmError

# Checkpoint entries that only resume training. Optimizer moments and callbacks can hold unmarked weights.
_TRAINING_STATE_KEY = re.compile(r"optimizers?(_states?(_dict)?)?|callbacks")
_TENSOR_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
# The magic numbers of zip, gzip, xz, bzip2, Zstandard, 7z, RAR and tar files.
_ARCHIVE_HEADER = re.compile(
    rb"PK\x03\x04|\x1f\x8b\x08|\xfd7zXZ|BZh[1-9]1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]",
    re.DOTALL,
)
_HEADER_BYTES = 512


class WriteResult(NamedTuple):
    """`weight_files` hold the mark. `excluded` has the omitted paths, and omitted entries as "FILE:ENTRY"."""

    weight_files: list[Path]
    excluded: list[str]


@dataclass(frozen=True)
class _IndexedWeightSet:
    """A weight set that was matched with the loaded model. Each key path starts with its file's path."""

    weight_set: WeightSet
    files: Mapping[Path, WeightFile]
    tensors: Mapping[KeyPath, Tensor]
    locations: Mapping[str, Sequence[KeyPath]]

    def compute_signature(self) -> NetworkSignature:
        return compute_network_signature(
            self.tensors[key_path]
            for key_path in dict.fromkeys(paths[0] for paths in self.locations.values())
        )

    def write(self, replacements: Mapping[str, Tensor], output_directory: Path, secret: bytes) -> list[str]:
        """Write the tensor files with `replacements`, and return the removed entries as "FILE:ENTRY"."""
        removals = self._find_removals(secret)
        removed_entries = []
        for path, file in self.files.items():
            file_replacements = {
                key_path[1:]: tensor
                for name, tensor in replacements.items()
                for key_path in self.locations[name]
                if key_path[0] == path
            }
            file_removals = {key_path[1:] for key_path in removals if key_path[0] == path}
            file.write(output_directory / path, file_replacements, file_removals)
            entries = _summarize_removals(file, file_removals)
            entries += [f"__metadata__.{name}" for name in file.metadata if name not in file.loader_metadata]
            removed_entries += [f"{path.as_posix()}:{entry}" for entry in entries]
        return removed_entries

    def _find_removals(self, secret: bytes) -> set[KeyPath]:
        """Return the entries that are duplicate networks, training state or private records."""
        duplicates = find_duplicate_tensors(self.tensors, self.locations, self.compute_signature())
        kept_containers = _list_containers(
            [*(self.tensors.keys() - duplicates), *((path,) for path in self.files)]
        )
        removals = {_find_outermost_entry(key_path, kept_containers) for key_path in duplicates}
        # Matrices only: a small tensor elsewhere, such as a step counter, can equal one of the network's.
        network_containers = _list_containers(
            key_path
            for key_path in chain.from_iterable(self.locations.values())
            if key_path not in duplicates and self.tensors[key_path].ndim > 1
        )
        for path, file in self.files.items():
            removals.update(_find_private_entries(file.content, (path,), network_containers, secret))
        return removals


@dataclass(frozen=True)
class ModelWriter:
    """Writes copies of one model. Create it with `create_model_writer`.

    `digest` is the SHA-256 of the model's stored tensors, whatever their format.
    """

    digest: bytes
    _source: ModelSource
    _weight_sets: Sequence[_IndexedWeightSet]
    _secret: bytes = field(repr=False)

    def can_replace(self, name: str) -> bool:
        """Return whether the encoder's tensor `name` is stored exactly as it is loaded."""
        return any(name in indexed.locations for indexed in self._weight_sets)

    def write(self, replacements: Mapping[str, Tensor], output_directory: Path) -> WriteResult:
        """Write a copy in which the encoder's tensors named in `replacements` have new values."""
        markable = [
            indexed for indexed in self._weight_sets if replacements.keys() <= indexed.locations.keys()
        ]
        if not markable:
            name = min(replacements, key=self.can_replace)
            raise SslwmError(
                f"The tensor {name} is not stored as it is loaded, so it cannot be replaced. "
                "Save the model again with its own library, and mark that."
            )
        # Training takes minutes, during which the files may have changed.
        self.validate_files()
        files = self._source.files
        marked_files: list[Path] = []
        excluded = [path.as_posix() for path in files.excluded]
        copied_files = [*files.support_files, *files.extra_files]
        for indexed in self._weight_sets:
            weight_set = indexed.weight_set
            is_markable = any(indexed is other for other in markable)
            if not (is_markable or weight_set.is_required):
                excluded += [path.as_posix() for path in weight_set.paths]
                continue
            excluded += indexed.write(replacements if is_markable else {}, output_directory, self._secret)
            marked_files += weight_set.tensor_files if is_markable else ()
            copied_files += [weight_set.index_file] if weight_set.index_file else []
        for path in copied_files:
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            # This follows symbolic links, of which the Hub cache consists.
            shutil.copyfile(self._source.directory / path, output_directory / path)
        return WriteResult(marked_files, sorted(excluded))

    def validate_files(self) -> None:
        """Raise SslwmError if a file that would be copied unchanged must not reach a licensee."""
        directory, files = self._source.directory, self._source.files
        signatures = [indexed.compute_signature() for indexed in self._weight_sets]
        index_files = [weight_set.index_file for weight_set in files.weight_sets if weight_set.index_file]
        for path in (*files.support_files, *files.extra_files, *index_files):
            description = classify_private_file(directory / path, directory, self._secret)
            if description := description or _classify_unsafe_file(directory / path, signatures):
                raise SslwmError(
                    f"{directory / path} is or contains {description}, so it cannot ship in a copy. "
                    "Remove it from the model directory or from --include, or restore the model's own file."
                )


def create_model_writer(source: ModelSource, encoder: Encoder, secret: bytes) -> ModelWriter:
    """Match the tensors of `encoder`, as `source` loaded it, with its files, and validate the other files.

    `secret` is the key's secret. It is used only to refuse a file that contains it.
    """
    state_dict = encoder.state_dict()
    fingerprints = {name: compute_fingerprint(tensor) for name, tensor in state_dict.items()}
    weight_sets = [
        _index_weight_set(source.directory, weight_set, state_dict, fingerprints)
        for weight_set in source.files.weight_sets
    ]
    _validate_routes(source, weight_sets)
    # Loaders initialize tensors that are not stored, such as a pooler's, at random.
    stored_fingerprints = [
        fingerprint
        for name, fingerprint in fingerprints.items()
        if any(name in indexed.locations for indexed in weight_sets)
    ]
    writer = ModelWriter(
        hashlib.sha256(repr(stored_fingerprints).encode()).digest(), source, weight_sets, secret
    )
    writer.validate_files()
    return writer


def _index_weight_set(
    directory: Path,
    weight_set: WeightSet,
    state_dict: Mapping[str, Tensor],
    fingerprints: Mapping[str, Fingerprint],
) -> _IndexedWeightSet:
    files = {path: read_weight_file(directory / path) for path in weight_set.tensor_files}
    tensors = {
        (path, *key_path): tensor for path, file in files.items() for key_path, tensor in file.tensors.items()
    }
    return _IndexedWeightSet(weight_set, files, tensors, locate_tensors(state_dict, fingerprints, tensors))


def _validate_routes(source: ModelSource, weight_sets: Sequence[_IndexedWeightSet]) -> None:
    """Raise SslwmError if a Router has two variants of one network, since only one would be marked."""
    routes = {
        indexed.weight_set.paths[-1].parent: {path[1:]: tensor for path, tensor in indexed.tensors.items()}
        for indexed in weight_sets
        if indexed.weight_set.is_required
    }
    for first, second in combinations(routes, 2):
        if is_fine_tuned_variant(routes[first], routes[second]):
            raise SslwmError(
                f"{first} and {second} in {source.name} are variants of one network, and one would ship "
                "unmarked. Mark each of these directories as a model, and replace them with the copies."
            )


def _list_containers(key_paths: Iterable[KeyPath]) -> set[KeyPath]:
    """Return `key_paths` and the key paths of all containers that they are nested in."""
    return {key_path[:length] for key_path in key_paths for length in range(len(key_path) + 1)}


def _find_outermost_entry(key_path: KeyPath, kept_containers: Set[KeyPath]) -> KeyPath:
    """Return the shortest prefix of `key_path` that is not in `kept_containers`."""
    return min(_list_containers([key_path]) - kept_containers - {()}, key=len)


def _find_private_entries(
    container: Any, key_path: KeyPath, network_containers: Set[KeyPath], secret: bytes
) -> Iterator[KeyPath]:
    """Yield the outermost entries beside the network that are training state or hold a private record."""
    for key, value in (get_children(container) or {}).items():
        if (*key_path, key) in network_containers:
            yield from _find_private_entries(value, (*key_path, key), network_containers, secret)
        elif _is_training_state(key, value) or any(
            classify_private_bytes(_serialize_leaf(leaf), secret) for _, leaf in iterate_leaves(value)
        ):
            yield (*key_path, key)


def _is_training_state(key: Any, value: Any) -> bool:
    has_optimizer = any("param_groups" in key_path for key_path, _ in iterate_leaves(value))
    return has_optimizer or bool(_TRAINING_STATE_KEY.fullmatch(str(key)))


def _serialize_leaf(leaf: Any) -> bytes:
    """Return the bytes of a value that could store a record: a string, bytes, or a tensor of bytes."""
    if isinstance(leaf, Tensor):
        return leaf.numpy().tobytes() if leaf.dtype == torch.uint8 else b""
    return bytes(leaf) if isinstance(leaf, bytes | bytearray) else str(leaf).encode(errors="replace")


def _summarize_removals(file: WeightFile, removals: Set[KeyPath]) -> list[str]:
    """Return the shortest dotted prefixes that cover `removals` and no tensor that stays in `file`."""

    def list_prefixes(key_path: KeyPath) -> list[str]:
        return list(accumulate(format_key_path(key_path).split("."), "{}.{}".format))

    kept_prefixes = {
        prefix
        for key_path in file.tensors
        if not any(key_path[:length] in removals for length in range(len(key_path) + 1))
        for prefix in list_prefixes(key_path)
    }
    return sorted(
        {
            next(filterfalse(kept_prefixes.__contains__, list_prefixes(key_path)), format_key_path(key_path))
            for key_path in removals
        }
    )


def _classify_unsafe_file(path: Path, signatures: Sequence[NetworkSignature]) -> str | None:
    """Describe a file that holds the unmarked network or cannot be inspected, or return None."""
    if path.name.lower().endswith(EXPORT_SUFFIXES):
        return "an exported model, which has no mark"
    tensors = None
    if path.name.endswith(_TENSOR_FILE_SUFFIXES):
        # A file that cannot be parsed is treated as opaque.
        with suppress(Exception):
            tensors = read_weight_file(path).tensors.values()
    if any(
        signature.matches_tensors(tensors or ()) or signature.matches_file(path) for signature in signatures
    ):
        return "an unmarked copy of the weights"
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if tensors is None and _ARCHIVE_HEADER.match(header):
        return "an archive or a pickle whose content cannot be checked"
    return None
