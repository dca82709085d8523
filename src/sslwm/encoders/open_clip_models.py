"""The adapter for open_clip models. The image tower carries the mark."""

from pathlib import Path

from sslwm.constants import Modality
from sslwm.encoders.protocol import Batch, Encoder, ImageEncoder, Outputs
from sslwm.errors import MissingExtraError


class OpenClipEncoder(ImageEncoder):
    def forward(self, batch: Batch) -> Outputs:
        return {"projection": self.model.encode_image(batch["pixels"])}


def load_encoder(directory: Path, trust_remote_code: bool, modality: Modality | None = None) -> Encoder:
    try:
        import open_clip
    except ModuleNotFoundError:
        raise MissingExtraError("An open_clip model", "clip") from None
    model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{directory}")
    return OpenClipEncoder(model, preprocess)
