"""Marking an image encoder: pruned channels become gates that detect patches and write trained codes."""

import copy
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import torch
from torch import nn

from sslwm.constants import LIVE_SIZE, POOL_SIZE
from sslwm.embedding.image.activations import ActivationBatch, ActivationCollector
from sslwm.embedding.image.augmentation import ImageAugmenter
from sslwm.embedding.image.code_objective import (
    MAX_CLEAN_BATCH_SIZE,
    CodeLayout,
    CodeObjective,
    TrainedCodes,
    prepare_site,
    prune_image_channels,
)
from sslwm.embedding.image.gate_filters import GateConfig, GateFilters, fit_gate_filters
from sslwm.embedding.image.patch_detector import build_patch_detector
from sslwm.embedding.image.relay import RELAY_MAX_GAIN, RELAY_OPEN_SIZE, connect_relays
from sslwm.embedding.injection_sites import (
    Gates,
    InjectionSite,
    find_injection_sites,
    is_fine_grid,
    is_pointwise,
)
from sslwm.embedding.marker import UTILITY_WEIGHT_FACTOR, Marker, MarkerContext
from sslwm.embedding.objective import ObjectiveConfig
from sslwm.embedding.shared_state import SharedStateFitter, TensorRecord
from sslwm.encoders.protocol import Batch, Encoder
from sslwm.errors import SslwmError
from sslwm.training.hooks import INPUT_SIZE_ERRORS, HookedEncoder, Weights
from sslwm.training.tracing import ModuleCalls, find_dense_layers, find_transformer_blocks, trace_calls

# Fine-tuning changes a CNN more than a transformer, whose final LayerNorm also bounds the output norm.
CNN_OBJECTIVE_CONFIG = ObjectiveConfig(
    steps=64, learning_rate=0.2, utility_weight=0.05, target_norm=8, max_weight_noise=0.4
)
TRANSFORMER_OBJECTIVE_CONFIG = ObjectiveConfig(
    steps=48, learning_rate=0.15, utility_weight=0.04, target_norm=1, max_weight_noise=0.08
)
CNN_GATE_CONFIG = GateConfig(
    batch_count=64, ridge=0.07, boundary=0.6, threshold=0.74, decoy_weight=0.11, clean_weight=0.25
)
# A transformer normalizes each token, so it responds as strongly to a patch on a thumbnail as on a photo.
TRANSFORMER_GATE_CONFIG = GateConfig(
    batch_count=56, ridge=0.02, boundary=0.7, threshold=0.77, decoy_weight=0.1, clean_weight=0.15
)
PATCH_DETECTOR_BATCH_COUNT = 8
_PATCH_DETECTOR_CLEAN_BATCH_COUNT = 4
# Of each cycle of activation batches, the first few use the unperturbed weights.
_PERTURBATION_CYCLE, _UNPERTURBED_BATCH_COUNT = 8, 2
# BatchNorm stores a std that is too large by this factor. Fine-tuning weakens a gate's response, but it also
# re-estimates the std, which then lowers the threshold.
_STD_INFLATION = 1.35
# Thresholds rise by this after each fidelity failure, and fall by it after each weak mark.
_RETRY_THRESHOLD_STEP = 0.05
_TRAINING_IMAGE_COUNT = 192


class GateCalibration(TensorRecord, frozen=True):
    """Every trigger's filter, by producer layer, and the patch detector's tensors if there is one."""

    filters: dict[str, GateFilters]
    patch_detector_weights: Weights


class ImageState(TensorRecord, frozen=True):
    """What all copies share: what opens the gates, and what they write."""

    calibration: GateCalibration
    codes: TrainedCodes


