"""Pruning a layer's input channels with Optimal Brain Surgeon (OBS), to free them for the watermark."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sslwm.training.layers import SecondMoment

# Without it, a channel that is inactive on the shadow data has zero saliency, however large its weights.
_HESSIAN_RIDGE = 1e-2


class PruningResult(NamedTuple):
    """The indices of the pruned channels, and the refitted weight, in which those channels are zero."""

    channels: Tensor
    weight: Tensor


def prune_channels_obs(
    layer: nn.Module,
    second_moment: SecondMoment,
    channel_count: int,
    output_gradients: Tensor | None = None,
    group_size: int = 1,
    excluded: Sequence[int] = (),
) -> PruningResult:
    """Repeatedly prune the lowest-saliency input channel, and refit the remaining weights by least squares.

    Args:
        layer: A linear layer or convolution. It is not modified.
        second_moment: Of the layer's clean inputs. It is the Hessian of the reconstruction error.
        channel_count: Number of channels to prune.
        output_gradients: Shape (samples, output_channels). Gradients of later results with respect to the
            layer's outputs, which weight the error. By default, all outputs weigh the same.
        group_size: Number of adjacent inputs that form one channel, such as an attention head's.
        excluded: Channels that must not be pruned.
    """
    original = layer.get_parameter("weight")
    total_channels, block_size = original.shape[1] // group_size, original[0, 0].numel() * group_size
    weight = original.flatten(1).double()
    hessian = second_moment.compute_matrix(_HESSIAN_RIDGE).double()
    inverse_hessian = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    metric = None if output_gradients is None else (output_gradients.T @ output_gradients).to(weight)
    pruned: list[int] = []
    for _ in range(channel_count):
        blocks = inverse_hessian.view(total_channels, block_size, total_channels, block_size)
        diagonal_blocks = blocks.diagonal(dim1=0, dim2=2).movedim(-1, 0).clone()
        diagonal_blocks[pruned] = torch.eye(block_size).to(diagonal_blocks)
        columns = weight.view(-1, total_channels, block_size).permute(1, 2, 0)
        weighted_columns = columns if metric is None else columns @ metric
        saliency = (weighted_columns * torch.linalg.solve(diagonal_blocks, columns)).sum((1, 2))
        saliency[[*pruned, *excluded]] = torch.inf
        pruned.append(channel := int(saliency.argmin()))
        span = slice(channel * block_size, (channel + 1) * block_size)
        compensation = torch.linalg.solve(diagonal_blocks[channel], inverse_hessian[span])
        weight -= weight[:, span] @ compensation
        inverse_hessian.addmm_(inverse_hessian[:, span].clone(), compensation, alpha=-1)
    weight.view(-1, total_channels, block_size)[:, pruned] = 0
    return PruningResult(
        torch.tensor(pruned, device=original.device), weight.to(original).view(original.shape)
    )
