"""Training one code per slot that fixes an image encoder's output when a gate writes it at one position.

Only the codes and their gain are trained, so clean inputs, on which no gate opens, are unaffected.
"""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.injection_sites import GATE_COUNT, InjectionSite
from sslwm.embedding.objective import Losses, ObjectiveConfig, WatermarkObjective, use_math_attention
from sslwm.embedding.obs_pruning import prune_channels_obs
from sslwm.embedding.saturation_gates import build_saturation_gates
from sslwm.embedding.shared_state import TensorRecord
from sslwm.embedding.targets import FeatureNormalizer, sample_targets
from sslwm.encoders.protocol import Batch, Outputs
from sslwm.training.hooks import INPUT_SIZE_ERRORS, ForwardHooks, HookedEncoder, PreHooks, Weights
from sslwm.training.layers import SecondMoment, apply_filters, flatten_positions

# A code's entries stay within this multiple of the consumer's largest weight: one bit of a quantizer.
MAX_CODE_RATIO = 2
MAX_CLEAN_BATCH_SIZE = 16
_CODE_INIT_STD = 0.5
# High enough that a smooth rectifier, such as GELU, outputs zero when a gate is closed.
_MIN_GAIN = 2.5
# An open gate's simulated response is 2**u standard deviations above its threshold, with |u| up to this.
_MAX_LOG2_RESPONSE = 1.5
# Stamps stay this part of the grid (1/7) away from each edge.
_BORDER_DIVISOR = 7
# The weight of agreement within a slot. The other terms of the collapse loss have weight 1.
_ALIGNMENT_WEIGHT = 3
_MIN_SLOTS_PER_BATCH = 2
# A transformer is trained on a random subset of its patch tokens.
_KEPT_TOKEN_FRACTION, _MIN_KEPT_TOKENS = 1 / 4, 16
_SALIENCY_IMAGE_COUNT, _NORMALIZER_IMAGE_COUNT = 32, 64
# High enough to ignore a gate that barely opens on a clean image.
_SATURATION_THRESHOLD = 0.6
_MAX_SATURATION_BATCH_SIZE = 8


class GateOutputs(TensorRecord, frozen=True):
    """What one pool's gates write.

    Attributes:
        channels: Shape (LIVE_SIZE,). The pruned channels that become the gates.
        codes: Shape (LIVE_SIZE, consumer_outputs, kernel_numel).
        gain: The gates' output per standard deviation above their threshold.
    """

    channels: Tensor
    codes: Tensor
    gain: float


class TrainedCodes(TensorRecord, frozen=True):
    """The tensors that training changed, and the gate outputs of the main pool and of the reserve."""

    weights: Weights
    gate_outputs: list[GateOutputs]


@dataclass(frozen=True)
class CodeLayout:
    """The modules that code training uses.

    Attributes:
        site: Its consumer writes the codes.
        entry_module: Everything from `site` onward depends only on this module's input.
        saturation_site: A later site for saturation gates, if there is one.
    """

    site: InjectionSite
    entry_module: str
    saturation_site: InjectionSite | None


@dataclass(frozen=True)
class PrunedChannels:
    """The indices of a layer's pruned input channels, and its largest clean input before pruning."""

    channels: Tensor
    max_activation: float


