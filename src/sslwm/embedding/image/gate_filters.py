"""Fitting one linear filter for every trigger of both pools, which responds to that trigger's patch only.

All triggers are treated alike, so this never depends on a live set. A response is 1 on the trigger's mean
patch. It is 0 on the mean clean window or, after a patch detector, on the mean patch of all triggers.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from sslwm.embedding.image.activations import ActivationBatch
from sslwm.embedding.shared_state import TensorRecord
from sslwm.training.layers import (
    EPSILON,
    add_ridge,
    apply_filters,
    count_positions,
    flatten_positions,
    gather_windows,
)
from sslwm.training.loop import LoopConfig, run_training_loop

# Clean windows taken from each activation batch, at random or as hard negatives.
_WINDOWS_PER_BATCH = 160
# Every third patch window is enough for a covariance matrix.
_COVARIANCE_STRIDE = 3
_COVARIANCE_CHUNK_SIZE = 2048
_PATCH_FILTER_RIDGE = 0.03
# A response at which the loss is zero.
_MASKED_RESPONSE = -9
_SEED_BITS = 62


@dataclass(frozen=True)
class GateConfig:
    """Hyperparameters of the filters: Fisher's discriminant, refined by Adam on a soft hinge loss.

    Attributes:
        batch_count: Activation batches to collect at each image size. Each holds half of the triggers.
        ridge: Regularizes the discriminant's scatter matrix.
        boundary: Training pushes a trigger's patches above this response, and all other windows below it.
        threshold: The lowest response at which a gate may open.
        decoy_weight: The loss weight of responding to another trigger. Missing a patch has weight 1.
        clean_weight: The loss weight of responding to a clean window.
        margin: The hinge's distance from `boundary`.
        temperature: The hinge's softness.
        threshold_margin: A threshold is at least this multiple of the largest clean response.
        centering: How much of the patches' common mean is ignored. More rejects decoys better, photos worse.
        undetected_offset: How far below 0 a window responds if the patch detector did not fire on it. It is
            not trained, because training would trade it away.
        mining_rounds: How often the best patch windows and the hard negatives are selected.
        steps_per_round: Optimizer steps after each selection.
        batch_size: Windows of each kind per step.
        learning_rate: Relative to the initial filters' root mean square.
        decay_fraction: Final fraction of the steps over which the learning rate falls to zero.
        anchor_weight: The weight of the L2 penalty towards the initial filters.
        spike_fraction: Fraction of a negative's channels that get a random spike. Unseen images, such as
            faces, activate channels that the shadow data does not.
        spike_scale: The largest spike, relative to a typical input's clean maximum.
        max_negative_scale: Negatives are multiplied by a random factor from 1 up to this.
    """

    batch_count: int
    ridge: float
    boundary: float
    threshold: float
    decoy_weight: float
    clean_weight: float
    margin: float = 0.2
    temperature: float = 0.08
    threshold_margin: float = 1.1
    centering: float = 0.4
    undetected_offset: float = 2.0
    mining_rounds: int = 2
    steps_per_round: int = 80
    batch_size: int = 512
    learning_rate: float = 0.02
    decay_fraction: float = 0.5
    anchor_weight: float = 3.0
    spike_fraction: float = 0.02
    spike_scale: float = 1.5
    max_negative_scale: float = 1.3


class GateFilters(TensorRecord, frozen=True):
    """One layer's filters. The other fields have one entry per trigger.

    Attributes:
        filters: Shape (triggers, window_size).
        mean: The filter's output that counts as a response of 0.
        std: The standard deviation of its clean responses.
        threshold: The response above which its gate opens.
    """

    filters: Tensor
    mean: Tensor
    std: Tensor
    threshold: Tensor


@dataclass(frozen=True)
class _TrainingData:
    """All activation batches of `layer`, concatenated. `origin` is the window whose response is 0."""

    layer: nn.Module
    clean_inputs: list[Tensor]
    clean_windows: Tensor
    patch_windows: Tensor
    trigger_indices: Tensor
    origin: Tensor

    def select_best_windows(self, filters: Tensor) -> Tensor:
        """Return (patches, window_size): each patch's window with the highest response of its own filter."""
        windows = self.patch_windows
        positions = (windows @ filters.to(windows)[self.trigger_indices, :, None])[..., 0].argmax(1)
        return windows[torch.arange(len(windows), device=positions.device), positions]

    def mine_hard_negatives(self, filters: Tensor) -> Tensor:
        """Return each batch's clean windows with the highest response of any filter."""
        negatives = []
        for inputs in self.clean_inputs:
            responses = _apply_at_all_positions(self.layer, inputs, filters) - filters @ self.origin
            order = responses.amax(1).argsort(descending=True)
            negatives.append(gather_windows(self.layer, inputs, order[:_WINDOWS_PER_BATCH]))
        return torch.cat(negatives)


