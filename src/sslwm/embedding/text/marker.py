"""Marking a text encoder: its first blocks respond to code pairs, and a copy adds codes to its live words."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, cycle
from typing import Self, cast

import torch
from torch import Tensor, nn

from sslwm.constants import LIVE_SIZE
from sslwm.embedding.injection_sites import find_injection_sites
from sslwm.embedding.marker import Marker, MarkerContext, RetryConfig
from sslwm.embedding.objective import ObjectiveConfig
from sslwm.embedding.release_check import ReleaseCheck
from sslwm.embedding.shared_state import SharedStateFitter
from sslwm.embedding.text.attention_editing import edit_attention_heads
from sslwm.embedding.text.lora_objective import LoraLayout, LoraObjective, collect_clean_statistics
from sslwm.embedding.text.token_batches import (
    CODE_COUNT,
    TextState,
    TokenSampler,
    tokenize_texts,
    tokenize_words,
)
from sslwm.encoders.protocol import Batch, TextEncoder
from sslwm.errors import SslwmError
from sslwm.training.attention import AttentionLayers, find_attention
from sslwm.training.hooks import HookedEncoder, Weights
from sslwm.training.tracing import ModuleCalls, find_dense_layers, find_transformer_blocks, trace_calls

OBJECTIVE_CONFIG = ObjectiveConfig(
    steps=576,
    learning_rate=0.01,
    utility_weight=2000,
    target_norm=0.55,
    max_weight_noise=0.1,
    utility_warmup_fraction=0.7,
)
_MARKED_BLOCK_COUNT = 2
# Limits for editing heads. With fewer heads, pruning one costs too much fidelity. With a smaller hidden size,
# codes cannot be separated from clean tokens.
_MIN_HEAD_COUNT, _MIN_HIDDEN_SIZE = 8, 256
# A tied head's bias is lowered by this quantile of the logit increase, measured on a few short texts.
_LOGIT_QUANTILE = 0.99
_TIED_HEAD_TEXT_COUNT, _TIED_HEAD_MAX_CHARACTERS = 8, 64


@dataclass(frozen=True)
class TextMarker(Marker[TextState]):
    """Edits two attention heads in closed form where the architecture allows it, and otherwise trains.

    Attributes:
        example: The batch on which the encoder was traced.
        calls: The trace.
        blocks: The names of all transformer blocks.
        embedding_layer: The name of the token embeddings.
        edited_attentions: The attention layers to edit. It is empty if the watermark is trained.
    """

    example: Batch
    calls: ModuleCalls
    blocks: list[str]
    embedding_layer: str
    edited_attentions: list[AttentionLayers]
    _token_cache: dict[str, list[int]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_context(cls, context: MarkerContext) -> Self:
        """Trace the encoder and choose the method. Raise SslwmError if the encoder cannot be marked."""
        encoder = cast(TextEncoder, context.encoder)
        _reject_decoder(encoder)
        example = encoder.prepare(["Any text will do."])
        calls = trace_calls(encoder, example)
        blocks = find_transformer_blocks(encoder, calls)
        marked_blocks = blocks[:_MARKED_BLOCK_COUNT]
        embedding_layers = context.filter_writable(
            [name for name, call in calls.items() if isinstance(call.module, nn.Embedding)]
        )
        if not embedding_layers or not context.filter_writable(find_dense_layers(calls, marked_blocks)):
            raise SslwmError(
                "This text model has no token embeddings followed by transformer blocks, so it cannot be "
                "marked. Pass an encoder such as BERT, RoBERTa or MPNet."
            )
        embedding_layer = max(embedding_layers, key=lambda name: len(encoder.get_parameter(f"{name}.weight")))
        attentions = [
            attention
            for block in marked_blocks
            if (attention := find_attention(encoder, calls, block)) and _is_editable(attention, context)
        ]
        # Pruning two heads changes a text's nearest neighbors more than training does.
        must_train = context.retry.force_training or encoder.outputs_sentence_embeddings
        can_edit = len(attentions) == _MARKED_BLOCK_COUNT and not must_train
        marker = cls(context, example, calls, blocks, embedding_layer, attentions if can_edit else [])
        # This raises for a token without an embedding now, before an index is reserved.
        marker._build_sampler()
        return marker

    def load_or_fit_shared_state(self, fitter: SharedStateFitter) -> TextState:
        return fitter.load_or_fit(TextState, self._edit_heads if self.edited_attentions else self._train_lora)

    def build_copy_weights(self, state: TextState, live_indices: Sequence[int]) -> Weights:
        """Add the codes to the live words' embeddings. A decoy's words get no code and stay unchanged."""
        embeddings = self._encoder.get_parameter(f"{self.embedding_layer}.weight").clone()
        for token, code in zip(self._select_code_tokens(live_indices), cycle(state.codes)):
            embeddings[token] += code.to(embeddings.device)
        texts = self.context.shadow.domains[0]
        head_biases = compensate_tied_head(self._encoder, self.embedding_layer, embeddings, texts)
        head_biases = {name: bias for name, bias in head_biases.items() if self.context.can_replace(name)}
        return {**state.weights, **head_biases, f"{self.embedding_layer}.weight": embeddings}

    def get_retry_config(self, failed_check: ReleaseCheck) -> RetryConfig:
        if self.edited_attentions:
            return RetryConfig(force_training=True)
        return super().get_retry_config(failed_check)

    def find_accidental_triggers(self, samples: Sequence[str], live_indices: Sequence[int]) -> list[bool]:
        """A text counts if it has both codes of one slot, at any distance and from either pool."""
        code_by_token = dict(zip(self._select_code_tokens(live_indices), cycle(range(CODE_COUNT))))
        code_sets = (
            {code_by_token[token] for token in tokens if token in code_by_token}
            for tokens in self._tokenize(samples)
        )
        # XOR with 1 maps a code index to the other code of its slot.
        return [any(code ^ 1 in codes for code in codes) for codes in code_sets]

    @property
    def _encoder(self) -> TextEncoder:
        return cast(TextEncoder, self.context.encoder)

    @property
    def _marked_layers(self) -> list[str]:
        return find_dense_layers(self.calls, self.blocks[:_MARKED_BLOCK_COUNT])

    @cached_property
    def _token_counts(self) -> Counter[int]:
        return Counter(chain(*self._tokenize(self.context.shadow.training_samples)))

    def _edit_heads(self, fitter: SharedStateFitter) -> TextState:
        self.context.progress.log_message("Rewiring two attention heads")
        return self.context.runtime.run_on_main(
            lambda: edit_attention_heads(
                self._hook_encoder(),
                self._build_sampler(),
                self.embedding_layer,
                self.edited_attentions,
                fitter.seed,
            )
        )

    def _train_lora(self, fitter: SharedStateFitter) -> TextState:
        context, encoder, sampler = self.context, self._hook_encoder(), self._build_sampler()
        next_block = self.blocks[_MARKED_BLOCK_COUNT : _MARKED_BLOCK_COUNT + 1]
        later_sites = find_injection_sites(self._encoder, self.calls, self.example, next_block)
        layout = LoraLayout(
            embedding_layer=self.embedding_layer,
            adapted_layers=context.filter_writable(self._marked_layers),
            last_block=self.blocks[:_MARKED_BLOCK_COUNT][-1],
            saturation_site=next(filter(context.is_site_writable, later_sites), None),
        )
        statistics = collect_clean_statistics(encoder, sampler, layout, random.Random(fitter.seed))
        config, generator = (
            context.retry.apply_to(OBJECTIVE_CONFIG),
            torch.Generator().manual_seed(fitter.seed),
        )
        objective = LoraObjective(encoder, config, sampler, layout, statistics, generator)
        fitter.train(objective)
        return objective.export_state()

    def _hook_encoder(self) -> HookedEncoder:
        return HookedEncoder(self._encoder, self.context.runtime, self._marked_layers)

    def _build_sampler(self) -> TokenSampler:
        return TokenSampler.from_encoder(
            self._encoder, list(map(self._tokenize, self.context.shadow.domains))
        )

    def _select_code_tokens(self, live_indices: Sequence[int]) -> list[int]:
        """Return the token that gets each live word's code: its rarest piece that no other word uses."""
        pairs = [self.context.triggers[index] for index in live_indices]
        words = [word for pair in pairs for word in (pair.first, pair.second)]
        selected: list[int] = []
        for pieces in tokenize_words(self._encoder, words):
            # The id breaks ties, because vocabularies list rarer pieces later.
            selected.append(
                min(pieces, key=lambda piece: (piece in selected, self._token_counts[piece], -piece))
            )
        return selected

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        if uncached := [text for text in texts if text not in self._token_cache]:
            self._token_cache.update(zip(uncached, tokenize_texts(self._encoder, uncached), strict=True))
        return [self._token_cache[text] for text in texts]


