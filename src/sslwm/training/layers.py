"""One view of linear layers and convolutions: a matrix that multiplies an input window at each position.

A position is a token or a cell of a feature map. A window is the flattened receptive field at a position,
and a filter is a row of the flattened weight. Both have `window_size` entries.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Keeps divisions and matrix factorizations finite when a variance is zero.
EPSILON = 1e-12
# Statistics use about this many windows of each batch.
_WINDOWS_PER_BATCH = 1500


def apply_filters(layer: nn.Module, inputs: Tensor, filters: Tensor) -> Tensor:
    """Return `layer`'s output without bias, with `filters` (filter_count, window_size) as its weight."""
    if isinstance(layer, nn.Conv2d):
        weight = filters.view(len(filters), -1, *layer.kernel_size)
        return functional.conv2d(inputs, weight, None, layer.stride, layer.padding, layer.dilation)
    return functional.linear(inputs, filters)


def flatten_positions(layer: nn.Module, values: Tensor) -> Tensor:
    """Reshape `layer`'s inputs or outputs to (batch, positions, channels)."""
    return (values.movedim(1, -1) if isinstance(layer, nn.Conv2d) else values).flatten(1, -2)


def count_positions(layer: nn.Module, inputs: Tensor) -> int:
    """Return the number of positions at which `layer` is applied to one sample of `inputs`."""
    return _unfold_windows(layer, inputs).shape[1:3].numel()


def gather_windows(layer: nn.Module, inputs: Tensor, indices: Tensor) -> Tensor:
    """Return windows of shape (*indices.shape, window_size). `indices` are flat over (batch, row, column)."""
    windows = _unfold_windows(layer, inputs)
    return windows[torch.unravel_index(indices.to(inputs.device), windows.shape[:3])].flatten(indices.ndim)


def subsample_windows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return (window_count, window_size): every window of a small batch, or evenly spaced ones."""
    window_count = len(inputs) * count_positions(layer, inputs)
    # An odd stride does not keep landing on the same column of an even grid.
    stride = window_count // _WINDOWS_PER_BATCH | 1
    return gather_windows(layer, inputs, torch.arange(0, window_count, stride))


def add_ridge(matrix: Tensor, ridge: float) -> Tensor:
    """Add `ridge` times the mean diagonal entry to the diagonal of `matrix` in place, and return it."""
    matrix.diagonal().add_(ridge * matrix.diagonal().mean() + EPSILON)
    return matrix


def _unfold_windows(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Return a view of shape (batch, rows, columns, *window). A copy would cost more than the layer does."""
    if not isinstance(layer, nn.Conv2d):
        return inputs.flatten(1, -2)[:, None]
    row_padding, column_padding = layer.padding if isinstance(layer.padding, tuple) else (0, 0)
    view = functional.pad(inputs, (column_padding, column_padding, row_padding, row_padding))
    for axis, size, stride, dilation in zip(
        (2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        view = view.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return view.movedim(1, 3)


class SecondMoment:
    """The running mean of x x^T over the input windows x of `layer`."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        weight = layer.get_parameter("weight")
        self._sum = weight.new_zeros(weight[0].numel(), weight[0].numel())
        self._batch_count = 0

    def update(self, inputs: Tensor) -> None:
        """Add one batch of the layer's inputs. Every batch has the same weight."""
        windows = subsample_windows(self.layer, inputs).float()
        with torch.autocast(windows.device.type, enabled=False):
            self._sum.addmm_(windows.T, windows, alpha=1 / len(windows))
        self._batch_count += 1

    def compute_matrix(self, ridge: float) -> Tensor:
        """Return (window_size, window_size), regularized by `add_ridge` for directions without data."""
        return add_ridge(self._sum / self._batch_count, ridge)

    def compute_output_rms(self) -> float:
        """Return the median over output channels of the layer's root-mean-square output, without bias."""
        weight = self.layer.get_parameter("weight").detach().flatten(1)
        return float(((weight @ self.compute_matrix(0)) * weight).sum(1).median().sqrt())

    def compute_whitening_matrix(self, ridge: float) -> Tensor:
        """Return the inverse Cholesky factor W, for which W x has the identity as its second moment."""
        cholesky = torch.linalg.cholesky(self.compute_matrix(ridge))
        identity = torch.eye(len(cholesky), device=cholesky.device)
        inverse: Tensor = torch.linalg.solve_triangular(cholesky, identity, upper=False)
        return inverse.contiguous()