@torch.no_grad()
def fit_gate_filters(
    layer: nn.Module,
    batches: Sequence[ActivationBatch],
    config: GateConfig,
    has_patch_detector: bool,
    rng: random.Random,
) -> GateFilters:
    """Fit the filters to `batches` of `layer`'s inputs, which an earlier patch detector may have marked."""
    generator = torch.Generator().manual_seed(rng.getrandbits(_SEED_BITS))
    patch_windows = torch.cat([batch.patch_windows for batch in batches])
    clean_windows = _sample_clean_windows(layer, batches)
    scatter = _compute_covariance(patch_windows.flatten(0, 1)[::_COVARIANCE_STRIDE])
    if has_patch_detector:
        origin = patch_windows.mean((0, 1), dtype=torch.float32)
        common_filter = config.undetected_offset * fit_patch_filter(layer, batches)[0]
    else:
        origin, common_filter = clean_windows.mean(0, dtype=torch.float32), torch.zeros_like(scatter[0])
        scatter += _compute_covariance(clean_windows)
    data = _TrainingData(
        layer,
        [batch.clean_inputs for batch in batches],
        clean_windows,
        patch_windows,
        torch.cat([batch.trigger_indices for batch in batches]),
        origin,
    )
    initial_filters = _fit_discriminants(data, scatter, config)
    common_parameter = nn.Parameter(common_filter, requires_grad=not has_patch_detector)
    filters = _refine_filters(data, initial_filters, common_parameter, config, generator)

    mean = filters @ origin
    batch_maxima = [_apply_at_all_positions(layer, inputs, filters).amax(0) for inputs in data.clean_inputs]
    max_clean_response = torch.stack(batch_maxima).amax(0) - mean
    return GateFilters(
        filters=filters,
        mean=mean,
        std=(clean_windows @ filters.to(clean_windows).T).float().std(0),
        threshold=(config.threshold_margin * max_clean_response).clamp(min=config.threshold),
    )


def fit_patch_filter(layer: nn.Module, batches: Sequence[ActivationBatch]) -> tuple[Tensor, Tensor]:
    """Return Fisher's discriminant of all patches against clean windows, and its mean clean output.

    The filter has shape (window_size,), and its mean output on patches is 1 higher.
    """
    patch_windows = torch.cat([batch.patch_windows for batch in batches]).flatten(0, 1)
    clean_windows = _sample_clean_windows(layer, batches)
    clean_mean = clean_windows.mean(0, dtype=torch.float32)
    mean_shift = patch_windows.mean(0, dtype=torch.float32) - clean_mean
    scatter = _compute_covariance(patch_windows[::_COVARIANCE_STRIDE]) + _compute_covariance(clean_windows)
    cholesky = torch.linalg.cholesky(add_ridge(scatter, _PATCH_FILTER_RIDGE))
    patch_filter = torch.cholesky_solve(mean_shift[:, None], cholesky)[:, 0]
    patch_filter /= (patch_filter @ mean_shift).clamp(min=EPSILON)
    return patch_filter, patch_filter @ clean_mean


def _fit_discriminants(data: _TrainingData, scatter: Tensor, config: GateConfig) -> Tensor:
    """Return Fisher's discriminants, fitted to each patch's mean window and then to its best window."""
    cholesky = torch.linalg.cholesky(add_ridge(scatter, config.ridge))
    patch_counts = data.trigger_indices.bincount()[:, None]

    def solve_filters(windows: Tensor) -> Tensor:
        sums = data.origin.new_zeros(len(patch_counts), len(data.origin))
        means = sums.index_add_(0, data.trigger_indices, windows.float()) / patch_counts - data.origin
        filters = torch.cholesky_solve((means - config.centering * means.mean(0)).T, cholesky).T
        return (filters / (filters * means).sum(1, keepdim=True).clamp(min=EPSILON)).contiguous()

    return solve_filters(data.select_best_windows(solve_filters(data.patch_windows.mean(1))))


