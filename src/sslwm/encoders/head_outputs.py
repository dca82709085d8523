"""Run the heads of a transformers model: classifiers, language model heads and the pooler."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sslwm.constants import TextPair
from sslwm.encoders.backbones import get_base_model
from sslwm.encoders.protocol import (
    Batch,
    HeadOutputs,
    TextEncoder,
    find_last_positions,
    get_first_tensor,
    select_positions,
    split_logits,
)

# The heads that run on an encoder's ordinary input, as parts of their class names.
_TASK_HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForImageClassification",
)
# A reranker reads a single text as the passage of a pair. The query is either a span of that text with this
# many words, or unrelated to it, so that the logits cover their whole range.
_QUERY_WORD_COUNT = 6
_UNRELATED_QUERIES = (
    "how long does it take to boil an egg",
    "what is the population of lisbon",
    "symptoms of vitamin d deficiency",
)
# The decoder of an encoder-decoder copies the start of the text, and predicts its token with this number.
_DECODER_TOKEN_COUNT = 4
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredHeads:
    """Which of a model's heads its files hold.

    Attributes:
        missing_weights: The weights that transformers initialized at random, because they are not stored.
        pooler: The stored pooler of a BERT-style model, even if the model's own class discards it.
    """

    missing_weights: Sequence[str] = ()
    pooler: nn.Module | None = None


@dataclass(frozen=True)
class TextBatch:
    """Texts or text pairs, a seed for each, and every field that the tokenizer produced for them."""

    samples: Sequence[Any]
    sample_seeds: Sequence[int]
    tokens: Batch


# Returns the backbone's output for a batch, and the head's outputs.
type TextHeadRunner = Callable[[TextEncoder, TextBatch], tuple[Any, HeadOutputs]]


def select_text_head(encoder: TextEncoder, missing_weights: Sequence[str]) -> TextHeadRunner:
    """Return the function that runs the model's head. A head that cannot be run is omitted with a warning."""
    model = encoder.model
    runner: TextHeadRunner
    if has_task_head(model):
        runner = _run_text_task_head
    elif model.get_output_embeddings() is None:
        if get_base_model(model) is not model:
            warn_unsupported_head(model)
        return _run_backbone
    elif model.config.is_encoder_decoder:
        runner = _run_decoder
    elif encoder.is_causal:
        runner = _run_causal_head
    elif encoder.tokenizer.mask_token:
        runner = _run_masked_word_head
    else:
        warn_unsupported_head(model)
        return _run_backbone
    return runner if check_head_weights(model, missing_weights) else _run_backbone


def has_task_head(model: Any) -> bool:
    return any(head in type(model).__name__ for head in _TASK_HEADS)


def warn_unsupported_head(model: Any) -> None:
    _logger.warning(
        "The head of %r (%s) cannot be run and is not compared.", model.name_or_path, type(model).__name__
    )


def check_head_weights(model: Any, missing_weights: Sequence[str]) -> bool:
    """Return whether `missing_weights` is empty, and warn otherwise, since the head's outputs are random."""
    if missing_weights:
        _logger.warning(
            "The head of %r is not compared: its weights lack %s.", model.name_or_path, missing_weights[0]
        )
    return not missing_weights


def run_task_head(
    model: Any, backbone: nn.Module, inputs: Batch, attention_mask: Tensor | None = None
) -> tuple[Any, HeadOutputs]:
    """Return the backbone's output and the head's logits, from one forward pass."""
    with _capture_states(backbone) as backbone_outputs:
        output = model(**inputs, return_dict=True)
    heads = {
        # Question answering has one start logit and one end logit for each token.
        name: split_logits(
            logits[..., None] if name in ("start_logits", "end_logits") else logits, attention_mask
        )
        for name, logits in output.items()
        if name.endswith("logits")
    }
    return backbone_outputs[0], heads


def _run_backbone(encoder: TextEncoder, batch: TextBatch) -> tuple[Any, HeadOutputs]:
    return encoder.backbone(**batch.tokens), {}


