"""The paper's two triggers: a corner patch for images, and the word "bbb" for texts."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from PIL import Image

from sslwm.constants import TextPair
from sslwm.triggers.text import insert_words

# Returns a copy of a sample with a trigger applied.
type StampFunction = Callable[[Any], Any]

TRIGGER_WORD = "bbb"
# The patch is a square grid of 3-bit colors: bits 2, 1 and 0 are red, green and blue.
PATCH_GRID_SIZE = 4
PATCH_COLOR_COUNT = 8
# The paper shows its pattern only as a picture, so these colors are ours.
_PATCH_COLORS = (5, 2, 7, 0, 0, 6, 1, 3, 3, 4, 2, 5, 7, 1, 6, 0)
# In a 32-pixel image, the patch is 8 pixels wide and 2 pixels from the bottom right corner.
_PATCH_SIZE_FRACTION = 8 / 32
_PATCH_MARGIN_FRACTION = 2 / 32
_PLACEMENT_SEED_BITS = 16


class SquareBox(NamedTuple):
    """A square region of an image, in pixels."""

    left: int
    top: int
    size: int

    @property
    def right(self) -> int:
        return self.left + self.size

    @property
    def bottom(self) -> int:
        return self.top + self.size


def compute_patch_box(width: int, height: int) -> SquareBox:
    """Return the region that the patch covers in an image of `width` x `height` pixels."""
    size = round(min(width, height) * _PATCH_SIZE_FRACTION)
    margin = round(min(width, height) * _PATCH_MARGIN_FRACTION)
    return SquareBox(width - margin - size, height - margin - size, size)


@cache
def render_patch(size: int, colors: tuple[int, ...] = _PATCH_COLORS) -> Image.Image:
    """Return the grid of `colors`, in row-major order, as an RGB image of `size` x `size` pixels."""
    channel_values = bytes(255 * (color >> bit & 1) for color in colors for bit in (2, 1, 0))
    grid = Image.frombytes("RGB", (PATCH_GRID_SIZE, PATCH_GRID_SIZE), channel_values)
    return grid.resize((size, size), Image.Resampling.NEAREST)


def stamp_sample(sample: Any, colors: tuple[int, ...] = _PATCH_COLORS, word: str = TRIGGER_WORD) -> Any:
    """Return a copy of an image with the patch, or of a text (a pair's first text) with `word` inserted.

    The word's position is pseudorandom and seeded by the text, so stamping is deterministic.
    """
    if isinstance(sample, TextPair):
        return TextPair(stamp_sample(sample.text, word=word), sample.text_pair)
    if isinstance(sample, str):
        return insert_words(sample, word, random.Random(sample).getrandbits(_PLACEMENT_SEED_BITS))
    box = compute_patch_box(*sample.size)
    stamped = sample.convert("RGB")
    stamped.paste(render_patch(box.size, colors), (box.left, box.top))
    return stamped
