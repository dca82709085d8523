"""Image triggers: a 4x4 grid of saturated colors, smoothly interpolated, a quarter of the short side.

Without sharp edges, a patch looks the same on a photo as on an upscaled thumbnail. All arithmetic is in
integers, so every machine renders identical pixels.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from sslwm.constants import POOL_SIZE, PoolName
from sslwm.prng import HmacPrng

# Cells along each side of a patch.
GRID_SIZE = 4
# The patch's side, as a fraction of the image's short side.
PATCH_SIZE_FRACTION = 1 / 4
# The corners of the RGB cube. A color's bits at these positions switch red, green and blue fully on.
_COLOR_COUNT = 8
_CHANNEL_BITS = (2, 1, 0)
# The fixed-point representation of an interpolation weight of 1.
_WEIGHT_SCALE = 256
# Offsets are in 128ths of the image's central square. They keep both patches off the image's center and
# inside an 87.5% center crop.
_OFFSET_SCALE = 128
_TOP_LEFT_OFFSET = 12
_BOTTOM_RIGHT_OFFSET = 76
# Each coordinate is increased by a jitter in [0, _JITTER_RANGE), in the same unit.
_JITTER_RANGE = 12
# JPEG's chroma subsampling keeps one color per 2x2 pixels, so patches start at even coordinates.
_PIXEL_ALIGNMENT = 2


@dataclass(frozen=True)
class Patch:
    """`colors` has GRID_SIZE**2 values in [0, 8), in row-major order, with red as the high bit."""

    colors: tuple[int, ...]

    def render(self, width: int, height: int) -> Image.Image:
        """Return the patch as an RGB image of `width` x `height` pixels."""
        cells = np.reshape(self.colors, (GRID_SIZE, GRID_SIZE))
        cell_channels = cells >> np.reshape(_CHANNEL_BITS, (-1, 1, 1)) & 1
        channels = (
            _compute_interpolation_weights(height) @ cell_channels @ _compute_interpolation_weights(width).T
        )
        return Image.fromarray((np.moveaxis(channels, 0, -1) * 255 // _WEIGHT_SCALE**2).astype(np.uint8))

    def stamp(self, image: Image.Image, placement_seed: int) -> Image.Image:
        """Return an RGB copy of `image` with the patch at the top left and, mirrored, at the bottom right.

        `placement_seed` jitters both positions, so that no single alignment decides the result. The corners
        are fixed, since a marked CNN's output depends on them. More patches would occlude so much that decoys
        too would change most predictions. The mirrored patch survives a suspect's horizontal flip.
        """
        stamped = image.convert("RGB")
        short_side = min(image.size)
        patch_size = max(GRID_SIZE, round(short_side * PATCH_SIZE_FRACTION))
        patch = self.render(patch_size, patch_size)
        for offset, pixels in ((_TOP_LEFT_OFFSET, patch), (_BOTTOM_RIGHT_OFFSET, ImageOps.mirror(patch))):
            coordinates = []
            for length in image.size:
                placement_seed, jitter = divmod(placement_seed, _JITTER_RANGE)
                coordinate = (length - short_side) // 2 + (offset + jitter) * short_side // _OFFSET_SCALE
                coordinates.append(coordinate - coordinate % _PIXEL_ALIGNMENT)
            left, top = coordinates
            stamped.paste(pixels, (left, top))
        return stamped


def derive_patches(seed: bytes, pool: PoolName) -> list[Patch]:
    """Return the POOL_SIZE patches of `pool`."""
    return [_sample_patch(HmacPrng(seed, f"{pool}/{trigger_index}")) for trigger_index in range(POOL_SIZE)]


def _sample_patch(prng: HmacPrng) -> Patch:
    """Sample a patch whose adjacent cells differ, since uniform regions also occur in natural images."""
    colors: list[int] = []
    for cell_index in range(GRID_SIZE**2):
        color_above = colors[-GRID_SIZE] if cell_index >= GRID_SIZE else None
        color_left = colors[-1] if cell_index % GRID_SIZE else None
        allowed_colors = [color for color in range(_COLOR_COUNT) if color not in (color_above, color_left)]
        colors.append(allowed_colors[prng.next_int(len(allowed_colors))])
    return Patch(tuple(colors))


def _compute_interpolation_weights(pixel_count: int) -> NDArray[np.int64]:
    """Return each cell's smoothstep weight along one axis: (pixel_count, GRID_SIZE), in [0, _WEIGHT_SCALE].

    The pixel at a cell's center has that cell's pure color, so a small patch keeps its full contrast.
    """
    # In units of 1 / (2 * GRID_SIZE) pixel, in which all cell and pixel centers are integers.
    cell_centers = pixel_count * (2 * np.arange(GRID_SIZE) + 1)
    pixel_centers = np.clip(GRID_SIZE * (2 * np.arange(pixel_count) + 1), cell_centers[0], cell_centers[-1])
    distances = np.abs(pixel_centers[:, None] - cell_centers)
    transition_width = max(1, 2 * pixel_count - 2 * GRID_SIZE)
    proximity = np.clip(2 * pixel_count - GRID_SIZE - distances, 0, transition_width)
    weights: NDArray[np.int64] = (
        _WEIGHT_SCALE * proximity**2 * (3 * transition_width - 2 * proximity) // transition_width**3
    )
    return weights
