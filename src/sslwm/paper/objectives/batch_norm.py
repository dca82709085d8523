"""Control of BatchNorm statistics during watermark training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sslwm.encoders.protocol import Encoder
from sslwm.paper.networks import encode_pixels


class CleanBatchNormMode(TorchFunctionMode):
    """Makes BatchNorm normalize a whole batch with the statistics of its first `clean_count` images.

    If stamped images contributed to the statistics, every layer would rescale them toward the clean ones.
    With fixed statistics, Eq. 2 has a degenerate solution: adding one large vector to all features.
    """

    def __init__(self, clean_count: int) -> None:
        super().__init__()
        self._clean_count = clean_count

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        feature_maps, *running_statistics = args
        clean_maps, stamped_maps = feature_maps.tensor_split([self._clean_count])
        activations = clean_maps.movedim(1, -1).flatten(0, 2).float()
        mean = activations.mean(0)
        variance = activations.square().mean(0) - mean.square()
        scale = kwargs["weight"] * (variance + kwargs["eps"]).rsqrt()
        normalized = torch.addcmul(kwargs["bias"], stamped_maps.movedim(1, -1) - mean, scale).movedim(-1, 1)
        return torch.cat([func(clean_maps, *running_statistics, **kwargs), normalized.to(feature_maps.dtype)])


@torch.no_grad()
def recalibrate_batch_norm(encoder: Encoder, pixels: Tensor) -> None:
    """Put a pretrained `encoder` in training mode without changing its features on batches like `pixels`.

    Plain training mode would replace the pretrained statistics with those of the new data and shift every
    layer. Here frozen BatchNorm layers stay in eval mode. Trainable ones take the statistics of `pixels`,
    shaped (N, 3, H, W), with a weight and bias that compensate for the change.
    """
    layers = [module for module in encoder.modules() if isinstance(module, nn.BatchNorm2d)]
    trainable_layers = [layer for layer in layers if layer.weight.requires_grad]
    hooks = [layer.register_forward_pre_hook(_replace_statistics) for layer in trainable_layers]
    encode_pixels(encoder.eval(), pixels)
    for hook in hooks:
        hook.remove()
    encoder.train()
    for layer in layers:
        layer.train(layer.weight.requires_grad)


def _replace_statistics(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """Set the running statistics to those of `inputs`, preserving the layer's eval-mode function."""
    assert layer.running_mean is not None and layer.running_var is not None
    variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3))
    scale = layer.weight / (layer.running_var + layer.eps).sqrt()
    layer.bias.add_(scale * (mean - layer.running_mean))
    layer.weight.copy_(scale * (variance + layer.eps).sqrt())
    layer.running_mean.copy_(mean)
    layer.running_var.copy_(variance)