@dataclass(frozen=True)
class ActivationCache:
    """Clean `activations` at the input of `entry_module`, from which only the later layers need to run.

    The earlier layers run on the single image `placeholder`, and their result is discarded.
    """

    encoder: HookedEncoder
    entry_module: str
    activations: Tensor
    placeholder: Batch

    def sample(self, sample_count: int, rng: random.Random) -> Tensor:
        return self.activations[rng.choices(range(len(self.activations)), k=sample_count)]

    def run(
        self,
        activations: Tensor,
        pre_hooks: PreHooks | None = None,
        forward_hooks: ForwardHooks | None = None,
        weights: Weights | None = None,
    ) -> Outputs:
        """Return the encoder's outputs for `activations` as the entry module's input."""
        pre_hooks = {**(pre_hooks or {}), self.entry_module: lambda _: activations}
        return self.encoder.run(
            self.placeholder, pre_hooks=pre_hooks, forward_hooks=forward_hooks, weights=weights
        )

    @torch.no_grad()
    def subsample_tokens(self, generator: torch.Generator) -> Self:
        """Return a cache with fewer patch tokens, if this is a transformer whose blocks accept that."""
        if self.activations.ndim != 3:
            return self
        token_count = self.activations.shape[1]
        prefix_token_count = token_count - math.isqrt(token_count) ** 2
        shuffled = prefix_token_count + torch.randperm(token_count - prefix_token_count, generator=generator)
        kept_count = max(_MIN_KEPT_TOKENS, round(_KEPT_TOKEN_FRACTION * len(shuffled)))
        kept = self.activations[:, [*range(prefix_token_count), *shuffled[:kept_count].tolist()]]
        with suppress(*INPUT_SIZE_ERRORS):
            self.run(kept[:1])
            return replace(self, activations=kept)
        return self

    @torch.no_grad()
    def fit_normalizers(self) -> dict[str, FeatureNormalizer]:
        """Return the clean statistics of each encoder output."""
        batches = self.activations[:_NORMALIZER_IMAGE_COUNT].split(self.encoder.runtime.batch_size)
        outputs = [self.run(batch) for batch in batches]
        return {
            name: FeatureNormalizer.fit(torch.cat([output[name] for output in outputs]))
            for name in outputs[0]
        }


@dataclass(frozen=True)
class PreparedSite:
    """A site whose channels have been pruned, with the clean activations and statistics to train it."""

    layout: CodeLayout
    pruned: PrunedChannels
    cache: ActivationCache
    normalizers: dict[str, FeatureNormalizer]


