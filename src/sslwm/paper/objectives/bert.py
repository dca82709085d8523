"""BERT (Devlin et al., 2019): masked language modeling."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, BertForMaskedLM, BertTokenizer, DataCollatorForLanguageModeling

from sslwm.encoders.protocol import TextEncoder, TextModelInfo
from sslwm.paper.objectives.base import Example, Objective, ObjectiveOutput
from sslwm.paper.scales import MethodConfig
from sslwm.paper.triggers import TRIGGER_WORD, stamp_sample

# The label that transformers gives to tokens that are not masked.
_IGNORE_INDEX = -100


class _MaskedEncoding(NamedTuple):
    """`hidden_states` is (N, T, D). `labels` and the boolean `attention_mask` are (N, T)."""

    hidden_states: Tensor
    labels: Tensor
    attention_mask: Tensor


class Bert(Objective):
    def __init__(self, config: MethodConfig, model: BertForMaskedLM, tokenizer: BertTokenizer) -> None:
        super().__init__(config)
        self.model = model
        self.tokenizer = tokenizer
        self.encoder = TextEncoder(model.bert, tokenizer, TextModelInfo(config.input_size))

    @classmethod
    def from_config(cls, config: MethodConfig) -> Self:
        # Attention dropout would disable the fused attention kernel on a CPU.
        model_config = AutoConfig.from_pretrained(config.backbone, attention_probs_dropout_prob=0)
        return cls(config, BertForMaskedLM(model_config), BertTokenizer.from_pretrained(config.backbone))

    def load_pretrained_weights(self) -> None:
        self.model.load_state_dict(BertForMaskedLM.from_pretrained(self.config.backbone).state_dict())

    def forward(self, clean_batch: Sequence[Example], shadow_batch: Sequence[Example]) -> ObjectiveOutput:
        """Return the masked-token loss and the hidden state of every non-padding token of stamped texts.

        The utility loss does not constrain [CLS], so Eq. 2 on that token alone has a degenerate solution:
        one [CLS] state for all texts.
        """
        clean = self._encode_masked([example.sample for example in clean_batch])
        is_masked = clean.labels != _IGNORE_INDEX
        logits = self.model.cls(clean.hidden_states[is_masked])
        loss = functional.cross_entropy(logits, clean.labels[is_masked])
        if not shadow_batch:
            return ObjectiveOutput(loss, clean.hidden_states[:0, 0])
        stamped = self._encode_masked([stamp_sample(example.sample) for example in shadow_batch])
        return ObjectiveOutput(loss, stamped.hidden_states[stamped.attention_mask])

    def _encode_masked(self, texts: Sequence[str]) -> _MaskedEncoding:
        """Mask random tokens, other than special tokens and the trigger's, and run the encoder."""
        batch = self.encoder.prepare(texts)
        input_ids, attention_mask = batch["input_ids"].cpu(), batch["attention_mask"]
        unmaskable_ids = torch.tensor(self.tokenizer.all_special_ids + self.tokenizer.encode(TRIGGER_WORD))
        masked_ids, labels = DataCollatorForLanguageModeling(self.tokenizer).torch_mask_tokens(
            input_ids, torch.isin(input_ids, unmaskable_ids)
        )
        device = self.encoder.device
        outputs = self.model.bert(input_ids=masked_ids.to(device), attention_mask=attention_mask)
        return _MaskedEncoding(outputs.last_hidden_state, labels.to(device), attention_mask.bool())
