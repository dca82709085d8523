"""Finding hidden layers whose channels can become gates, and writing gates into them.

A gate is a rectified channel with a high threshold: it outputs zero on clean inputs, and adds a code vector
to the next layer's output when its filter matches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sslwm.constants import LIVE_SIZE
from sslwm.encoders.protocol import Batch, Encoder
from sslwm.training.hooks import Weights
from sslwm.training.layers import flatten_positions
from sslwm.training.tracing import ModuleCalls, find_dense_layers, find_transformer_blocks

# An image site has one gate for each slot of each pool.
GATE_COUNT = 2 * LIVE_SIZE
# At this gain, a smooth rectifier such as GELU outputs zero for clean inputs.
SHARP_GAIN = 24.0
# As a fraction of the layers: deep enough for a receptive field to cover a stamp, yet still discriminative.
_PREFERRED_DEPTH = 0.45
# Feature-map side lengths. On the fine grid a response depends less on a stamp's alignment, but a site there
# needs spatial kernels in both layers, and enough channels.
_FINE_GRID_SIZE, _COARSE_GRID_SIZE = 28, 14
_MIN_FINE_GRID_CHANNELS = 4 * GATE_COUNT
# The test gate of `_is_usable`. With this std, only the threshold's sign decides whether it opens.
_TEST_STD, _TEST_THRESHOLD = 1e6, 30
_CLOSED_TOLERANCE, _OUTPUT_TOLERANCE = 1e-3, 1e-4


@dataclass(frozen=True)
class Gates:
    """Gate i outputs gain * relu((filters[i] @ x - mean[i]) / std[i] - threshold[i]) for an input window x.

    `filters` has shape (gates, window_size), and the other tensors have shape (gates,).
    """

    filters: Tensor
    mean: Tensor
    std: Tensor
    threshold: Tensor
    gain: Tensor | float


@dataclass(frozen=True)
class InjectionSite:
    """Module names. `producer`'s channels reach only `consumer`, through a rectifier and `intermediate`."""

    producer: str
    intermediate: tuple[str, ...]
    consumer: str

    def find_batch_norm(self, encoder: Encoder) -> str | None:
        """Return the BatchNorm directly after the producer, which stores the gates' gain and threshold."""
        if self.intermediate and isinstance(encoder.get_submodule(self.intermediate[0]), nn.BatchNorm2d):
            return self.intermediate[0]
        return None

    def build_gate_weights(
        self,
        encoder: Encoder,
        channels: Tensor,
        gates: Gates,
        codes: Tensor,
        consumer_weight: Tensor | None = None,
    ) -> Weights:
        """Return the tensors that turn the producer's `channels` into `gates`. `encoder` is not modified.

        Args:
            encoder: Supplies the current tensors.
            channels: Shape (gates,). Indices of the producer's output channels.
            gates: The filters and thresholds.
            codes: Shape (gates, consumer_outputs, kernel_numel). The consumer's weights for each gate.
            consumer_weight: Replaces the consumer's current weight, for example after pruning.
        """
        state = encoder.state_dict()
        changed: Weights = {}
        if consumer_weight is not None:
            changed[f"{self.consumer}.weight"] = consumer_weight.clone()

        def get_editable(name: str) -> Tensor:
            return changed.setdefault(name, state[name].clone())

        def set_batch_norm(
            name: str, mean: Tensor | int, std: Tensor | int, gain: Tensor | float, bias: Tensor | int
        ) -> None:
            # The weight compensates for the epsilon that BatchNorm adds to the variance.
            weight = gain * (1 + cast(nn.BatchNorm2d, encoder.get_submodule(name)).eps / std**2) ** 0.5
            values = {"running_mean": mean, "running_var": std**2, "weight": weight, "bias": bias}
            for field, value in values.items():
                get_editable(f"{name}.{field}")[channels] = value

        weight, batch_norm = get_editable(f"{self.producer}.weight"), self.find_batch_norm(encoder)
        # BatchNorm cancels any scale, so filters get the layer's largest magnitude, and fine-tuning moves
        # them least.
        scale = weight.abs().max() / gates.filters.abs().amax(1) if batch_norm else gates.gain / gates.std
        weight[channels] = (scale[:, None] * gates.filters).view(-1, *weight.shape[1:])
        bias = -gates.gain * gates.threshold
        if batch_norm:
            set_batch_norm(batch_norm, scale * gates.mean, scale * gates.std, gates.gain, bias)
        if f"{self.producer}.bias" in state:
            get_editable(f"{self.producer}.bias")[channels] = 0 if batch_norm else bias - scale * gates.mean

        # Other intermediate layers, as in MobileNet or ResNeXt, become the identity on the gates' channels.
        for name in self.intermediate[bool(batch_norm) :]:
            module = encoder.get_submodule(name)
            if isinstance(module, nn.BatchNorm2d):
                set_batch_norm(name, mean=0, std=1, gain=1, bias=0)
            elif isinstance(module, nn.Conv2d) and module.in_channels == len(weight):
                _isolate_channels(module, get_editable(f"{name}.weight"), channels)
                if module.groups > 1 and module.bias is not None:
                    get_editable(f"{name}.bias")[channels] = 0
        output_weight = get_editable(f"{self.consumer}.weight")
        output_weight[:, channels] = codes.movedim(0, 1).reshape(output_weight[:, channels].shape)
        return changed