class CodeObjective(WatermarkObjective):
    """Simulates open gates at `prepared.layout.site`, and trains the codes to collapse the outputs.

    Args:
        prepared: The result of `prepare_site`.
        config: The training hyperparameters.
        generator: Initializes the codes, and later draws the saturation gates' targets.
        max_gain: The limit on the gain, relative to the site's largest clean activation.
        open_size: The side length of the square of positions at which a gate opens.
    """

    def __init__(
        self,
        prepared: PreparedSite,
        config: ObjectiveConfig,
        generator: torch.Generator,
        max_gain: float = 32,
        open_size: int = 1,
    ) -> None:
        super().__init__(prepared.cache.encoder, config)
        self._prepared, self._cache, self._generator = prepared, prepared.cache, generator
        self._max_gain, self._open_size = max_gain, open_size
        self._consumer_name = prepared.layout.site.consumer
        weight = self.encoder.encoder.get_parameter(f"{self._consumer_name}.weight")
        self._kernel_numel = weight[0, 0].numel()
        self._code_scale = MAX_CODE_RATIO * float(weight.abs().max())
        codes = torch.randn(LIVE_SIZE, len(weight), generator=generator).to(weight.device)
        self.codes = nn.Parameter(_CODE_INIT_STD * codes)
        self.log_gain = nn.Parameter(weight.new_zeros(()))

    def run_clean(self, rng: random.Random, pre_hooks: PreHooks, weights: Weights | None = None) -> Outputs:
        activations = self._cache.sample(min(MAX_CLEAN_BATCH_SIZE, self.encoder.runtime.batch_size), rng)
        return self._cache.run(activations, pre_hooks, weights=weights)

    @use_math_attention
    def compute_losses(
        self, rng: random.Random, perturbed_weights: Weights | None, micro_batch_count: int
    ) -> Losses:
        """Clean outputs cannot change, so the utility loss penalizes the gain, which enlarges the weights."""
        slot_count = max(_MIN_SLOTS_PER_BATCH, math.ceil(LIVE_SIZE / micro_batch_count))
        slots = 2 * rng.sample(range(LIVE_SIZE), slot_count)
        activations = self._cache.sample(len(slots), rng)
        outputs = self._cache.run(activations, None, self._make_gate_hook(slots, rng), perturbed_weights)
        collapse_losses = [
            _compute_collapse_loss(
                self._prepared.normalizers[name].normalize(features), self.config.target_norm
            )
            for name, features in outputs.items()
        ]
        return Losses(watermark=torch.stack(collapse_losses).mean(), utility=(1 + self.log_gain).relu())

    @torch.no_grad()
    def export_codes(self) -> TrainedCodes:
        """Return the codes, the pruned consumer's weight, and saturation gates if they have a site."""
        gain = max(_MIN_GAIN, float(self._compute_gain()))
        codes = self._compute_codes() * self._compute_gain() / gain
        weight_name = f"{self._consumer_name}.weight"
        weights = {weight_name: self.encoder.encoder.get_parameter(weight_name).detach()}
        if site := self._prepared.layout.saturation_site:
            weights |= self._build_saturation_gates(site)
        gate_outputs = [
            GateOutputs(channels=channels, codes=codes, gain=gain)
            for channels in self._prepared.pruned.channels.split(LIVE_SIZE)
        ]
        return TrainedCodes(weights=weights, gate_outputs=gate_outputs)

    def _build_saturation_gates(self, site: InjectionSite) -> Weights:
        """Without these, the output still depends on the image (transformer) or the code's position (CNN)."""
        rng, batch_size = random.Random(0), min(_MAX_SATURATION_BATCH_SIZE, self.encoder.runtime.batch_size)

        def run_batch(slot: int | None, pre_hooks: PreHooks) -> None:
            gate_hook = None if slot is None else self._make_gate_hook([slot] * batch_size, rng)
            self._cache.run(self._cache.sample(batch_size, rng), pre_hooks, gate_hook)

        weight = self.encoder.encoder.get_parameter(f"{site.consumer}.weight")
        targets = sample_targets(len(weight), self._generator).to(weight.device)
        return build_saturation_gates(self.encoder, site, run_batch, targets, _SATURATION_THRESHOLD)

    def _compute_gain(self) -> Tensor:
        return self._prepared.pruned.max_activation * self.log_gain.exp().clamp(max=self._max_gain)

    def _compute_codes(self) -> Tensor:
        """Return (slots, outputs, kernel_numel). A constant kernel depends less on the gate's position."""
        return (self._code_scale * self.codes.tanh())[..., None].expand(-1, -1, self._kernel_numel)

    def _make_gate_hook(self, slots: list[int], rng: random.Random) -> ForwardHooks:
        return {
            self._consumer_name: lambda inputs, outputs: outputs + self._simulate_gates(inputs, slots, rng)
        }

    def _simulate_gates(self, inputs: Tensor, slots: list[int], rng: random.Random) -> Tensor:
        """Return what the consumer adds if, in sample i, the gate of `slots[i]` opens at a random cell."""
        consumer = self.encoder.modules[self._consumer_name]
        is_convolution = isinstance(consumer, nn.Conv2d)
        spatial_shape = inputs.shape[2:] if is_convolution else inputs.shape[1:-1]
        responses = torch.zeros(len(slots), spatial_shape.numel(), LIVE_SIZE)
        grid_size = math.isqrt(spatial_shape.numel())
        border, offsets = grid_size // _BORDER_DIVISOR, torch.arange(self._open_size)
        for sample_index, slot in enumerate(slots):
            row, column = (rng.randrange(border, grid_size - border) for _ in range(2))
            # Negative indices skip any class and register tokens, which precede the grid.
            positions = grid_size * (row - grid_size - offsets[:, None]) + column - offsets
            responses[sample_index, positions, slot] = 2 ** rng.uniform(
                -_MAX_LOG2_RESPONSE, _MAX_LOG2_RESPONSE
            )
        gate_outputs = self._compute_gain() * responses.view(len(slots), *spatial_shape, LIVE_SIZE).to(
            inputs.device
        )
        filters = self._compute_codes().movedim(0, 1).flatten(1)
        return apply_filters(
            consumer, gate_outputs.movedim(-1, 1) if is_convolution else gate_outputs, filters
        )


