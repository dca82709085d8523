"""The settings that determine a service's answers."""

from typing import Literal

from pydantic import BaseModel, Field

from sslwm.suspects.options import AnswerKind, Api, ImageFormat
from sslwm.suspects.preprocessing import ImagePreprocessor


class Endpoint(BaseModel, frozen=True):
    """A case stores these fields, with credentials redacted, so their names must not change.

    `request` is the template for one text or image, and `pair_request` the template for a sentence pair.
    `pixels` is set if images are sent as tensors. `documents` are the texts that a reranker scores.
    """

    kind: Literal["service"] = "service"
    url: str
    api: Api | None
    request: str
    pair_request: str | None
    reply_path: str
    answer: AnswerKind
    image_format: ImageFormat
    pixels: ImagePreprocessor | None
    documents: tuple[str, ...] = Field(default=(), exclude_if=lambda documents: not documents)

    @property
    def accepts_plain_text(self) -> bool:
        """Whether a response may be a label in plain text, as opposed to JSON."""
        return self.answer == "label" or self.api == "torchserve"
