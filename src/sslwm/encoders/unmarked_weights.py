"""Find unmarked duplicates of a network, inside its weight files and in other files."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from sslwm.encoders.private_content import iterate_chunks
from sslwm.encoders.weight_files import KeyPath, format_key_path

# Tensors duplicate a network if they have this fraction of its matrix shapes, or one has as many elements.
# A lower value would take the text tower of a two-tower model for a duplicate of its image tower.
_MIN_SHAPE_COVERAGE = 0.9
# An opaque file is searched for this many runs of consecutive weights, each from another matrix.
_BYTE_SAMPLE_COUNT = 7
_BYTE_SAMPLE_ELEMENTS = 32
# Networks that were fine-tuned from the same weights exceed this cosine. Unrelated ones are near 0.
_MIN_RELATED_COSINE = 0.5
_STORAGE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class NetworkSignature:
    """What identifies a network's weights under any names. A matrix is a tensor with two or more axes.

    Attributes:
        shape_counts: The number of matrices of each shape.
        byte_samples: For each sampled matrix, a run of its values, encoded in each of _STORAGE_DTYPES.
    """

    shape_counts: Counter[torch.Size]
    byte_samples: Sequence[Sequence[bytes]]

    def matches_tensors(self, tensors: Collection[Tensor]) -> bool:
        """Return whether `tensors` have the network's shapes, or one is large enough to be it, flattened."""
        element_count = sum(shape.numel() * count for shape, count in self.shape_counts.items())
        shared_shapes = self.shape_counts & Counter(tensor.shape for tensor in tensors)
        return bool(self.shape_counts) and (
            shared_shapes.total() >= _MIN_SHAPE_COVERAGE * self.shape_counts.total()
            or any(
                tensor.ndim == 1 and len(tensor) >= _MIN_SHAPE_COVERAGE * element_count for tensor in tensors
            )
        )

    def matches_file(self, path: Path) -> bool:
        """Return whether most of the sampled weights occur in the file's bytes."""
        found = {
            index
            for chunk in iterate_chunks(path)
            for index, encodings in enumerate(self.byte_samples)
            if any(encoding in chunk for encoding in encodings)
        }
        return 2 * len(found) > len(self.byte_samples)


def compute_network_signature(tensors: Iterable[Tensor]) -> NetworkSignature:
    matrices = [tensor for tensor in tensors if tensor.ndim > 1 and tensor.is_floating_point()]
    byte_samples = []
    for matrix in matrices[:: max(1, len(matrices) // _BYTE_SAMPLE_COUNT)]:
        values = matrix.detach().flatten()[matrix.numel() // 2 :][:_BYTE_SAMPLE_ELEMENTS].cpu()
        # A constant run, such as pruned weights, would match unrelated files.
        if 2 * len(values.unique()) > _BYTE_SAMPLE_ELEMENTS:
            byte_samples.append(
                [values.to(dtype).view(torch.uint8).numpy().tobytes() for dtype in _STORAGE_DTYPES]
            )
    return NetworkSignature(Counter(matrix.shape for matrix in matrices), byte_samples)


def is_fine_tuned_variant(first: Mapping[KeyPath, Tensor], second: Mapping[KeyPath, Tensor]) -> bool:
    """Return whether two networks' matrices of equal name and shape are similar, but not all equal."""
    pairs = [
        (matrix.flatten(), second[key_path].flatten())
        for key_path, matrix in first.items()
        if matrix.ndim > 1 and key_path in second and matrix.shape == second[key_path].shape
    ]
    if all(torch.equal(*pair) for pair in pairs):
        return False
    cosines = [torch.cosine_similarity(left.float(), right.float(), dim=0).item() for left, right in pairs]
    return fmean(cosines) > _MIN_RELATED_COSINE


def find_duplicate_tensors(
    stored_tensors: Mapping[KeyPath, Tensor],
    locations: Mapping[str, Sequence[KeyPath]],
    signature: NetworkSignature,
) -> set[KeyPath]:
    """Return the tensors of other versions of the network, such as a momentum encoder or EMA weights.

    `locations` has the key paths of the loaded network's tensors. The first component of a key path is its
    file, and is not part of a tensor's name. An identical duplicate is not returned: it receives the mark.
    """
    # With a trailing dot, a whole name is a prefix of no other.
    names = {key_path: f"{format_key_path(key_path[1:])}." for key_path in stored_tensors}
    located = {key_path for key_paths in locations.values() for key_path in key_paths}
    # A frozen layer is stored once for each version, so only the others tell which version was loaded.
    network_names = [
        names[key_paths[0]]
        for key_paths in locations.values()
        if len(key_paths) == 1 and stored_tensors[key_paths[0]].ndim > 1
    ]
    other_tensors = {
        names[key_path]: stored_tensors[key_path] for key_path in stored_tensors.keys() - located
    }
    protected_names = network_names or [
        names[key_path] for key_path in located if stored_tensors[key_path].ndim > 1
    ]
    prefixes = tuple(_find_prefixes_by_shape(other_tensors, protected_names, signature))
    duplicates = {key_path for key_path, name in names.items() if name.startswith(prefixes)}
    network_prefix = _find_common_prefix(network_names)
    relative_names = [name.removeprefix(network_prefix) for name in network_names]
    for prefix in _find_prefixes_by_name(other_tensors.keys(), relative_names):
        duplicates |= {
            key_path
            for key_path, name in names.items()
            # One prefix may start with the other, as "ema." does with "".
            if name.startswith(prefix)
            and (len(prefix) > len(network_prefix) or not name.startswith(network_prefix))
        }
    return duplicates


def _find_common_prefix(names: Sequence[str]) -> str:
    """Return the dotted path of the innermost module that contains all `names`, with a trailing dot."""
    levels = map(set, zip(*(name.split(".")[:-2] for name in names), strict=False))
    return "".join(f"{component}." for [component] in takewhile(lambda level: len(level) == 1, levels))


def _find_prefixes_by_name(other_names: Collection[str], relative_names: Sequence[str]) -> set[str]:
    """Return each prefix under which most of the network's `relative_names` occur in `other_names`."""
    prefix_counts = Counter(
        name.removesuffix(relative_name)
        for relative_name in set(relative_names)
        for name in other_names
        if name.endswith(relative_name)
    )
    return {prefix for prefix, count in prefix_counts.items() if 2 * count > len(relative_names)}


def _find_prefixes_by_shape(
    other_tensors: Mapping[str, Tensor], protected_names: Sequence[str], signature: NetworkSignature
) -> set[str]:
    """Return the prefixes of duplicates that are stored under other names, in a list or flattened."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in other_tensors.items():
        components = name.split(".")
        for length in range(1, len(components)):
            groups[".".join(components[:length]) + "."].append(tensor)
    return {
        prefix
        for prefix, tensors in groups.items()
        if signature.matches_tensors(tensors) and not any(name.startswith(prefix) for name in protected_names)
    }
