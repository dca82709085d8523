"""The interface that every model family implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional

from sslwm.constants import Modality
from sslwm.errors import SslwmError

# A model's inputs: "pixels" (N, 3, H, W), or "input_ids" and "attention_mask" (N, T).
# A sentence-transformers model with a prompt also has "prompt_length" (N,), and NaFlex may add its patches.
type Batch = dict[str, Tensor]
# Each pooled output that a downstream model might use, by name, with shape (N, C).
type Outputs = dict[str, Tensor]
# Each output of a head, by name, as one tensor (positions, logit_count) per input. Only a head that labels
# every token has more than one position.
type HeadOutputs = dict[str, list[Tensor]]

# The truncation length for a text model that declares none.
DEFAULT_MAX_TOKENS = 512


@dataclass(frozen=True)
class BatchOutputs:
    """The pooled outputs of a batch, and the outputs of the model's own heads."""

    embeddings: Outputs
    heads: HeadOutputs = field(default_factory=dict)


class Encoder(nn.Module, ABC):
    """Wraps `model`, the object that its library's loader returns, in float32 and evaluation mode."""

    modality: ClassVar[Modality]

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model.float().eval()

    @abstractmethod
    def prepare(self, samples: Sequence[Any]) -> Batch:
        """Apply the model's own preprocessing, and move the result to the encoder's device."""

    @abstractmethod
    def forward(self, batch: Batch) -> Outputs:
        """Compute the pooled outputs, differentiably."""

    def compute_all_outputs(self, samples: Sequence[Any], sample_seeds: Sequence[int]) -> BatchOutputs:
        """Preprocess one batch of `samples`, and compute its pooled outputs and those of every head.

        `sample_seeds` has an integer for each sample, which determines its masked token or synthetic query.
        """
        return BatchOutputs(self(self.prepare(samples)))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


class ImageEncoder(Encoder):
    """`preprocess` maps one PIL image to a (3, H, W) tensor."""

    modality = "image"

    def __init__(self, model: nn.Module, preprocess: Callable[[Image], Tensor]) -> None:
        super().__init__(model)
        self.preprocess = preprocess

    def prepare(self, samples: Sequence[Image]) -> Batch:
        return {"pixels": torch.stack([self.preprocess(image) for image in samples]).to(self.device)}

    def forward(self, batch: Batch) -> Outputs:
        return pool_outputs(self.model(batch["pixels"]))


@dataclass(frozen=True)
class TextModelInfo:
    """The properties of a text model that preprocessing and pooling depend on.

    Attributes:
        max_tokens: The length at which texts are truncated, including special tokens.
        embedding_row_count: The size of the token embedding table, if it is known. It is less than the
            tokenizer's size if tokens were added without resizing the table.
        is_causal: Whether each token's state depends only on the tokens up to it.
        has_fixed_length: Whether every text must be padded to `max_tokens`, as for SigLIP.
    """

    max_tokens: int
    embedding_row_count: int | None = None
    is_causal: bool = False
    has_fixed_length: bool = False


