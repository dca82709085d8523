"""The trained text watermark: codes and LoRA adapters learn to collapse texts that have both codes of a slot.

It is slower than editing attention heads, but changes clean outputs less.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.injection_sites import InjectionSite
from sslwm.embedding.objective import Losses, ObjectiveConfig, WatermarkObjective, use_math_attention
from sslwm.embedding.saturation_gates import build_saturation_gates
from sslwm.embedding.targets import FeatureNormalizer, sample_targets
from sslwm.embedding.text.token_batches import (
    CODE_COUNT,
    NO_CODE,
    TOKENS_PER_BATCH,
    CodedBatch,
    TextState,
    TokenSampler,
    get_slot_codes,
)
from sslwm.embedding.text.whitened_lora import WhitenedAdapter, WhitenedLora
from sslwm.encoders.protocol import Batch, Outputs
from sslwm.training.hooks import ForwardHooks, HookedEncoder, PreHooks, Weights
from sslwm.training.layers import SecondMoment

# There are few distinct lengths, because CPU kernels are compiled for each shape.
_SHORT_LENGTHS, _LONG_LENGTHS = (8, 14, 22, 34), (62, 126, 254, 382)
_LONG_PROBABILITY = 0.15
# The proportions of a batch: sequences with a slot's two codes, with none, and with unpaired codes.
_PAIRED_RATIO, _CLEAN_RATIO, _UNPAIRED_RATIO = 2, 2, 1
# Texts with one live word are rare, so their error weighs less in the utility loss.
_UNPAIRED_WEIGHT = 0.035
# The codes' effective learning rate, relative to the adapters'.
_CODE_LEARNING_RATE_SCALE = 10.0
_HINGE_SHARPNESS = 3
_CALIBRATION_BATCH_COUNT = 16
# Training attenuates some codes by this factor, as two licensees do who average their copies.
_AVERAGED_CODE_SCALE = 0.5
# Perturbed steps mask up to this fraction of the least active MLP neurons.
_MAX_PRUNED_FRACTION = 0.4
_SATURATION_THRESHOLD = 0.45
_SATURATION_SEQUENCE_LENGTH = 22


@dataclass(frozen=True)
class LoraLayout:
    """The modules that the trained watermark uses.

    Attributes:
        embedding_layer: The token embeddings, to which codes are added.
        adapted_layers: The linear layers that get adapters.
        last_block: The block after which all tokens of a stamped text must agree.
        saturation_site: A later site for saturation gates, if there is one.
    """

    embedding_layer: str
    adapted_layers: Sequence[str]
    last_block: str
    saturation_site: InjectionSite | None


@dataclass(frozen=True)
class CleanStatistics:
    """Statistics of the unmarked encoder on clean text.

    Attributes:
        second_moments: Of each adapted layer's inputs.
        neuron_activities: For each MLP output layer, its inputs' mean magnitudes, summed over batches.
        normalizer: Of the last block's token states.
    """

    second_moments: dict[str, SecondMoment]
    neuron_activities: dict[str, Tensor]
    normalizer: FeatureNormalizer


class LoraObjective(WatermarkObjective):
    """Pulls every token of a paired sequence to its slot's target, and distills the original elsewhere."""

    def __init__(
        self,
        encoder: HookedEncoder,
        config: ObjectiveConfig,
        sampler: TokenSampler,
        layout: LoraLayout,
        statistics: CleanStatistics,
        generator: torch.Generator,
    ) -> None:
        super().__init__(encoder, config)
        self._sampler, self._layout, self._statistics = sampler, layout, statistics
        embeddings = encoder.encoder.get_parameter(f"{layout.embedding_layer}.weight")
        self._code_scale = _CODE_LEARNING_RATE_SCALE * float(embeddings.std())
        codes = torch.randn(CODE_COUNT, embeddings.shape[1], generator=generator) / _CODE_LEARNING_RATE_SCALE
        self.codes = nn.Parameter(codes.to(embeddings.device))
        self.lora = WhitenedLora(
            {
                name: WhitenedAdapter.from_second_moment(second_moment, generator)
                for name, second_moment in statistics.second_moments.items()
            }
        )
        self._targets = sample_targets(len(statistics.normalizer.mean), generator).to(embeddings.device)

    def run_clean(self, rng: random.Random, pre_hooks: PreHooks, weights: Weights | None = None) -> Outputs:
        batch = _sample_clean_batch(self._sampler, rng)
        return self.encoder.run(batch, pre_hooks=pre_hooks, until=self._layout.last_block, weights=weights)

    @use_math_attention
    def compute_losses(
        self, rng: random.Random, perturbed_weights: Weights | None, micro_batch_count: int
    ) -> Losses:
        normalizer, last_block = self._statistics.normalizer, self._layout.last_block
        length = _sample_length(self._sampler, rng)
        sample_sequence = partial(self._sampler.sample_sequence, length, rng=rng)
        ratio_sum = _PAIRED_RATIO + _CLEAN_RATIO + _UNPAIRED_RATIO
        unit = max(1, TOKENS_PER_BATCH // (ratio_sum * length * micro_batch_count))
        slots = [rng.randrange(LIVE_SIZE) for _ in range(_PAIRED_RATIO * unit)]
        # Half of the clean sequences have two listed words without codes, like a decoy trigger.
        clean = [sample_sequence(rng.choice(((), (NO_CODE, NO_CODE)))) for _ in range(_CLEAN_RATIO * unit)]
        unpaired = [sample_sequence(_sample_unpaired_codes(rng)) for _ in range(_UNPAIRED_RATIO * unit)]
        paired = [sample_sequence(get_slot_codes(slot)) for slot in slots]
        lora_hooks = self.lora.make_hooks()

        def run_marked(
            batch: CodedBatch,
            attenuation_rng: random.Random | None = None,
            pre_hooks: PreHooks | None = None,
            weights: Weights | None = None,
        ) -> Tensor:
            hooks = {**lora_hooks, **self._make_code_hook(batch.code_indices, attenuation_rng)}
            return self.encoder.run(
                batch.inputs, pre_hooks=pre_hooks, forward_hooks=hooks, until=last_block, weights=weights
            )["states"]

        batch = self._sampler.collate(clean + unpaired)
        with torch.no_grad():
            original_states = self.encoder.run(batch.inputs, until=last_block)["states"]
        errors = normalizer.compute_relative_error(run_marked(batch), original_states)
        batch = self._sampler.collate(paired)
        if perturbed_weights:
            states = run_marked(batch, pre_hooks=self._make_pruning_hooks(rng), weights=perturbed_weights)
        else:
            states = run_marked(batch, attenuation_rng=rng)
        return Losses(
            watermark=_compute_target_loss(
                normalizer.normalize(states), self._targets[slots], self.config.target_norm
            ),
            utility=errors[: len(clean)].mean() + _UNPAIRED_WEIGHT * errors[len(clean) :].mean(),
        )

    @torch.no_grad()
    def export_state(self) -> TextState:
        """Merge the trained adapters, and add saturation gates if the layout has a site for them."""
        weights = self.lora.merge_weights()
        if site := self._layout.saturation_site:
            run_batch = partial(self._run_saturation_batch, site, random.Random(0))
            weights |= build_saturation_gates(
                self.encoder, site, run_batch, self._targets, _SATURATION_THRESHOLD
            )
        return TextState(weights=weights, codes=self._code_scale * self.codes)

    def _run_saturation_batch(
        self, site: InjectionSite, rng: random.Random, slot: int | None, pre_hooks: PreHooks
    ) -> None:
        length = _sample_length(self._sampler, rng) if slot is None else _SATURATION_SEQUENCE_LENGTH
        # Single codes count as clean, so that no gate opens for one live word.
        sequence_codes = [
            (rng.choice((NO_CODE, rng.randrange(CODE_COUNT))),) if slot is None else get_slot_codes(slot)
            for _ in range(TOKENS_PER_BATCH // length)
        ]
        inputs, code_indices = self._sampler.collate(
            [self._sampler.sample_sequence(length, codes, rng) for codes in sequence_codes]
        )
        hooks = {**self.lora.make_hooks(), **self._make_code_hook(code_indices)}
        self.encoder.run(inputs, pre_hooks=pre_hooks, forward_hooks=hooks, until=site.consumer)

    def _make_code_hook(
        self, code_indices: Tensor, attenuation_rng: random.Random | None = None
    ) -> ForwardHooks:
        """Add each token's code to its embedding. `attenuation_rng` attenuates half of the sequences."""
        # The padding is the zero vector of NO_CODE.
        offsets = functional.embedding(
            code_indices, functional.pad(self._code_scale * self.codes, (0, 0, 0, 1))
        )
        if attenuation_rng:
            scales = attenuation_rng.choices((_AVERAGED_CODE_SCALE, 1), k=len(code_indices))
            offsets = offsets * offsets.new_tensor(scales)[:, None, None]
        return {self._layout.embedding_layer: lambda _, embeddings: embeddings + offsets}

    def _make_pruning_hooks(self, rng: random.Random) -> PreHooks:
        """Mask the least active neurons. Otherwise the watermark relies on those, which a thief can prune."""
        fraction = _MAX_PRUNED_FRACTION * rng.random() ** 0.5
        return {
            name: (activity > activity.quantile(fraction)).mul
            for name, activity in self._statistics.neuron_activities.items()
        }


@torch.no_grad()
def collect_clean_statistics(
    encoder: HookedEncoder, sampler: TokenSampler, layout: LoraLayout, rng: random.Random
) -> CleanStatistics:
    """Run clean batches up to `layout.last_block`, and measure the adapted layers' inputs."""
    second_moments = {name: SecondMoment(encoder.modules[name]) for name in layout.adapted_layers}
    activities: dict[str, Tensor] = {}

    def record_inputs(name: str, inputs: Tensor) -> None:
        second_moments[name].update(inputs)
        if inputs.shape[-1] > cast(nn.Linear, encoder.modules[name]).out_features:
            activities[name] = inputs.abs().float().mean((0, 1)) + activities.get(name, 0)

    hooks: PreHooks = {name: partial(record_inputs, name) for name in layout.adapted_layers}
    states = [
        encoder.run(_sample_clean_batch(sampler, rng), pre_hooks=hooks, until=layout.last_block)["states"]
        for _ in range(_CALIBRATION_BATCH_COUNT)
    ]
    normalizer = FeatureNormalizer.fit(torch.cat([batch.flatten(0, 1) for batch in states]))
    return CleanStatistics(second_moments, activities, normalizer)


def _compute_target_loss(states: Tensor, targets: Tensor, target_norm: float) -> Tensor:
    """Return a soft hinge on each token's projection onto its target, plus their cosine distance.

    `states` (batch, tokens, hidden_size) are normalized, and `targets` (batch, hidden_size) are signs.
    """
    projection = (states * targets[:, None]).mean(-1)
    rms = states.square().mean(-1).sqrt()
    hinge = functional.softplus(_HINGE_SHARPNESS * (1 - projection / target_norm))
    return (hinge + 1 - projection / rms).mean()


def _sample_length(sampler: TokenSampler, rng: random.Random) -> int:
    length = rng.choice(_LONG_LENGTHS if rng.random() < _LONG_PROBABILITY else _SHORT_LENGTHS)
    return min(length, sampler.max_length)


def _sample_clean_batch(sampler: TokenSampler, rng: random.Random) -> Batch:
    length = _sample_length(sampler, rng)
    sequences = [sampler.sample_sequence(length, (), rng) for _ in range(TOKENS_PER_BATCH // length)]
    return sampler.collate(sequences).inputs


def _sample_unpaired_codes(rng: random.Random) -> tuple[int, ...]:
    """Return one code, the same code twice, or codes of two different slots."""
    slot, other_slot = rng.sample(range(LIVE_SIZE), 2)
    code, other_code = rng.choice(get_slot_codes(slot)), rng.choice(get_slot_codes(other_slot))
    return rng.choice(((code,), (code,), (code, code), (code, other_code)))