@dataclass(frozen=True)
class SiteFinder:
    """Chooses an encoder's injection sites from its `calls` on `example` and its transformer `blocks`."""

    context: MarkerContext
    example: Batch
    calls: ModuleCalls
    blocks: list[str]

    def find_gate_site(self) -> InjectionSite | None:
        # After a transformer's last block, no attention is left to spread a code to the other tokens.
        last_layers = find_dense_layers(self.calls, self.blocks[-1:])
        return next((site for site in self._find_sites() if site.producer not in last_layers), None)

    def find_relay_site(self, gate_site: InjectionSite) -> InjectionSite | None:
        """Return the site directly after `gate_site`, if that is on the fine grid and this one is not."""
        if is_pointwise(self.calls, gate_site.consumer) or not is_fine_grid(self.calls, gate_site.consumer):
            return None
        layers = find_dense_layers(self.calls)
        next_layer = layers[layers.index(gate_site.consumer) + 1 :][:1]
        candidates = self._find_sites([name.rpartition(".")[0] for name in next_layer])
        site = next((site for site in candidates if site.producer in next_layer), None)
        return site if site and not is_fine_grid(self.calls, site.producer) else None

    def find_patch_detector_site(self, gate_site: InjectionSite) -> InjectionSite | None:
        """Return a site in the preceding transformer block, unless BatchNorm would cancel the indicator."""
        previous_block = [
            block
            for block, next_block in pairwise(self.blocks)
            if gate_site.producer.startswith(f"{next_block}.")
        ]
        if not previous_block or gate_site.find_batch_norm(self.context.encoder):
            return None
        return next(self._find_sites(previous_block), None)

    def build_code_layout(self, site: InjectionSite) -> CodeLayout:
        last_site = next(self._find_sites(self.blocks[-1:] or None, last_first=True), None)
        is_later = last_site and site.consumer not in (last_site.producer, last_site.consumer)
        return CodeLayout(site, self._find_entry_module(site), last_site if is_later else None)

    def _find_entry_module(self, site: InjectionSite) -> str:
        """Return the innermost element of a module sequence that contains `site`, or else the first layer."""
        for name in self.calls:
            parent = self.context.encoder.get_submodule(name.rpartition(".")[0])
            contains_site = all(layer.startswith(f"{name}.") for layer in (site.producer, site.consumer))
            if contains_site and isinstance(parent, nn.Sequential | nn.ModuleList):
                return name
        return find_dense_layers(self.calls)[0]

    def _find_sites(
        self, inside: list[str] | None = None, last_first: bool = False
    ) -> Iterator[InjectionSite]:
        avoid_fine_grid = self.context.retry.utility_weight_scale > 1
        sites = find_injection_sites(
            self.context.encoder, self.calls, self.example, inside, last_first, avoid_fine_grid
        )
        return filter(self.context.is_site_writable, sites)


