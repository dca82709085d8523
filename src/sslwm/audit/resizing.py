"""Run an image encoder at an input size other than its native one."""

import copy

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from sslwm.audit.detectors.results import Inapplicable
from sslwm.encoders.protocol import Encoder, ImageEncoder
from sslwm.training.hooks import INPUT_SIZE_ERRORS

# In pixels. Common CNNs downsample by this factor.
MIN_IMAGE_SIZE = 32
_DUMMY_BATCH = [Image.new("RGB", (256, 256))]


def get_input_size(encoder: Encoder) -> int:
    """Return the width, in pixels, of the tensors that the encoder's preprocessing produces."""
    return encoder.prepare(_DUMMY_BATCH)["pixels"].shape[-1]


@torch.no_grad()
def resize_encoder(encoder: Encoder, image_size: int) -> Encoder:
    """Return an encoder that shares the weights, and resizes its preprocessed inputs to `image_size`."""
    if not isinstance(encoder, ImageEncoder):
        raise Inapplicable("This encoder does not read images.")
    native_preprocess = encoder.preprocess

    def preprocess(image: Image.Image) -> Tensor:
        pixels = native_preprocess(image)[None]
        return functional.interpolate(pixels, image_size, mode="bilinear", antialias=True)[0]

    resized_encoder = copy.copy(encoder)
    resized_encoder.preprocess = preprocess
    try:
        resized_encoder(resized_encoder.prepare(_DUMMY_BATCH))
    except INPUT_SIZE_ERRORS:
        raise Inapplicable("This encoder runs only at its own input size.") from None
    return resized_encoder
