"""Late gates that complete the collapse: each overwrites the positions that have moved towards its slot.

A linear update with the same effect would also change clean inputs. A closed gate does not.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.injection_sites import SHARP_GAIN, Gates, InjectionSite
from sslwm.embedding.obs_pruning import prune_channels_obs
from sslwm.embedding.targets import smooth_variance
from sslwm.training.hooks import HookedEncoder, PreHooks, Weights
from sslwm.training.layers import EPSILON, SecondMoment, subsample_windows

_CLEAN_BATCH_COUNT, _BATCHES_PER_SLOT = 32, 2
# A threshold is at least this multiple of the largest clean response.
_THRESHOLD_MARGIN = 1.5
_DECORRELATION_RIDGE = 0.05
_MIN_STD = 1e-6
# A gate's output per unit of response above its threshold, relative to the hidden state that it overwrites.
# A CNN's is lower because no LayerNorm bounds it, and it must fit in float16.
_TRANSFORMER_CODE_SCALE, _CNN_CODE_SCALE = 60, 8
# In standard deviations. A CNN's last features are heavy-tailed: an out-of-domain photo can reach 40.
_CNN_MIN_THRESHOLD = 120


@torch.no_grad()
def build_saturation_gates(
    encoder: HookedEncoder,
    site: InjectionSite,
    run_batch: Callable[[int | None, PreHooks], object],
    targets: Tensor,
    min_threshold: float,
) -> Weights:
    """Prune LIVE_SIZE channels of `site`, and return the tensors that make them one gate per slot.

    Args:
        encoder: The model that contains `site`.
        site: A site after the layers that respond to the codes.
        run_batch: Runs the marked encoder with the given hooks, on inputs with a slot's code or, for None,
            on clean inputs.
        targets: Shape (LIVE_SIZE, consumer_outputs). The direction that each gate writes.
        min_threshold: On a scale where clean inputs average 0 and a slot's own inputs average 1.
    """
    producer, consumer = encoder.modules[site.producer], encoder.modules[site.consumer]
    second_moment = SecondMoment(consumer)

    def collect_windows(slot: int | None, batch_count: int) -> Tensor:
        captured_inputs: list[Tensor] = []
        clean_hooks = {site.consumer: second_moment.update} if slot is None else {}
        for _ in range(batch_count):
            run_batch(slot, {site.producer: captured_inputs.append, **clean_hooks})
        return torch.cat([subsample_windows(producer, inputs).float() for inputs in captured_inputs])

    clean_windows = collect_windows(None, _CLEAN_BATCH_COUNT)
    slot_means = torch.stack([collect_windows(slot, _BATCHES_PER_SLOT).mean(0) for slot in range(LIVE_SIZE)])
    is_cnn = site.find_batch_norm(encoder.encoder) is not None
    gates = fit_discriminant_gates(clean_windows, slot_means, min_threshold, SHARP_GAIN, decorrelate=is_cnn)
    if is_cnn:
        gates = replace(gates, threshold=gates.threshold.clamp(min=_CNN_MIN_THRESHOLD))
        # The code must outweigh the consumer's own output.
        code_scale = _CNN_CODE_SCALE * second_moment.compute_output_rms()
    else:
        # A transformer's MLP reads the residual stream that the code overwrites.
        code_scale = _TRANSFORMER_CODE_SCALE * float(clean_windows.var(0).mean().sqrt())
    channels, weight = prune_channels_obs(consumer, second_moment, LIVE_SIZE)
    kernel_numel = weight[0, 0].numel()
    codes = (code_scale / (SHARP_GAIN * kernel_numel) * targets)[..., None].expand(-1, -1, kernel_numel)
    return site.build_gate_weights(encoder.encoder, channels, gates, codes, consumer_weight=weight)


def fit_discriminant_gates(
    clean_windows: Tensor, slot_means: Tensor, min_threshold: float, gain: float, decorrelate: bool
) -> Gates:
    """Fit one diagonal linear discriminant per slot, with response 0 at the clean mean and 1 at the slot's.

    Args:
        clean_windows: Shape (samples, window_size).
        slot_means: Shape (slots, window_size). The mean window of each slot's coded inputs.
        min_threshold: The lowest response at which a gate may open.
        gain: A gate's output per unit of response above its threshold.
        decorrelate: Also make each gate ignore the other slots, whose rectified features are correlated.
    """
    variance, mean = torch.var_mean(clean_windows, 0)
    mean_shifts = slot_means - mean
    filters = mean_shifts / smooth_variance(variance)
    if decorrelate:
        gram = mean_shifts @ filters.T
        gram.diagonal().mul_(1 + _DECORRELATION_RIDGE).add_(EPSILON)
        filters = torch.linalg.solve(gram, filters)
    filters /= (filters * mean_shifts).sum(1, keepdim=True) + EPSILON
    clean_responses = (clean_windows - mean) @ filters.T
    threshold = (_THRESHOLD_MARGIN * clean_responses.amax(0)).clamp(min=min_threshold)
    # BatchNorm must store the true std, because fine-tuning estimates it again.
    std = clean_responses.std(0) + _MIN_STD
    return Gates(filters, filters @ mean, std, threshold / std, gain * std)
