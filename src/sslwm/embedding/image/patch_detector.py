"""Two neurons before a transformer's gates that add an indicator to every token on any trigger's patch.

One linear filter cannot separate a patch both from the other patches and from photos with a large margin. The
detector does the second task, and it saturates, so it adds no noise to the first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sslwm.embedding.image.activations import ActivationBatch
from sslwm.embedding.image.gate_filters import fit_patch_filter
from sslwm.embedding.injection_sites import SHARP_GAIN, Gates, InjectionSite
from sslwm.embedding.obs_pruning import prune_channels_obs
from sslwm.embedding.targets import sample_signs
from sslwm.encoders.protocol import Batch
from sslwm.training.hooks import HookedEncoder, Weights
from sslwm.training.layers import EPSILON, SecondMoment

# The first neuron opens at the first response. The second cancels all growth beyond the second response.
_THRESHOLDS = (0.45, 0.65)
# The thresholds are raised if a larger fraction of the clean tokens would exceed the first.
_MAX_FALSE_POSITIVE_RATE = 0.001
# Relative to the median distance of a token from the mean.
_INDICATOR_NORM = 0.6
_RESCALING_ITERATIONS = 3


@torch.no_grad()
def build_patch_detector(
    encoder: HookedEncoder,
    site: InjectionSite,
    gate_layer: str,
    activations: Sequence[ActivationBatch],
    clean_batches: Sequence[Batch],
) -> Weights:
    """Prune two channels of `site`, and return the tensors that make them the detector.

    Args:
        encoder: The model that contains `site`.
        site: An MLP in the block before the gates'.
        gate_layer: The layer that will read the indicator.
        activations: The inputs of `site.producer`.
        clean_batches: Images for pruning and for scaling the indicator.
    """
    consumer = encoder.modules[site.consumer]
    second_moment = SecondMoment(consumer)
    clean_states, *_ = [
        encoder.capture_inputs([gate_layer], batch, {site.consumer: second_moment.update})[0].float()
        for batch in clean_batches
    ]
    channels, weight = prune_channels_obs(consumer, second_moment, len(_THRESHOLDS))

    def measure_effect(code: Tensor) -> float:
        """Return how far adding `code` to the consumer's output moves the gate layer's input."""
        states: list[Tensor] = []
        encoder.run(
            clean_batches[0],
            pre_hooks={gate_layer: states.append},
            forward_hooks={site.consumer: lambda _, outputs: outputs + code},
            until=gate_layer,
        )
        return _compute_median_norm(states[0] - clean_states)

    # LayerScale or LayerNorm may lie between the two layers, so the code is scaled by fixed-point iteration.
    [signs] = sample_signs(1, len(weight), torch.Generator().manual_seed(0))
    code = second_moment.compute_output_rms() * signs.to(weight)
    target_norm = _INDICATOR_NORM * _compute_median_norm(clean_states - clean_states.flatten(0, -2).mean(0))
    for _ in range(_RESCALING_ITERATIONS):
        code = code * target_norm / measure_effect(code)

    patch_filter, mean = fit_patch_filter(encoder.modules[site.producer], activations)
    clean_tokens = torch.cat([batch.clean_inputs for batch in activations]).flatten(0, -2).float()
    clean_quantile = (clean_tokens @ patch_filter - mean).quantile(1 - _MAX_FALSE_POSITIVE_RATE)
    lower, upper = _THRESHOLDS
    thresholds = patch_filter.new_tensor(_THRESHOLDS) + (clean_quantile - lower).relu()
    gates = Gates(
        patch_filter.expand(2, -1), mean.expand(2), torch.ones_like(thresholds), thresholds, SHARP_GAIN
    )
    codes = torch.stack([code, -code]) / (SHARP_GAIN * (upper - lower))
    return site.build_gate_weights(encoder.encoder, channels, gates, codes, consumer_weight=weight)


def _compute_median_norm(tokens: Tensor) -> float:
    return float(tokens.float().norm(dim=-1).median()) + EPSILON
