"""A trigger with a fixed mask and trainable pixel values."""

import torch
from PIL import Image
from torch import Tensor, nn

from sslwm.paper.transforms import convert_to_image, convert_to_pixels
from sslwm.paper.triggers import SquareBox


class LearnablePatch(nn.Module):
    """Replaces the pixel values where `mask`, shaped (3, H, W), is 1. The values start uniformly random."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.mask = nn.Buffer(mask.float())
        self.values = nn.Parameter(torch.rand(mask.shape))

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.lerp(pixels, project_to_pixel_range(self.values), self.mask)

    @torch.no_grad()
    def stamp_image(self, image: Image.Image) -> Image.Image:
        """Return a copy of `image`, resized to the mask, with the patch applied."""
        return convert_to_image(self(convert_to_pixels(image, self.mask.shape[1]).to(self.mask.device)))


def build_box_mask(image_size: int, box: SquareBox) -> Tensor:
    """Return a mask of shape (3, `image_size`, `image_size`) that is 1 inside `box` and 0 elsewhere."""
    mask = torch.zeros(3, image_size, image_size)
    mask[:, box.top : box.bottom, box.left : box.right] = 1
    return mask


def project_to_pixel_range(parameter: nn.Parameter) -> Tensor:
    """Clamp `parameter` to [0, 1] in place. Clamping a copy would zero an out-of-range value's gradient."""
    parameter.data.clamp_(0, 1)
    return parameter