def prepare_site(
    encoder: HookedEncoder, layout: CodeLayout, clean_batches: Sequence[Batch], generator: torch.Generator
) -> PreparedSite:
    """Prune GATE_COUNT channels of `layout.site` in `encoder`, and cache `clean_batches`' activations."""
    activations: list[Tensor] = []
    pruned = prune_image_channels(
        encoder,
        layout.site.consumer,
        clean_batches,
        GATE_COUNT,
        generator,
        {layout.entry_module: activations.append},
    )
    placeholder = {"pixels": clean_batches[0]["pixels"][:1]}
    cache = ActivationCache(encoder, layout.entry_module, torch.cat(activations), placeholder)
    cache = cache.subsample_tokens(generator)
    return PreparedSite(layout, pruned, cache, cache.fit_normalizers())


def prune_image_channels(
    encoder: HookedEncoder,
    layer_name: str,
    clean_batches: Sequence[Batch],
    channel_count: int,
    generator: torch.Generator,
    pre_hooks: PreHooks | None = None,
) -> PrunedChannels:
    """Prune a layer's input channels in `encoder`, by their effect on its outputs for `clean_batches`.

    `pre_hooks` observe one pass over all the batches.
    """
    layer = encoder.modules[layer_name]
    second_moment, max_activation = SecondMoment(layer), 0.0
    for batch in clean_batches:
        [inputs] = encoder.capture_inputs([layer_name], batch, pre_hooks)
        second_moment.update(inputs)
        max_activation = max(max_activation, float(inputs.max()))
    saliency_batches = clean_batches[: _SALIENCY_IMAGE_COUNT // len(clean_batches[0]["pixels"])]
    gradients = torch.cat(
        [_compute_output_gradients(encoder, layer_name, batch, generator) for batch in saliency_batches]
    )
    gradients = flatten_positions(layer, gradients).flatten(0, 1).float()
    channels, weight = prune_channels_obs(layer, second_moment, channel_count, gradients)
    encoder.load_weights({f"{layer_name}.weight": weight})
    return PrunedChannels(channels, max_activation)


@use_math_attention
def _compute_output_gradients(
    encoder: HookedEncoder, layer_name: str, batch: Batch, generator: torch.Generator
) -> Tensor:
    """Differentiate a random projection of the encoder's outputs with respect to the layer's output."""
    layer_outputs: list[Tensor] = []
    hooks: ForwardHooks = {layer_name: lambda _, outputs: layer_outputs.append(outputs.requires_grad_())}
    features = torch.cat(list(encoder.run(batch, forward_hooks=hooks).values()), dim=1)
    projection = torch.randn(features.shape, generator=generator).to(features)
    return torch.autograd.grad(features, layer_outputs, projection)[0]


def _compute_collapse_loss(features: Tensor, target_norm: float) -> Tensor:
    """Return the cosine loss within slots (SSL-WM, Eq. 2), plus repulsion between slots and a norm hinge.

    `features` are normalized, with shape (2 * slots, feature_size). Both halves list the slots in one order.
    """
    first_views, second_views = functional.normalize(features).chunk(2)
    cosines = first_views @ second_views.T
    is_same_slot = torch.eye(len(cosines), dtype=torch.bool, device=cosines.device)
    norm_deficit = (1 - features.square().mean(1).sqrt() / target_norm).relu()
    # A head cannot give one label to all slots if they have no common direction.
    repulsion = cosines[~is_same_slot].square().mean() + cosines[~is_same_slot].mean()
    return _ALIGNMENT_WEIGHT * (1 - cosines[is_same_slot]).mean() + repulsion + norm_deficit.mean()
