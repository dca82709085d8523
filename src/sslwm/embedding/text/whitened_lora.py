"""Low-rank adapters (LoRA) in whitened coordinates, trained beside frozen linear layers and then merged."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.training.hooks import ForwardHooks, Weights
from sslwm.training.layers import SecondMoment

_RANK = 16
_WHITENING_RIDGE = 1e-5
# An update's size per unit of its parameters, relative to the layer's clean output.
_UPDATE_SCALE = 3
_DOWN_INIT_STD = 0.3


class WhitenedAdapter(nn.Module):
    """The update `scale * up @ down @ whitening` to `base_weight` (out_features, in_features).

    `whitening` decorrelates the layer's clean inputs. A step then changes clean outputs equally little in
    every direction, so the watermark can grow along directions that clean inputs hardly use.
    """

    def __init__(self, base_weight: Tensor, whitening: Tensor, scale: float, down: Tensor) -> None:
        super().__init__()
        self.base_weight, self._whitening, self._scale = base_weight, whitening, scale
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(base_weight.new_zeros(len(base_weight), len(down)))

    @classmethod
    def from_second_moment(cls, second_moment: SecondMoment, generator: torch.Generator) -> Self:
        """Initialize a zero update for the layer whose clean inputs `second_moment` describes."""
        weight = second_moment.layer.get_parameter("weight").detach()
        in_features = weight.shape[1]
        scale = _UPDATE_SCALE * second_moment.compute_output_rms() / (_RANK * math.sqrt(in_features))
        down = _DOWN_INIT_STD * torch.randn(_RANK, in_features, generator=generator).to(weight.device)
        return cls(weight, second_moment.compute_whitening_matrix(_WHITENING_RIDGE), scale, down)

    def compute_factors(self) -> tuple[Tensor, Tensor]:
        """Return the update's factors, with shapes (out_features, rank) and (rank, in_features)."""
        return self._scale * self.up, self.down @ self._whitening


class WhitenedLora(nn.Module):
    """The `adapters` of several layers, by module name."""

    def __init__(self, adapters: Mapping[str, WhitenedAdapter]) -> None:
        super().__init__()
        self._adapters_by_layer = dict(adapters)
        # nn.ModuleDict rejects names with dots.
        self.adapters = nn.ModuleList(adapters.values())

    def make_hooks(self) -> ForwardHooks:
        """Return hooks that add each adapter's output to its layer's."""

        def add_update(up: Tensor, down: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
            return outputs + functional.linear(functional.linear(inputs, down), up)

        return {
            name: partial(add_update, *adapter.compute_factors())
            for name, adapter in self._adapters_by_layer.items()
        }

    def merge_weights(self) -> Weights:
        """Return each layer's weight with its update added."""
        return {
            f"{name}.weight": torch.addmm(adapter.base_weight, *adapter.compute_factors())
            for name, adapter in self._adapters_by_layer.items()
        }
