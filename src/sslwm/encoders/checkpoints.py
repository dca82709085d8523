"""Load a training checkpoint (Lightning, MoCo, DINO or a bare state dict) into its timm architecture."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import timm
from torch import Size, Tensor, nn

from sslwm.encoders.protocol import Encoder
from sslwm.encoders.timm_models import TimmEncoder
from sslwm.encoders.weight_files import format_key_path, read_weight_file
from sslwm.errors import SslwmError

# Networks that serve only in training. DINO releases its teacher, so there the student is the auxiliary one.
_AUXILIARY_PREFIX = re.compile(r"encoder_k|momentum|(^|[._])ema([._]|$)|target|student")
# A ResNet for CIFAR starts with a convolution of this size and stride 1, and has no max pooling.
_CIFAR_KERNEL_SIZE = 3
_CIFAR_PREPROCESSING = {"input_size": (3, 32, 32), "crop_pct": 1.0}


@dataclass(frozen=True)
class _Layout:
    """One way in which a checkpoint can store an architecture.

    Attributes:
        stored_names: The stored name, without a prefix, of each of the model's floating-point tensors.
        shapes: The stored shape of each of those tensors.
        has_cifar_stem: Whether a ResNet's first convolution is 3x3.
        has_max_pool: Whether a ResNet's stem ends with its max pooling.
    """

    stored_names: Mapping[str, str]
    shapes: Mapping[str, Size]
    has_cifar_stem: bool
    has_max_pool: bool

    def find_prefixes(self, stored: Mapping[str, Tensor]) -> list[str]:
        """Return each prefix under which `stored` has every tensor. A non-strict load would accept any."""
        first_name = next(iter(self.stored_names.values()))
        return [
            prefix
            for prefix in (name.removesuffix(first_name) for name in stored if name.endswith(first_name))
            if all(
                prefix + stored_name in stored and stored[prefix + stored_name].shape == self.shapes[name]
                for name, stored_name in self.stored_names.items()
            )
        ]


def load_checkpoint(path: Path, architecture: str, prefix: str | None) -> Encoder:
    """Load the network under the key `prefix`, such as "teacher.backbone", or else the only primary one."""
    if not timm.is_model(architecture):
        raise SslwmError(
            f"timm has no --architecture {architecture!r}. Name one that it has, such as resnet50."
        )
    model: Any = timm.create_model(architecture, num_classes=0)
    stored = {
        format_key_path(key_path): tensor for key_path, tensor in read_weight_file(path).tensors.items()
    }
    layouts = {
        candidate: layout for layout in _generate_layouts(model) for candidate in layout.find_prefixes(stored)
    }
    if not layouts:
        raise SslwmError(f"{path} does not hold the weights of a {architecture}. Check --architecture.")
    candidates = sorted(layouts)
    if prefix is not None:
        matches = [candidate for candidate in candidates if candidate.rstrip(".") == prefix.rstrip(".")]
    else:
        matches = [candidate for candidate in candidates if not _AUXILIARY_PREFIX.search(candidate)]
        matches = matches or candidates
    if len(matches) != 1:
        raise SslwmError(f"{path} holds a {architecture} under {candidates}. Choose one with --prefix.")
    layout = layouts[matches[0]]
    if layout.has_cifar_stem:
        model.conv1 = _create_cifar_stem(model.conv1)
        model.pretrained_cfg = model.pretrained_cfg | _CIFAR_PREPROCESSING
    if not layout.has_max_pool:
        model.maxpool = nn.Identity()
    weights = {name: stored[matches[0] + stored_name] for name, stored_name in layout.stored_names.items()}
    model.load_state_dict(weights, strict=False)
    return TimmEncoder(model)


def _generate_layouts(model: Any) -> Iterator[_Layout]:
    """Yield the model's own layout and that of `nn.Sequential(*model.children())`, each with either stem."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    children = [name for name, _ in model.named_children()]
    shape_variants, sequences = [shapes], [None, children]
    is_resnet = isinstance(model, timm.models.ResNet) and isinstance(model.maxpool, nn.MaxPool2d)
    if is_resnet:
        sequences.append([name for name in children if name != "maxpool"])
    if is_resnet and isinstance(model.conv1, nn.Conv2d):
        shape_variants.append(shapes | {"conv1.weight": _create_cifar_stem(model.conv1).weight.shape})
    for stored_shapes, sequence in product(shape_variants, sequences):
        stored_names = {name: _rename_by_index(name, sequence or []) for name in shapes}
        has_cifar_stem = stored_shapes is not shapes
        yield _Layout(
            stored_names, stored_shapes, has_cifar_stem, not has_cifar_stem and sequence in (None, children)
        )


def _rename_by_index(name: str, sequence: list[str]) -> str:
    """Replace the first component of `name` by its index in `sequence`, if it is there."""
    child, separator, remainder = name.partition(".")
    return f"{sequence.index(child)}{separator}{remainder}" if child in sequence else name


def _create_cifar_stem(stem: nn.Conv2d) -> nn.Conv2d:
    return nn.Conv2d(stem.in_channels, stem.out_channels, _CIFAR_KERNEL_SIZE, padding=1, bias=False)
