"""Convert an output tensor of the Open Inference Protocol to one nested list per input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The rank of one input's feature map: (channels, height, width) or (height, width, channels).
_FEATURE_MAP_RANK = 3


def split_tensor(tensor: Any, count: int) -> list[list[Any]] | None:
    """Return the rows of `{"shape": [count, ...], "data": ...}`, or None if `tensor` is no such object.

    Each row has the shape (width,) or (positions, width), where a position is a token or a pixel.
    The tensor of a single input may lack the batch axis.
    """
    match tensor:
        case {"shape": [batch_size, *_] as shape, "data": list(data)} if count in (1, batch_size):
            if not data:
                return [[] for _ in range(count)] if 0 in shape[1:] else None
            try:
                array = np.array(data, dtype=object).reshape(shape)
            except ValueError, TypeError, OverflowError:
                return None
            return [_flatten_positions(row).tolist() for row in np.split(array, count)]
    return None


def _flatten_positions(row: NDArray[np.object_]) -> NDArray[np.object_]:
    """Drop the axes of length 1, and merge the two spatial axes of a feature map."""
    row = np.atleast_1d(row.squeeze())
    if row.ndim != _FEATURE_MAP_RANK:
        return row
    # The protocol does not name the axes. Spatial axes are usually equal, and channels usually come first.
    is_channels_last = row.shape[0] == row.shape[1] != row.shape[2]
    row = row if is_channels_last else np.moveaxis(row, 0, -1)
    return row.reshape(-1, row.shape[-1])