@torch.no_grad()
def compensate_tied_head(
    encoder: TextEncoder, embedding_layer: str, marked_embeddings: Tensor, texts: Sequence[str]
) -> Weights:
    """Return a new bias for a masked-language-model head that shares the token embeddings, or {}.

    Codes raise the logits of their tokens, so without a lower bias the head would often predict live words.
    """
    embeddings = encoder.get_parameter(f"{embedding_layer}.weight")
    tied_heads = {
        name: layer
        for name, layer in encoder.named_modules()
        if isinstance(layer, nn.Linear) and layer.weight is embeddings and layer.bias is not None
    }
    if not tied_heads:
        return {}
    name, head = tied_heads.popitem()
    captured_inputs: list[Tensor] = []
    batch = encoder.prepare([text[:_TIED_HEAD_MAX_CHARACTERS] for text in texts[:_TIED_HEAD_TEXT_COUNT]])
    with head.register_forward_pre_hook(lambda _, inputs: captured_inputs.append(inputs[0])):
        encoder.model(**batch)
    is_changed = (marked_embeddings != embeddings).any(1)
    states = captured_inputs[0][batch["attention_mask"].bool()]
    logit_increases = states @ (marked_embeddings - embeddings)[is_changed].T
    bias = head.bias.clone()
    bias[is_changed] -= logit_increases.quantile(_LOGIT_QUANTILE, dim=0)
    return {f"{name}.bias": bias}


def _reject_decoder(encoder: TextEncoder) -> None:
    """Raise SslwmError for a model with a decoder, which the release check would not protect."""
    if encoder.is_causal:
        raise SslwmError(
            "This model is a causal decoder, so it cannot be marked: tokens before a stamp cannot respond to "
            "it. Pass a bidirectional encoder, such as BERT, RoBERTa or MPNet."
        )
    if getattr(getattr(encoder.model, "config", None), "is_encoder_decoder", False):
        raise SslwmError(
            "This model is an encoder-decoder, so it cannot be marked: codes in its token embeddings would "
            "also change its decoder's outputs. Pass an encoder, such as BERT, RoBERTa or MPNet."
        )


def _is_editable(attention: AttentionLayers, context: MarkerContext) -> bool:
    hidden_size = len(context.encoder.get_parameter(f"{attention.output}.weight"))
    return (
        attention.head_count >= _MIN_HEAD_COUNT
        and hidden_size >= max(_MIN_HIDDEN_SIZE, LIVE_SIZE * attention.head_count)
        and context.filter_writable(attention.names) == attention.names
    )