def find_injection_sites(
    encoder: Encoder,
    calls: ModuleCalls,
    batch: Batch,
    inside: list[str] | None = None,
    last_first: bool = False,
    avoid_fine_grid: bool = False,
) -> Iterator[InjectionSite]:
    """Yield the sites at which a test gate works, the best for detecting a patch first.

    Args:
        encoder: The model to search.
        calls: Its trace on `batch`.
        batch: The input on which each site is tested.
        inside: If given, only layers within these modules are considered.
        last_first: Order the sites by decreasing depth instead.
        avoid_fine_grid: Give no preference to the fine grid, whose narrow layers lose more by pruning.
    """
    execution_order, is_transformer = list(calls), bool(find_transformer_blocks(encoder, calls))
    # This excludes layers that read pooled vectors, as in squeeze-and-excitation.
    layers = [name for name in find_dense_layers(calls, inside) if _count_output_positions(calls, name) > 1]
    sites = []
    for producer, consumer in pairwise(layers):
        executed = execution_order[execution_order.index(producer) + 1 : execution_order.index(consumer)]
        intermediate = tuple(name for name in executed if list(calls[name].module.parameters(recurse=False)))
        site = InjectionSite(producer, intermediate, consumer)
        channel_count = len(calls[producer].module.get_parameter("weight"))
        if (
            calls[consumer].module.get_parameter("weight").shape[1] == channel_count > GATE_COUNT
            and all(isinstance(calls[name].module, nn.BatchNorm2d | nn.Conv2d) for name in intermediate)
            and (calls[producer].module.bias is not None or site.find_batch_norm(encoder))
        ):
            sites.append(site)

    def get_sort_key(site: InjectionSite) -> tuple[float, ...]:
        depth_distance = abs(layers.index(site.producer) / len(layers) - _PREFERRED_DEPTH)
        if is_transformer:
            return (depth_distance,)
        module, input_shape, output_shape = calls[site.producer]
        is_strided = input_shape[2:] != output_shape[2:] and isinstance(module, nn.Conv2d)
        is_preferred = (
            not avoid_fine_grid
            and is_fine_grid(calls, site.producer)
            and output_shape[1] >= _MIN_FINE_GRID_CHANNELS
            and not any(is_pointwise(calls, name) for name in (site.producer, site.consumer))
        )
        grid_distance = _get_grid_distance(calls, site.producer, _COARSE_GRID_SIZE)
        return is_strided, not is_preferred, grid_distance, is_pointwise(calls, site.producer), depth_distance

    ranked = reversed(sites) if last_first else sorted(sites, key=get_sort_key)
    return (site for site in ranked if _is_usable(encoder, site, batch))


def is_fine_grid(calls: ModuleCalls, name: str) -> bool:
    return _get_grid_distance(calls, name, _FINE_GRID_SIZE) == 0


def is_pointwise(calls: ModuleCalls, name: str) -> bool:
    return getattr(calls[name].module, "kernel_size", (1, 1)) == (1, 1)


def _get_grid_distance(calls: ModuleCalls, name: str, grid_size: int) -> int:
    """Return the number of factors of two between the layer's output side length and `grid_size`."""
    return round(abs(math.log2(math.sqrt(_count_output_positions(calls, name)) / grid_size)))


def _count_output_positions(calls: ModuleCalls, name: str) -> int:
    module, _, output_shape = calls[name]
    return math.prod(output_shape[2:] if isinstance(module, nn.Conv2d) else output_shape[1:-1])


def _isolate_channels(layer: nn.Conv2d, weight: Tensor, channels: Tensor) -> None:
    """Edit `weight` so that no output reads `channels`, except that a grouped layer passes each through."""
    grouped_weight = weight.view(layer.groups, -1, *weight.shape[1:])
    group_index, index_in_group = channels // weight.shape[1], channels % weight.shape[1]
    grouped_weight[group_index, :, index_in_group] = 0
    if layer.groups > 1:
        weight[channels] = 0
        weight[channels, index_in_group, weight.shape[2] // 2, weight.shape[3] // 2] = 1


@torch.no_grad()
def _is_usable(encoder: Encoder, site: InjectionSite, batch: Batch) -> bool:
    """Test one gate: it must be zero when closed, positive when open, and reach only the consumer."""
    producer, consumer = (encoder.get_submodule(name) for name in (site.producer, site.consumer))
    filters = torch.randn_like(producer.get_parameter("weight")[:1]).flatten(1)
    zero_code = torch.zeros_like(consumer.get_parameter("weight")[:, 0])[None]
    ones, channel = filters.new_ones(1), torch.zeros(1, dtype=torch.long, device=filters.device)
    gate_outputs: list[Tensor] = []
    encoder_outputs = []
    with consumer.register_forward_pre_hook(
        lambda _, inputs: gate_outputs.append(flatten_positions(consumer, inputs[0])[..., 0])
    ):
        for threshold in (_TEST_THRESHOLD, -_TEST_THRESHOLD):
            gate = Gates(filters, mean=0 * ones, std=_TEST_STD * ones, threshold=threshold * ones, gain=1)
            weights = site.build_gate_weights(encoder, channel, gate, zero_code)
            outputs = functional_call(encoder, weights, (batch,), tie_weights=False)
            encoder_outputs.append(torch.cat(list(outputs.values()), dim=1))
    closed, opened = gate_outputs
    is_rectified = bool(closed.abs().max() < _CLOSED_TOLERANCE and opened.min() > 0)
    return is_rectified and torch.allclose(encoder_outputs[0], encoder_outputs[1], atol=_OUTPUT_TOLERANCE)
