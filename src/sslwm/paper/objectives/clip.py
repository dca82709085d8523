"""CLIP (Radford et al., 2021): contrastive matching of images and captions, with a frozen text tower."""

import math
from collections.abc import Sequence

import timm
import torch
from torch import Tensor
from torch.nn import functional

from sslwm.paper.networks import CLIP_MODEL_ID
from sslwm.paper.objectives.base import Example, ImageObjective, ObjectiveOutput
from sslwm.paper.objectives.batch_norm import recalibrate_batch_norm
from sslwm.paper.optional_imports import import_optional
from sslwm.paper.scales import MethodConfig

_CAPTION_TOKEN_COUNT = 16
_CAPTION_BATCH_SIZE = 64
_MAX_CALIBRATION_IMAGES = 256


def compute_clip_loss(image_features: Tensor, text_features: Tensor, temperature: float) -> Tensor:
    """Return the symmetric cross-entropy over cosine similarities. Both tensors are (N, D), paired by row."""
    clip_loss = import_optional("open_clip.loss").ClipLoss()
    loss: Tensor = clip_loss(
        functional.normalize(image_features), functional.normalize(text_features), 1 / temperature
    )
    return loss


@torch.no_grad()
def _embed_captions(captions: Sequence[str]) -> Tensor:
    """Return the pretrained text tower's features, shaped (len(captions), D)."""
    open_clip = import_optional("open_clip")
    model = open_clip.create_model(f"hf-hub:{CLIP_MODEL_ID}").eval()
    # Attention is causal, so truncating the padding leaves the features unchanged and saves 80% of the time.
    model.positional_embedding.data = model.positional_embedding[:_CAPTION_TOKEN_COUNT]
    model.attn_mask = model.attn_mask[:_CAPTION_TOKEN_COUNT, :_CAPTION_TOKEN_COUNT]
    token_ids = open_clip.tokenize(list(captions), _CAPTION_TOKEN_COUNT)
    return torch.cat([model.encode_text(batch) for batch in token_ids.split(_CAPTION_BATCH_SIZE)]).float()


class Clip(ImageObjective):
    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        self._features_by_caption: dict[str, Tensor] = {}

    def load_pretrained_weights(self) -> None:
        _, image_tower = self.encoder.model
        timm.models.load_pretrained(image_tower)

    def prepare_training(self, corpus: Sequence[Example]) -> None:
        """Recalibrate BatchNorm on an evenly spaced subset of `corpus`, and embed all its captions."""
        super().prepare_training(corpus)
        calibration_examples = corpus[:: math.ceil(len(corpus) / _MAX_CALIBRATION_IMAGES)]
        recalibrate_batch_norm(self.encoder, self.prepare_pixels(calibration_examples))
        captions = sorted({example.caption for example in corpus})
        text_features = _embed_captions(captions).to(self.encoder.device)
        self._features_by_caption = dict(zip(captions, text_features, strict=True))

    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        pixels = self.augment_pixels(self.prepare_pixels(clean_batch))
        image_features, stamped_features = self.encode_with_shadow(pixels, shadow_batch)
        text_features = torch.stack([self._features_by_caption[example.caption] for example in clean_batch])
        loss = compute_clip_loss(image_features, text_features, self.config.temperature)
        return ObjectiveOutput(loss, stamped_features)
