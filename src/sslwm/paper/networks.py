"""Image backbones and projection heads. A backbone takes pixels in [0, 1], shaped (N, 3, H, W)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import timm
import torch
from timm.layers import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional

from sslwm.encoders.protocol import ImageEncoder
from sslwm.paper.optional_imports import import_optional
from sslwm.paper.transforms import convert_to_pixels

CLIP_MODEL_ID = "timm/resnet50_clip.openai"
# Of every LeakyReLU in BiGAN.
BIGAN_NEGATIVE_SLOPE = 0.1
_DEFAULT_PIXEL_MEAN, _DEFAULT_PIXEL_STD = (0.5,), (0.25,)
_SQUEEZE_EXCITE_REDUCTION = 1 / 4
_IMAGENET_IMAGE_SIZE = 224


class ConvSpec(NamedTuple):
    channels: int
    kernel_size: int = 3
    stride: int = 1
    padding: int = 1


class BackboneSpec(NamedTuple):
    build: Callable[[], nn.Sequential]
    feature_dim: int


class InputNormalization(nn.Module):
    """Resizes pixels to `image_size`, if given, and normalizes each channel with `mean` and `std`."""

    def __init__(
        self,
        image_size: int | None = None,
        mean: Sequence[float] = _DEFAULT_PIXEL_MEAN,
        std: Sequence[float] = _DEFAULT_PIXEL_STD,
    ) -> None:
        super().__init__()
        self.image_size = image_size
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(std)[:, None, None])

    def forward(self, pixels: Tensor) -> Tensor:
        if self.image_size:
            pixels = functional.interpolate(pixels, self.image_size, mode="bilinear")
        return ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def _build_convnet(layers: Sequence[ConvSpec], build_activation: Callable[[], nn.Module]) -> nn.Sequential:
    """Return the input normalization, then a Conv-BatchNorm-activation stage for each of `layers`."""
    stages, in_channels = [], 3
    for channels, kernel_size, stride, padding in layers:
        convolution = nn.Conv2d(in_channels, channels, kernel_size, stride, padding, bias=False)
        stages.append(nn.Sequential(convolution, nn.BatchNorm2d(channels), build_activation()))
        in_channels = channels
    return nn.Sequential(InputNormalization(), *stages)


def _build_squeeze_excite_convnet(channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """Return 3x3 convolution stages, with a squeeze-and-excitation block before the last.

    The patch is outside the receptive field of most of the last feature map, which would leak image content
    into stamped features. The block pools globally, so the patch can suppress those positions.
    """
    layers = [ConvSpec(count, stride=stride) for count, stride in zip(channels, strides, strict=True)]
    network = _build_convnet(layers, nn.ReLU)
    network[-2].append(SqueezeExcite(channels[-2], rd_ratio=_SQUEEZE_EXCITE_REDUCTION))  # type: ignore[operator]
    return network


def _build_bigan_encoder(*layers: ConvSpec) -> nn.Sequential:
    return _build_convnet(layers, partial(nn.LeakyReLU, BIGAN_NEGATIVE_SLOPE))


def _build_resnet18(image_size: int | None = None) -> nn.Sequential:
    """Return ResNet-18 with inputs resized to `image_size`, or with the 3x3 CIFAR stem if that is None."""
    resnet = timm.create_model("resnet18", num_classes=0, global_pool="", zero_init_last=False)
    if image_size is None:
        resnet.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        resnet.maxpool = nn.Identity()
    return nn.Sequential(InputNormalization(image_size), resnet)


def _build_clip_image_tower(image_size: int | None = None) -> nn.Sequential:
    tower = timm.create_model(CLIP_MODEL_ID.removeprefix("timm/"))
    data_config = timm.data.resolve_model_data_config(tower)
    return nn.Sequential(InputNormalization(image_size, data_config["mean"], data_config["std"]), tower)


BACKBONES = {
    # For 32-pixel inputs, the last feature maps of these two are 2x2 and 8x8.
    "conv5-se": BackboneSpec(
        partial(_build_squeeze_excite_convnet, channels=(32, 64, 64, 128, 256), strides=(2, 2, 1, 2, 2)),
        feature_dim=256,
    ),
    "conv5-se-8x8": BackboneSpec(
        partial(_build_squeeze_excite_convnet, channels=(32, 48, 48, 64, 128), strides=(2, 2, 1, 1, 1)),
        feature_dim=128,
    ),
    "bigan4": BackboneSpec(
        partial(
            _build_bigan_encoder,
            ConvSpec(32, kernel_size=4, stride=2),
            ConvSpec(64, kernel_size=4, stride=2),
            ConvSpec(128, kernel_size=4, stride=2),
            ConvSpec(256, kernel_size=4, padding=0),
        ),
        feature_dim=256,
    ),
    # With the latent projection, these are the seven layers of the paper's BiGAN encoder.
    "bigan6": BackboneSpec(
        partial(
            _build_bigan_encoder,
            ConvSpec(32, kernel_size=5, padding=0),
            ConvSpec(64, kernel_size=4, stride=2, padding=0),
            ConvSpec(128, kernel_size=4, padding=0),
            ConvSpec(256, kernel_size=4, stride=2, padding=0),
            ConvSpec(512, kernel_size=4, padding=0),
            ConvSpec(512, kernel_size=1, padding=0),
        ),
        feature_dim=512,
    ),
    "resnet18": BackboneSpec(_build_resnet18, feature_dim=512),
    "resnet18-224": BackboneSpec(partial(_build_resnet18, _IMAGENET_IMAGE_SIZE), feature_dim=512),
    "clip": BackboneSpec(_build_clip_image_tower, feature_dim=1024),
    "clip-224": BackboneSpec(partial(_build_clip_image_tower, _IMAGENET_IMAGE_SIZE), feature_dim=1024),
}


def build_image_encoder(backbone: str, image_size: int) -> ImageEncoder:
    """Return a randomly initialized encoder for a key of BACKBONES. It resizes images to `image_size`."""
    model = BACKBONES[backbone].build().to(memory_format=torch.channels_last)
    return ImageEncoder(model, partial(convert_to_pixels, image_size=image_size))


def encode_pixels(encoder: nn.Module, pixels: Tensor) -> Tensor:
    """Return the pooled features, shaped (N, feature_dim), of an encoder from `build_image_encoder`."""
    outputs: dict[str, Tensor] = encoder({"pixels": pixels})
    [features] = outputs.values()
    return features


def build_projection_head(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Module:
    """Return Linear-BatchNorm-ReLU-Linear: BYOL's head, which SimCLR and MoCo also use here."""
    heads = import_optional("lightly.models.modules")
    head: nn.Module = heads.BYOLProjectionHead(input_dim, hidden_dim, output_dim)
    return head