def _refine_filters(
    data: _TrainingData,
    initial_filters: Tensor,
    common_filter: nn.Parameter,
    config: GateConfig,
    generator: torch.Generator,
) -> Tensor:
    """Train per-trigger filters plus `common_filter` against decoys and hard negatives. Return their sum."""
    trigger_filters = nn.Parameter(initial_filters.clone())
    mean_square = initial_filters.square().mean()
    kernel_numel = data.layer.get_parameter("weight")[0, 0].numel()
    max_spike = config.spike_scale * float(data.clean_windows.amax(0).median())
    best_windows = hard_negatives = torch.empty(0)

    def compute_losses(step: int) -> Iterator[Tensor]:
        nonlocal best_windows, hard_negatives
        filters = trigger_filters + common_filter
        if step % config.steps_per_round == 0:
            best_windows = data.select_best_windows(filters.detach())
            hard_negatives = data.mine_hard_negatives(filters.detach())
        patch_indices, positions, negative_indices = (
            torch.randint(count, (config.batch_size,), generator=generator)
            for count in (*data.patch_windows.shape[:2], len(hard_negatives))
        )
        negatives = _augment_negatives(
            hard_negatives[negative_indices], kernel_numel, max_spike, config, generator
        )
        windows = torch.cat(
            [best_windows[patch_indices], data.patch_windows[patch_indices, positions], negatives]
        )
        responses = (windows @ filters.to(windows).T).float() - filters @ data.origin
        loss = _compute_hinge_loss(responses - config.boundary, data.trigger_indices[patch_indices], config)
        yield loss + config.anchor_weight * (trigger_filters - initial_filters).square().mean() / mean_square

    learning_rate = config.learning_rate * float(mean_square.sqrt())
    run_training_loop(
        torch.optim.Adam([trigger_filters, common_filter], learning_rate, fused=True),
        compute_losses,
        LoopConfig(config.mining_rounds * config.steps_per_round, decay_fraction=config.decay_fraction),
    )
    return trigger_filters + common_filter


def _compute_hinge_loss(scores: Tensor, trigger_indices: Tensor, config: GateConfig) -> Tensor:
    """`scores` (3 * batch, triggers) has the patches' best windows, their random windows, and negatives."""
    batch_size = len(trigger_indices)
    patch_scores, clean_scores = scores[: 2 * batch_size].unflatten(0, (2, -1)), scores[2 * batch_size :]
    is_own_trigger = functional.one_hot(trigger_indices, scores.shape[1]).bool()
    miss_loss, decoy_loss, clean_loss = (
        functional.softplus(violation / config.temperature).sum()
        for violation in (
            config.margin - patch_scores[0, is_own_trigger],
            patch_scores.masked_fill(is_own_trigger, _MASKED_RESPONSE),
            config.margin + clean_scores,
        )
    )
    return (miss_loss + config.decoy_weight * decoy_loss + config.clean_weight * clean_loss) / batch_size


def _augment_negatives(
    windows: Tensor, kernel_numel: int, max_spike: float, config: GateConfig, generator: torch.Generator
) -> Tensor:
    """Amplify each window by a random factor, and add spikes to random channels."""

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(len(windows), *shape, generator=generator).to(windows)

    has_spike = sample_uniform(windows.shape[1] // kernel_numel, 1) < config.spike_fraction
    spikes = has_spike * (max_spike * sample_uniform(1, kernel_numel))
    return windows * (1 + (config.max_negative_scale - 1) * sample_uniform(1)) + spikes.flatten(1)


def _apply_at_all_positions(layer: nn.Module, inputs: Tensor, filters: Tensor) -> Tensor:
    """Return the filters' outputs with shape (batch * positions, filters)."""
    return flatten_positions(layer, apply_filters(layer, inputs, filters.to(inputs))).flatten(0, 1).float()


def _sample_clean_windows(layer: nn.Module, batches: Sequence[ActivationBatch]) -> Tensor:
    generator, windows = torch.Generator().manual_seed(0), []
    for batch in batches:
        inputs = batch.clean_inputs
        order = torch.randperm(len(inputs) * count_positions(layer, inputs), generator=generator)
        windows.append(gather_windows(layer, inputs, order[:_WINDOWS_PER_BATCH]))
    return torch.cat(windows)


def _compute_covariance(windows: Tensor) -> Tensor:
    """Computed in float32: with a large common mean, bfloat16 rounding would outweigh the ridge."""
    mean = windows.mean(0, dtype=torch.float32)
    centered_chunks = (chunk - mean for chunk in windows.split(_COVARIANCE_CHUNK_SIZE))
    return sum((chunk.T @ chunk for chunk in centered_chunks), torch.zeros(())) / len(windows)
