"""Collecting an attention layer's inputs on clean and coded tokens, and fitting linear probes to them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.text.token_batches import (
    NO_CODE,
    TOKENS_PER_BATCH,
    CodedBatch,
    TokenSampler,
    get_slot_codes,
)
from sslwm.training.attention import AttentionLayers
from sslwm.training.hooks import ForwardHooks, HookedEncoder

# One batch has each length. Most are short, because a head that averages gives one sample per sequence.
_CLEAN_LENGTHS = (*[10, 14, 22, 34] * 3, 6, 62, 126, 254)
_CODED_LENGTHS = (14, 22, 34, 62)
# Every third clean batch is enough for a covariance matrix.
_COVARIANCE_BATCH_STRIDE = 3
_TOKENS_PER_SLOT = 4
# Which of a slot's two codes a sequence gets: both, half of the time.
_CODE_SUBSETS = ((0,), (1,), (0, 1), (0, 1))
# Regression weights. The BOS token weighs most, because its value is all that a clean text receives.
_CLEAN_WEIGHT, _BOS_WEIGHT, _CODED_WEIGHT = 1, 100, 4
_PROBE_RIDGE = 0.15
# A threshold is this multiple of the largest clean response.
_THRESHOLD_MARGIN = 1.4


@dataclass(frozen=True)
class TokenActivations:
    """The inputs of one attention layer. Hidden states have shape (tokens, hidden_size).

    Attributes:
        bos_states: Hidden states of the first token of each clean sequence, such as [CLS].
        clean_states: Hidden states of the other clean tokens.
        clean_contexts: The output projection's inputs for clean tokens, in sequence order.
        coded_states: Hidden states of the tokens that carry a code.
        code_indices: The code of each coded token.
        is_paired: Whether each coded token's sequence also has the slot's other code.
    """

    bos_states: Tensor
    clean_states: Tensor
    clean_contexts: Tensor
    coded_states: Tensor
    code_indices: Tensor
    is_paired: Tensor

    @property
    def token_norm(self) -> float:
        """The median distance of a clean hidden state from the clean mean."""
        return float((self.clean_states - self.clean_states.mean(0)).norm(dim=1).median())

    def fit_probes(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Fit affine probes by ridge regression. Each is a row of hidden_size weights and a bias.

        Returns:
            Probes that output `targets` (coded_tokens, probes) on the coded tokens, and one probe that
            outputs 1 on the BOS token. All of them output 0 on every other token.
        """
        groups = [
            functional.pad(states, (0, 1), value=1)
            for states in (self.clean_states, self.bos_states, self.coded_states)
        ]
        weighted = [
            group.T * (weight / len(group))
            for group, weight in zip(groups, (_CLEAN_WEIGHT, _BOS_WEIGHT, _CODED_WEIGHT), strict=True)
        ]
        _, weighted_bos, weighted_coded = weighted
        gram = torch.stack([left @ right for left, right in zip(weighted, groups, strict=True)]).sum(0)
        gram.diagonal()[:-1] += _PROBE_RIDGE * self.clean_states.var(0).median()
        cross_moments = torch.cat([weighted_coded @ targets.float(), weighted_bos.sum(1, keepdim=True)], 1)
        probes = torch.linalg.solve(gram.double(), cross_moments.double()).T.float()
        return probes[:-1], probes[-1:]

    def compute_clean_threshold(self, probes: Tensor) -> float:
        """Return a value that exceeds, with a margin, the magnitude of every probe on every clean token."""
        responses = functional.linear(self.clean_states, probes[:, :-1], probes[:, -1])
        return _THRESHOLD_MARGIN * float(responses.abs().max())


@dataclass(frozen=True)
class TokenActivationCollector:
    """Runs fixed batches through `encoder`, with `codes` (CODE_COUNT, hidden_size) added to embeddings."""

    encoder: HookedEncoder
    embedding_layer: str
    codes: Tensor
    clean_batches: list[CodedBatch]
    coded_batches: list[CodedBatch]

    @classmethod
    def from_sampler(
        cls,
        encoder: HookedEncoder,
        sampler: TokenSampler,
        embedding_layer: str,
        codes: Tensor,
        rng: random.Random,
    ) -> Self:
        def sample_batch(length: int, slot_count: int) -> CodedBatch:
            sequences = [
                sampler.sample_sequence(length, _sample_code_indices(slot_count, rng), rng)
                for _ in range(max(1, TOKENS_PER_BATCH // length))
            ]
            return sampler.collate(sequences)

        # The longest sequence covers every position embedding. An unseen one might be mistaken for a code.
        clean_batches = [sample_batch(length, 0) for length in (*_CLEAN_LENGTHS, sampler.max_length)]
        coded_batches = [
            sample_batch(length, min(LIVE_SIZE, length // _TOKENS_PER_SLOT)) for length in _CODED_LENGTHS
        ]
        return cls(encoder, embedding_layer, codes, clean_batches, coded_batches)

    def compute_covariance(self, attention: AttentionLayers) -> Tensor:
        """Return the (hidden_size, hidden_size) covariance of `attention`'s clean inputs."""
        states, _ = self._capture_inputs(attention, self.clean_batches[::_COVARIANCE_BATCH_STRIDE])
        return _concatenate_tokens(states).T.cov()

    def collect_activations(self, attention: AttentionLayers) -> TokenActivations:
        clean_states, clean_contexts = self._capture_inputs(attention, self.clean_batches)
        coded_states, _ = self._capture_inputs(attention, self.coded_batches)
        code_indices = [batch.code_indices for batch in self.coded_batches]
        # XOR with 1 maps a code index to the other code of its slot.
        is_paired = [(indices[..., None] ^ 1 == indices[:, None]).any(-1) for indices in code_indices]
        has_code = _concatenate_tokens(code_indices) != NO_CODE
        return TokenActivations(
            bos_states=torch.cat([states[:, 0] for states in clean_states]),
            clean_states=_concatenate_tokens([states[:, 1:] for states in clean_states]),
            clean_contexts=_concatenate_tokens(clean_contexts),
            coded_states=_concatenate_tokens(coded_states)[has_code],
            code_indices=_concatenate_tokens(code_indices)[has_code],
            is_paired=_concatenate_tokens(is_paired)[has_code],
        )

    def _capture_inputs(
        self, attention: AttentionLayers, batches: Sequence[CodedBatch]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each batch's inputs to the query projection, and to the output projection."""
        states: list[Tensor] = []
        contexts: list[Tensor] = []
        for inputs, code_indices in batches:
            self.encoder.run(
                inputs,
                pre_hooks={attention.query: states.append, attention.output: contexts.append},
                forward_hooks=self._make_code_hook(code_indices),
                until=attention.output,
            )
        return [tensor.float() for tensor in states], [tensor.float() for tensor in contexts]

    def _make_code_hook(self, code_indices: Tensor) -> ForwardHooks:
        # The padding is the zero vector of NO_CODE.
        offsets = functional.pad(self.codes, (0, 0, 0, 1))[code_indices]
        return {self.embedding_layer: lambda _, embeddings: embeddings + offsets}


def _sample_code_indices(slot_count: int, rng: random.Random) -> list[int]:
    """Return one or both codes of each of `slot_count` distinct random slots."""
    slots = rng.sample(range(LIVE_SIZE), slot_count)
    return [get_slot_codes(slot)[member] for slot in slots for member in rng.choice(_CODE_SUBSETS)]


def _concatenate_tokens(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches])