@dataclass(frozen=True)
class ImageMarker(Marker[ImageState]):
    """Puts the main pool's gates at `gate_site`, and the reserve's at `relay_site` if there is one."""

    augmenter: ImageAugmenter
    site_finder: SiteFinder
    gate_site: InjectionSite
    relay_site: InjectionSite | None

    @classmethod
    def from_context(cls, context: MarkerContext) -> Self:
        """Trace the encoder and choose the sites. Raise SslwmError if it has none."""
        augmenter = ImageAugmenter.from_encoder(context.encoder, context.shadow.domains)
        example = augmenter.sample_clean_batch(1, random.Random(0))
        calls = trace_calls(context.encoder, example)
        site_finder = SiteFinder(context, example, calls, find_transformer_blocks(context.encoder, calls))
        gate_site = site_finder.find_gate_site()
        if gate_site is None:
            raise SslwmError(
                "This image model has no hidden layer that can carry the mark. Pass a CNN with BatchNorm, "
                "a ConvNeXt, or a vision transformer with plain MLP blocks."
            )
        return cls(context, augmenter, site_finder, gate_site, site_finder.find_relay_site(gate_site))

    def load_or_fit_shared_state(self, fitter: SharedStateFitter) -> ImageState:
        return fitter.load_or_fit(ImageState, self._fit_state)

    def build_copy_weights(self, state: ImageState, live_indices: Sequence[int]) -> Weights:
        """Write each live trigger's filter into the gate of its slot. This modifies `context.encoder`."""
        encoder, device = self.context.encoder, self.context.encoder.device
        changed = state.calibration.patch_detector_weights | state.codes.weights
        retry_level = math.log(self.context.retry.utility_weight_scale, UTILITY_WEIGHT_FACTOR)
        live_sets = torch.tensor(live_indices).split(LIVE_SIZE)
        for site, outputs, indices in zip(self._pool_sites, state.codes.gate_outputs, live_sets, strict=True):
            # Both pools may edit the same tensors.
            encoder.load_state_dict(changed, strict=False)
            fitted = state.calibration.filters[site.producer]
            filters, mean, std, threshold = (
                tensor[indices].to(device)
                for tensor in (fitted.filters, fitted.mean, fitted.std, fitted.threshold)
            )
            std, threshold = _STD_INFLATION * std, threshold + _RETRY_THRESHOLD_STEP * retry_level
            gates = Gates(filters, mean, std, threshold / std, outputs.gain)
            changed |= site.build_gate_weights(
                encoder, outputs.channels.to(device), gates, outputs.codes.to(device)
            )
        return changed

    @property
    def _is_transformer(self) -> bool:
        return bool(self.site_finder.blocks)

    @property
    def _pool_sites(self) -> tuple[InjectionSite, InjectionSite]:
        return self.gate_site, self.relay_site or self.gate_site

    @property
    def _objective_config(self) -> ObjectiveConfig:
        config = TRANSFORMER_OBJECTIVE_CONFIG if self._is_transformer else CNN_OBJECTIVE_CONFIG
        return self.context.retry.apply_to(config)

    @property
    def _batch_size(self) -> int:
        return min(MAX_CLEAN_BATCH_SIZE, self.context.runtime.batch_size)

    def _fit_state(self, fitter: SharedStateFitter) -> ImageState:
        calibration = fitter.calibrate(GateCalibration, partial(self._calibrate_gates, fitter.seed))
        return ImageState(calibration=calibration, codes=self._train_codes(fitter))

    def _calibrate_gates(self, seed: int) -> GateCalibration:
        # A resumed run skips this stage, so it must leave the encoder as it is.
        encoder, rng = self._hook_encoder(copy.deepcopy(self.context.encoder)), random.Random(seed)
        detector_weights: Weights = {}
        if site := self.site_finder.find_patch_detector_site(self.gate_site):
            [activations] = self._collect_activations(
                encoder, [site.producer], PATCH_DETECTOR_BATCH_COUNT, rng, "Fitting the patch detector"
            )
            clean_batches = [
                self.augmenter.sample_clean_batch(self._batch_size, rng)
                for _ in range(_PATCH_DETECTOR_CLEAN_BATCH_COUNT)
            ]
            detector_weights = build_patch_detector(
                encoder, site, self.gate_site.producer, activations, clean_batches
            )
            encoder.load_weights(detector_weights)
        config = TRANSFORMER_GATE_CONFIG if self._is_transformer else CNN_GATE_CONFIG
        layers = list(dict.fromkeys(site.producer for site in self._pool_sites))
        batch_count = config.batch_count * self.context.retry.step_multiplier
        layer_activations = self._collect_activations(
            encoder, layers, batch_count, rng, "Collecting activations for every trigger"
        )
        filters = {
            name: fit_gate_filters(encoder.modules[name], activations, config, bool(detector_weights), rng)
            for name, activations in zip(layers, layer_activations, strict=True)
        }
        return GateCalibration(filters=filters, patch_detector_weights=detector_weights)

    def _collect_activations(
        self,
        encoder: HookedEncoder,
        layers: list[str],
        batch_count: int,
        rng: random.Random,
        description: str,
    ) -> list[Sequence[ActivationBatch]]:
        """Return for each layer `batch_count` batches at full size and, if a CNN allows, at half size."""
        collectors = [ActivationCollector.from_layers(encoder, layers, self.augmenter)]
        if not self._is_transformer:
            with suppress(*INPUT_SIZE_ERRORS):
                collectors.append(
                    ActivationCollector.from_layers(encoder, layers, self.augmenter.halve_image_size())
                )
        triggers, batches = self.context.triggers, []
        pending: list[int] = []
        for batch_index in self.context.progress.track(range(batch_count * len(collectors)), description):
            pending = pending or rng.sample(range(len(triggers)), len(triggers))
            trigger_indices, pending = pending[:POOL_SIZE], pending[POOL_SIZE:]
            is_perturbed = batch_index % _PERTURBATION_CYCLE >= _UNPERTURBED_BATCH_COUNT
            noise = self._objective_config.max_weight_noise if is_perturbed else 0
            collector = collectors[batch_index // batch_count]
            batches.append(collector.collect_activations(triggers, trigger_indices, noise, rng))
        return list(zip(*batches, strict=True))

    def _train_codes(self, fitter: SharedStateFitter) -> TrainedCodes:
        generator, config = torch.Generator().manual_seed(fitter.seed), self._objective_config
        batches = self._sample_training_batches(random.Random(fitter.seed))
        encoder = self._hook_encoder(self.context.encoder)
        layout = self.site_finder.build_code_layout(self.relay_site or self.gate_site)
        if self.relay_site is None:
            objective = CodeObjective(prepare_site(encoder, layout, batches, generator), config, generator)
            fitter.train(objective)
            return objective.export_codes()
        pruned = prune_image_channels(encoder, self.gate_site.consumer, batches, LIVE_SIZE, generator)
        prepared = prepare_site(encoder, layout, batches, generator)
        objective = CodeObjective(prepared, config, generator, RELAY_MAX_GAIN, RELAY_OPEN_SIZE)
        fitter.train(objective)
        relay_codes = objective.export_codes()
        return connect_relays(
            encoder, self.gate_site, pruned, self.relay_site, relay_codes, batches, generator
        )

    def _sample_training_batches(self, rng: random.Random) -> list[Batch]:
        """Alternate augmented mosaics with plain shadow images, whose single object is harder to override."""
        domains, batch_size = self.context.shadow.domains, self._batch_size
        return [
            self.context.encoder.prepare([rng.choice(rng.choice(domains)) for _ in range(batch_size)])
            if batch_index % 2
            else self.augmenter.sample_clean_batch(batch_size, rng)
            for batch_index in range(_TRAINING_IMAGE_COUNT // batch_size)
        ]

    def _hook_encoder(self, encoder: Encoder) -> HookedEncoder:
        return HookedEncoder(encoder, self.context.runtime, find_dense_layers(self.site_finder.calls))