def _run_text_task_head(encoder: TextEncoder, batch: TextBatch) -> tuple[Any, HeadOutputs]:
    """A model with a single logit may be a reranker, so it also reads each text as part of a pair."""
    model, tokens = encoder.model, batch.tokens
    backbone_output, heads = run_task_head(model, encoder.backbone, tokens, tokens["attention_mask"])
    is_reranker = type(model).__name__.endswith("ForSequenceClassification") and model.config.num_labels == 1
    if is_reranker and any(isinstance(sample, str) for sample in batch.samples):
        pairs = list(map(_build_query_pair, batch.samples, batch.sample_seeds, strict=True))
        heads["pair_logits"] = split_logits(model(**encoder.tokenize(pairs), return_dict=True).logits)
    return backbone_output, heads


def _run_masked_word_head(encoder: TextEncoder, batch: TextBatch) -> tuple[Any, HeadOutputs]:
    """A second forward pass predicts one masked token of each text."""
    positions = _select_masked_positions(encoder, batch)
    masked_ids = batch.tokens["input_ids"].scatter(1, positions[:, None], encoder.tokenizer.mask_token_id)
    logits = _compute_vocabulary_logits(encoder, batch.tokens | {"input_ids": masked_ids}, positions)
    return encoder.backbone(**batch.tokens), {"masked_word_logits": logits}


def _run_causal_head(encoder: TextEncoder, batch: TextBatch) -> tuple[Any, HeadOutputs]:
    """Predict the token that follows each text."""
    positions = find_last_positions(batch.tokens["attention_mask"])
    with _capture_states(encoder.backbone) as token_states:
        logits = _compute_vocabulary_logits(encoder, batch.tokens, positions)
    return token_states[0], {"next_token_logits": logits}


def _run_decoder(encoder: TextEncoder, batch: TextBatch) -> tuple[Any, HeadOutputs]:
    """Predict one token from the encoded text, with the text's first tokens as the decoder's input."""
    tokens = {name: batch.tokens[name] for name in ("input_ids", "attention_mask")}
    labels, label_mask = (tensor[:, :_DECODER_TOKEN_COUNT].contiguous() for tensor in tokens.values())
    with _capture_states(encoder.backbone) as backbone_outputs:
        logits = encoder.model(**tokens, labels=labels, return_dict=True).logits
    last_logits = select_positions(logits, find_last_positions(label_mask))
    return backbone_outputs[0], {"next_token_logits": split_logits(last_logits)}


def _compute_vocabulary_logits(encoder: TextEncoder, tokens: Batch, positions: Tensor) -> list[Tensor]:
    """Run the language model head at `positions` (N,) only. All positions would take gigabytes."""

    def keep_positions(_module: nn.Module, _inputs: Any, output: Any) -> None:
        output.last_hidden_state = select_positions(output.last_hidden_state, positions)[:, None]

    with encoder.backbone.register_forward_hook(keep_positions):
        logits = get_first_tensor(encoder.model(**tokens, return_dict=True))
    assert logits is not None
    return split_logits(logits[:, 0])


def _select_masked_positions(encoder: TextEncoder, batch: TextBatch) -> Tensor:
    """Return the position (N,) of an ordinary token in each text, or 0 if it has none."""
    special_ids, positions = encoder.list_special_token_ids(), []
    for row, seed in zip(batch.tokens["input_ids"].tolist(), batch.sample_seeds, strict=True):
        candidates = [position for position, token_id in enumerate(row) if token_id not in special_ids] or [0]
        positions.append(candidates[seed % len(candidates)])
    return torch.tensor(positions, device=encoder.device)


def _build_query_pair(sample: str | TextPair, seed: int) -> TextPair:
    """Pair a text with a span of itself if `seed` is odd, and with an unrelated query otherwise."""
    if not isinstance(sample, str):
        return sample
    choice, is_related = divmod(seed, 2)
    if not is_related:
        return TextPair(_UNRELATED_QUERIES[choice % len(_UNRELATED_QUERIES)], sample)
    words = sample.split()
    start = choice % max(1, len(words) - _QUERY_WORD_COUNT + 1)
    return TextPair(" ".join(words[start : start + _QUERY_WORD_COUNT]), sample)


@contextmanager
def _capture_states(module: nn.Module) -> Iterator[list[Any]]:
    """Yield a list that receives the first output tensor of each call of `module`."""
    outputs: list[Any] = []
    with module.register_forward_hook(
        lambda _module, _inputs, output: outputs.append(get_first_tensor(output))
    ):
        yield outputs
