"""The encoders for transformers vision models and image towers."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import isqrt
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

from sslwm.encoders import head_outputs
from sslwm.encoders.backbones import get_base_model, get_image_backbone
from sslwm.encoders.head_outputs import StoredHeads
from sslwm.encoders.protocol import Batch, BatchOutputs, ImageEncoder, Outputs, pool_outputs
from sslwm.errors import SslwmError

# Image towers that are saved alone, and whose `pooler_output` is compared with a text's vector.
_ATTENTION_POOLED_CLASSES = ("SiglipVisionModel", "Siglip2VisionModel")


class TransformersImageEncoder(ImageEncoder):
    """For CLIP and SigLIP, "projection" is the vector that is compared with a text's."""

    def __init__(self, model: nn.Module, preprocess: Callable[[Image], Tensor], heads: StoredHeads) -> None:
        super().__init__(model, preprocess)
        self.heads = heads

    def build_model_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the keyword arguments with which the model reads `batch`."""
        return {"pixel_values": batch["pixels"]}

    def forward(self, batch: Batch) -> Outputs:
        model, inputs = self.model, self.build_model_inputs(batch)
        if hasattr(model, "get_image_features"):
            output = model.get_image_features(**inputs)
            projection = output.pooler_output
        elif hasattr(model, "visual_projection"):
            output = model(**inputs)
            projection = output.image_embeds
        else:
            output = get_image_backbone(model)(**inputs)
            projection = output.pooler_output if type(model).__name__ in _ATTENTION_POOLED_CLASSES else None
        states = output if projection is None else output.last_hidden_state
        outputs = pool_outputs(states, inputs.get("pixel_attention_mask"))
        return outputs if projection is None else outputs | {"projection": projection}

    def compute_all_outputs(self, samples: Sequence[Any], sample_seeds: Sequence[int]) -> BatchOutputs:
        batch = self.prepare(samples)
        if not self._has_usable_head:
            return BatchOutputs(self(batch))
        inputs = self.build_model_inputs(batch)
        states, heads = head_outputs.run_task_head(self.model, get_image_backbone(self.model), inputs)
        return BatchOutputs(pool_outputs(states, inputs.get("pixel_attention_mask")), heads)

    @cached_property
    def _has_usable_head(self) -> bool:
        if head_outputs.has_task_head(self.model):
            return head_outputs.check_head_weights(self.model, self.heads.missing_weights)
        if get_base_model(self.model) is not self.model and not hasattr(self.model, "visual_projection"):
            head_outputs.warn_unsupported_head(self.model)
        return False


class NaFlexEncoder(TransformersImageEncoder):
    """SigLIP 2 NaFlex, which keeps each image's aspect ratio and reads it as a sequence of patches.

    A batch of images that differ in shape also has the model's own inputs, which `forward` then uses. Its
    "pixels" are the images resized to a square, for code that edits pixels and builds a new batch of them.
    """

    def __init__(self, model: nn.Module, processor: Any, heads: StoredHeads) -> None:
        super().__init__(model, partial(_preprocess_naflex_image, processor), heads)
        self.patch_size = processor.patch_size
        self.square_size = isqrt(processor.max_num_patches) * processor.patch_size

    def prepare(self, samples: Sequence[Image]) -> Batch:
        images = [self.preprocess(image).to(self.device) for image in samples]
        if len({image.shape for image in images}) == 1:
            return {"pixels": torch.stack(images)}
        resize = partial(functional.interpolate, size=self.square_size, mode="bilinear", antialias=True)
        return {
            "pixels": torch.cat([resize(image[None]) for image in images]),
            **self._split_into_patches(images),
        }

    def build_model_inputs(self, batch: Batch) -> dict[str, Any]:
        if "spatial_shapes" in batch:
            return {name: tensor for name, tensor in batch.items() if name != "pixels"}
        # Nothing is padded. Without a mask, a hook may replace a layer's input with a batch of another size.
        return {**self._split_into_patches(batch["pixels"].unbind()), "pixel_attention_mask": None}

    def _split_into_patches(self, images: Sequence[Tensor]) -> Batch:
        """Convert images (3, H, W) to padded patch sequences (N, T, 3 * patch_size**2), differentiably."""
        patches = [convert_image_to_patches(image, self.patch_size) for image in images]
        masks = [torch.ones(len(rows), dtype=torch.int32, device=rows.device) for rows in patches]
        image_sizes = torch.tensor([image.shape[1:] for image in images], device=self.device)
        return {
            "pixel_values": pad_sequence(patches, batch_first=True),
            "pixel_attention_mask": pad_sequence(masks, batch_first=True),
            "spatial_shapes": image_sizes // self.patch_size,
        }


def create_image_encoder(model: Any, processor: Any, heads: StoredHeads) -> TransformersImageEncoder:
    if model.config.is_encoder_decoder:
        raise SslwmError(
            f"A {model.config.model_type} model is an image encoder-decoder, which is not supported. "
            "Give its encoder alone."
        )
    if "spatial_shapes" in processor.model_input_names:
        return NaFlexEncoder(model, processor, heads)
    return TransformersImageEncoder(model, partial(_preprocess_image, processor), heads)


def _preprocess_image(processor: Any, image: Image) -> Tensor:
    pixels: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    return pixels


def _preprocess_naflex_image(processor: Any, image: Image) -> Tensor:
    """Reassemble the processor's patches to the resized, normalized image (3, H, W)."""
    inputs, patch_size = processor(image, return_tensors="pt"), processor.patch_size
    row_count, column_count = inputs["spatial_shapes"][0].tolist()
    patches: Tensor = inputs["pixel_values"][0, : row_count * column_count]
    grid = patches.view(row_count, column_count, patch_size, patch_size, -1)
    return grid.permute(4, 0, 2, 1, 3).reshape(-1, row_count * patch_size, column_count * patch_size)
