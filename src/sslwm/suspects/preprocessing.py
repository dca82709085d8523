"""Convert images to the tensors that a model without its own preprocessing takes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import BaseModel

from sslwm.suspects.options import Layout

MAX_PIXEL_VALUE = 255
# The PIL mode for each supported number of channels.
IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImagePreprocessor(BaseModel, frozen=True):
    """Resize, scale to [0, 1] and normalize. `mean` and `std` have one value for each channel.

    `size` is the side of a square, to which the centre is cropped, or (height, width). For the latter the
    whole image is stretched, since a narrow crop would cut off the triggers.
    """

    size: int | tuple[int, int]
    layout: Layout
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def preprocess(self, images: Sequence[Image.Image]) -> NDArray[np.float64]:
        """Return a batch of shape (N, C, H, W) for layout "chw", or (N, H, W, C) for "hwc"."""
        pixels = np.array([np.atleast_3d(np.asarray(self._resize_image(image))) for image in images])
        batch: NDArray[np.float64] = (pixels / MAX_PIXEL_VALUE - np.array(self.mean)) / np.array(self.std)
        return batch.transpose(0, 3, 1, 2) if self.layout == "chw" else batch

    def _resize_image(self, image: Image.Image) -> Image.Image:
        converted = image.convert(IMAGE_MODES[len(self.mean)])
        if isinstance(self.size, int):
            return ImageOps.fit(converted, (self.size, self.size))
        height, width = self.size
        return converted.resize((width, height))
