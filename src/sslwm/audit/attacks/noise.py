"""Add Gaussian noise to the inputs, the weights or the class probabilities."""

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from sslwm.audit.attacks.introspection import find_layers, find_token_embedding
from sslwm.audit.threat_model import Service, Thief

# Standard deviations to search, weakest first. For pixels, in 8-bit intensity levels.
_PIXEL_STDS = (1, 2, 3, 5, 8, 13, 21)
# Relative to the standard deviation of the token embedding table.
_RELATIVE_EMBEDDING_STDS = (0.1, 0.2, 0.35, 0.5, 0.7, 1, 1.4)
# Relative to the standard deviation of each layer's weights.
_RELATIVE_WEIGHT_STDS = (0.02, 0.04, 0.07, 0.1, 0.15, 0.22, 0.33)
# For probabilities: a geometric sequence from 0.01 to 0.66.
_PROBABILITY_STDS = tuple(0.01 * 1.15**exponent for exponent in range(31))
_MAX_INTENSITY = 255


def add_input_noise(thief: Thief) -> Service:
    """Add noise to each image's pixels, or to each text's token embeddings."""
    return _add_pixel_noise(thief) if thief.task.modality == "image" else _add_embedding_noise(thief)


def _add_pixel_noise(thief: Thief) -> Service:
    def build_service(std: float) -> Service:
        def add_noise(image: Image.Image) -> Image.Image:
            # In float, because torchvision truncates the noise on uint8 images, which weakens small stds.
            pixels = transforms.to_dtype(transforms.pil_to_tensor(image), torch.float32, scale=True)
            noisy_pixels = transforms.gaussian_noise(pixels, sigma=std / _MAX_INTENSITY)
            noisy_image: Image.Image = transforms.to_pil_image((noisy_pixels * _MAX_INTENSITY).round().byte())
            return noisy_image

        return thief.serve_with_transform(add_noise, f"a standard deviation of {std} in {_MAX_INTENSITY}")

    return thief.search_strength(_PIXEL_STDS, build_service)


def _add_embedding_noise(thief: Thief) -> Service:
    def build_service(relative_std: float) -> Service:
        classifier = thief.classifier.clone()
        embedding = find_token_embedding(classifier)
        std = relative_std * float(embedding.weight.detach().std())
        embedding.register_forward_hook(lambda _, inputs, output: output + std * torch.randn_like(output))
        return Service(classifier.predict, f"{relative_std:.0%} of the embeddings' standard deviation")

    return thief.search_strength(_RELATIVE_EMBEDDING_STDS, build_service)


def add_weight_noise(thief: Thief) -> Service:
    """Add noise to the weights of every linear layer and convolution of the encoder."""

    @torch.no_grad()
    def build_service(relative_std: float) -> Service:
        classifier = thief.classifier.clone()
        for layer in find_layers(classifier):
            layer.weight += relative_std * layer.weight.std() * torch.randn_like(layer.weight)
        return Service(classifier.predict, f"{relative_std:.0%} of each layer's standard deviation")

    return thief.search_strength(_RELATIVE_WEIGHT_STDS, build_service)


def add_score_noise(thief: Thief) -> Service:
    """Add noise to the class probabilities before the argmax."""

    def build_service(std: float) -> Service:
        def sample_labels(logits: Tensor) -> list[int]:
            return (logits.softmax(1) + std * torch.randn_like(logits)).argmax(1).tolist()

        return Service(
            lambda samples: sample_labels(thief.classifier.predict_logits(samples)),
            f"a standard deviation of {std:.2f}",
            test_predictions=sample_labels(thief.test_logits),
        )

    return thief.search_strength(_PROBABILITY_STDS, build_service)