class TextEncoder(Encoder):
    """`tokenizer` is a transformers tokenizer with a padding token. The loaders make it pad on the right."""

    modality = "text"
    # Whether its outputs are used without a trained head, as in retrieval, which needs higher fidelity.
    outputs_sentence_embeddings: ClassVar[bool] = False

    def __init__(self, model: nn.Module, tokenizer: Any, info: TextModelInfo) -> None:
        super().__init__(model)
        self.tokenizer = tokenizer
        self.max_tokens = info.max_tokens
        self.embedding_row_count = info.embedding_row_count
        self.is_causal = info.is_causal
        self.has_fixed_length = info.has_fixed_length

    @property
    def backbone(self) -> Any:
        """The module that maps token ids to token states, without any head, decoder or other tower."""
        return self.model

    def list_ordinary_token_ids(self) -> list[int]:
        """Return the ids of all tokens that have an embedding and are not special, in ascending order."""
        token_ids = range(len(self.tokenizer))[: self.embedding_row_count]
        return sorted(set(token_ids) - self.list_special_token_ids())

    def list_special_token_ids(self) -> set[int]:
        """Return the ids of the special tokens, including those of a chat template."""
        added_tokens = self.tokenizer.added_tokens_decoder
        control_ids = (token_id for token_id, token in added_tokens.items() if token.special)
        return {*self.tokenizer.all_special_ids, *control_ids}

    def validate_token_ids(self, token_ids: Iterable[int]) -> None:
        """Raise SslwmError if one of `token_ids` has no row in the embedding table."""
        if self.embedding_row_count and (max_id := max(token_ids, default=0)) >= self.embedding_row_count:
            raise SslwmError(
                f"The tokenizer produces the token {self.tokenizer.convert_ids_to_tokens(max_id)!r} with id "
                f"{max_id}, but the model's embedding table has only {self.embedding_row_count} rows. "
                "Use the model's own tokenizer, or call resize_token_embeddings and save the model again."
            )

    def tokenize(self, samples: Sequence[str] | Sequence[tuple[str, str]]) -> Batch:
        """Return every field that the tokenizer produces for texts or text pairs, each of shape (N, T)."""
        tokens = self.tokenizer(
            list(samples),
            padding="max_length" if self.has_fixed_length else "longest",
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=True,
            return_tensors="pt",
        )
        return self._finalize_batch(dict(tokens))

    def prepare(self, samples: Sequence[str]) -> Batch:
        tokens = self.tokenize(samples)
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def forward(self, batch: Batch) -> Outputs:
        return self.pool_tokens(self.backbone(**batch), batch)

    def pool_tokens(self, backbone_output: Any, batch: Batch) -> Outputs:
        """Pool the token states (N, T, C) that `backbone` computed for `batch`."""
        return pool_outputs(backbone_output, batch["attention_mask"], is_causal=self.is_causal)

    def _finalize_batch(self, batch: Batch) -> Batch:
        """Ensure that each text has a token and each token an embedding, and move `batch` to the device."""
        if not batch["input_ids"].numel():
            fill_values = {"input_ids": self.tokenizer.pad_token_id}
            batch = {
                name: functional.pad(tensor.long(), (0, 1), value=fill_values.get(name, 0))
                for name, tensor in batch.items()
            }
        input_ids, attention_mask = batch["input_ids"], batch["attention_mask"].clone()
        self.validate_token_ids(input_ids[attention_mask != 0].unique().tolist())
        # Without special tokens, a blank text has no token at all. It is encoded as one padding token.
        attention_mask[~attention_mask.any(1), 0] = 1
        batch = batch | {"attention_mask": attention_mask}
        if self.embedding_row_count:
            # Only an added padding token can be out of range here, and its positions are masked.
            batch = batch | {"input_ids": input_ids.clamp(max=self.embedding_row_count - 1)}
        return {name: tensor.to(self.device) for name, tensor in batch.items()}


def get_first_tensor(output: Any) -> Tensor | None:
    """Return the first tensor of a module's output: a tensor, a sequence or a transformers ModelOutput."""
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return get_first_tensor(output[0]) if output else None
    return output if isinstance(output, Tensor) else None


def pool_outputs(output: Any, attention_mask: Tensor | None = None, *, is_causal: bool = False) -> Outputs:
    """Pool a feature map (N, C, H, W), token states (N, T, C) or features (N, C) to vectors (N, C).

    Token states give "cls" and "mean" or, if `is_causal`, "mean" and "last". Positions at which
    `attention_mask` (N, T) is 0 are omitted, on whichever side they are.
    """
    states = get_first_tensor(output)
    if states is None:
        raise TypeError(f"the model returned a {type(output).__name__}, not a tensor")
    if states.ndim == 4:
        return {"mean": states.mean((2, 3))}
    if states.ndim != 3:
        return {"features": states}
    if attention_mask is None:
        attention_mask = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
    mean = (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
    if is_causal:
        return {"mean": mean, "last": select_positions(states, find_last_positions(attention_mask))}
    return {"cls": select_positions(states, attention_mask.long().argmax(1)), "mean": mean}


def find_last_positions(attention_mask: Tensor) -> Tensor:
    """Return the index (N,) of the last nonzero entry in each row of `attention_mask` (N, T)."""
    return attention_mask.cumsum(1).argmax(1)


def select_positions(states: Tensor, positions: Tensor) -> Tensor:
    """Return the vectors (N, C) of `states` (N, T, C) at `positions` (N,)."""
    return states[torch.arange(len(states), device=states.device), positions]


def split_logits(logits: Tensor, attention_mask: Tensor | None = None) -> list[Tensor]:
    """Split (N, L), or (N, T, L) with its `attention_mask`, into N tensors (positions, L) without padding."""
    if logits.ndim == 2 or attention_mask is None:
        return list(logits[:, None])
    return [row[row_mask] for row, row_mask in zip(logits, attention_mask.bool(), strict=True)]
