"""The settings of a comparison. The command line imports this module, so it has no dependencies."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

type ModelReference = str | PathLike[str] | nn.Module

DEFAULT_WORST_COUNT = 5
DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class ComparisonConfig:
    """The options of `sslwm.fidelity`, whose docstring describes them."""

    max_rows: int | None
    seed: bytes
    worst_count: int
    batch_size: int
    show_progress: bool
