"""Token codes, and batches of token ids that carry them and need no tokenizer or padding.

A code is a vector that is added to a token's embedding. Slot i has the code indices 2i and 2i + 1. Codes are
put on words drawn from the whole word list, so nothing trained on these batches depends on a live set.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.shared_state import TensorRecord
from sslwm.encoders.protocol import Batch, TextEncoder
from sslwm.training.hooks import Weights
from sslwm.triggers.text import read_word_list

CODE_COUNT = 2 * LIVE_SIZE
# The code index of a token without a code.
NO_CODE = CODE_COUNT
TOKENS_PER_BATCH = 600
_MAX_TOKENS_PER_TEXT = 256
_MAX_INSERTION_OFFSET = 16
# The chance that a sequence is cut from the start of its texts, rather than from the end.
_PREFIX_PROBABILITY = 0.5
# Each sequence draws one. Random tokens substitute for the words that the shadow data lacks.
_RANDOM_TOKEN_FRACTIONS = (0, 0, 0.15, 0.6)

# Pairs of a token id and a code index.
type CodedSequence = list[tuple[int, int]]


class TextState(TensorRecord, frozen=True):
    """What all copies share: `codes` (CODE_COUNT, hidden_size), and the `weights` that respond to them."""

    weights: Weights
    codes: Tensor


class CodedBatch(NamedTuple):
    """The encoder's inputs, and each token's code index with shape (batch, tokens)."""

    inputs: Batch
    code_indices: Tensor


@dataclass(frozen=True)
class TokenSampler:
    """Samples token sequences of an exact length from the shadow texts.

    Attributes:
        domains: The token ids of each non-empty text, by domain.
        vocabulary: The ids of all tokens that have an embedding and are not special.
        word_pieces: The token ids of each word in the trigger word list.
        prefix_ids: The special tokens that start a text.
        suffix_ids: The special tokens that end a text.
        max_length: The most tokens that fit between them.
        device: The device of the batches.
    """

    domains: list[list[list[int]]]
    vocabulary: list[int]
    word_pieces: list[list[int]]
    prefix_ids: list[int]
    suffix_ids: list[int]
    max_length: int
    device: torch.device

    @classmethod
    def from_encoder(cls, encoder: TextEncoder, domains: Sequence[Sequence[list[int]]]) -> Self:
        """Build a sampler for `encoder`'s tokenizer. `domains` hold tokenized texts."""
        tokenizer = encoder.tokenizer
        example = tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = example["input_ids"], example["special_tokens_mask"]
        prefix_ids, suffix_ids = ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]
        return cls(
            domains=[[text for text in texts if text] for texts in domains],
            vocabulary=encoder.list_ordinary_token_ids(),
            word_pieces=tokenize_words(encoder, read_word_list()),
            prefix_ids=prefix_ids,
            suffix_ids=suffix_ids,
            max_length=encoder.max_tokens - len(prefix_ids) - len(suffix_ids),
            device=encoder.device,
        )

    def sample_sequence(self, length: int, code_indices: Sequence[int], rng: random.Random) -> CodedSequence:
        """Return `length` tokens plus special ones, with a random word near the start for each code."""
        inserted, length = [], min(length, self.max_length)
        for code_index in code_indices:
            pieces = rng.choice(self.word_pieces)
            inserted += [(piece, code_index if piece == max(pieces) else NO_CODE) for piece in pieces]
        prefix, body, suffix = (
            [(token, NO_CODE) for token in tokens]
            for tokens in (self.prefix_ids, self._sample_text(length, rng), self.suffix_ids)
        )
        offset = rng.randint(0, max(0, min(_MAX_INSERTION_OFFSET, length - len(inserted))))
        return prefix + (body[:offset] + inserted + body[offset:])[:length] + suffix

    def collate(self, sequences: Sequence[CodedSequence]) -> CodedBatch:
        """Stack sequences of equal length."""
        ids, code_indices = torch.tensor(sequences, device=self.device).unbind(-1)
        return CodedBatch({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, code_indices)

    def _sample_text(self, length: int, rng: random.Random) -> list[int]:
        """Return `length` tokens of concatenated texts from one domain, some replaced by random tokens."""
        texts = rng.choice(self.domains)
        ids: list[int] = []
        while len(ids) < length:
            ids += rng.choice(texts)
        ids = ids[:length] if rng.random() < _PREFIX_PROBABILITY else ids[-length:]
        if fraction := rng.choice(_RANDOM_TOKEN_FRACTIONS):
            return [rng.choice(self.vocabulary) if rng.random() < fraction else token for token in ids]
        return ids


def get_slot_codes(slot: int) -> tuple[int, int]:
    """Return the indices of the first and the second code of `slot`."""
    return 2 * slot, 2 * slot + 1


def tokenize_words(encoder: TextEncoder, words: Sequence[str]) -> list[list[int]]:
    """Return each word's token ids as they are in the middle of a text."""
    return tokenize_texts(encoder, [f" {word}" for word in words])


def tokenize_texts(encoder: TextEncoder, texts: Sequence[str]) -> list[list[int]]:
    """Return each text's token ids, truncated and without special tokens."""
    encoding = encoder.tokenizer(
        list(texts),
        add_special_tokens=False,
        truncation=True,
        max_length=_MAX_TOKENS_PER_TEXT,
        return_attention_mask=False,
        return_token_type_ids=False,
    )
    encoder.validate_token_ids(chain.from_iterable(encoding["input_ids"]))
    return list(encoding["input_ids"])
