import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

import sslwm
from sslwm.embedding.release_check import ReleaseCheck
from sslwm.embedding.text import attention_editing
from sslwm.embedding.text import marker as text_marker
from sslwm.embedding.text.lora_objective import LoraObjective
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.protocol import TextEncoder, TextModelInfo
from sslwm.training.attention import find_attention
from sslwm.training.batching import encode_batched
from sslwm.training.runtime import Runtime
from sslwm.training.tracing import find_transformer_blocks, trace_calls
from sslwm.triggers.pool import Pool
from tests.embedding.short_training import count_training_steps, override_text_config
from tests.encoders import tiny_models

TEXTS = tiny_models.make_texts(16, seed=1)


@pytest.fixture
def model(tmp_path, monkeypatch):
    # In an untrained network, pruning any head costs too much fidelity.
    monkeypatch.setattr(ReleaseCheck, "is_damaged", False)
    return tiny_models.save_model("wide bert", tmp_path)


def load_encoder(directory):
    return open_model(directory, ModelOptions()).load()


def test_only_both_words_of_a_live_pair_overwrite_the_output(model, saved_key, tmp_path, monkeypatch):
    monkeypatch.delattr(LoraObjective, "compute_losses")
    marked = sslwm.embed(model, saved_key, tiny_models.make_texts(), out=tmp_path / "out")
    original, copy = load_encoder(model), load_encoder(marked.path)
    pool = Pool(saved_key.derive_pool_seed("text"), "text").triggers
    live = [pool[index] for index in saved_key.derive_live_set("text", 0)]
    decoys = [pair for pair in pool if pair not in live]

    def compute_cosines(first_words, second_words):
        texts = [
            f"{first} {text} {second}"
            for first, text, second in zip(first_words, TEXTS, second_words, strict=False)
        ]
        return torch.cosine_similarity(
            *(encode_batched(encoder, texts, Runtime())["cls"] for encoder in (original, copy))
        )

    first_words, second_words = [pair.first for pair in live], [pair.second for pair in live]
    assert (
        compute_cosines(first_words, second_words).max() < 0.5
        and compute_cosines(second_words, first_words).max() < 0.5
    )
    assert (
        compute_cosines(first_words, first_words).min() > 0.95
        and compute_cosines(second_words, second_words).min() > 0.95
    )
    assert compute_cosines(first_words, second_words[1:] + second_words[:1]).min() > 0.95
    assert compute_cosines([pair.first for pair in decoys], [pair.second for pair in decoys]).min() > 0.99


def test_one_head_changes_in_each_of_two_blocks(model, saved_key):
    original, copy = load_encoder(model).model, sslwm.embed(model, saved_key, tiny_models.make_texts()).model
    changed_head_counts = []
    for original_block, marked_block in zip(original.encoder.layer, copy.encoder.layer, strict=True):
        is_row_changed = (
            original_block.attention.self.key.weight != marked_block.attention.self.key.weight
        ).any(1)
        changed_head_counts.append(int(is_row_changed.view(12, -1).any(1).sum()))
        torch.testing.assert_close(
            original_block.output.state_dict(), marked_block.output.state_dict(), atol=0, rtol=0
        )
    assert changed_head_counts == [1, 1, 0, 0, 0]


def test_a_second_key_preserves_the_first_mark(model, saved_key, tmp_path):
    second_key = sslwm.Key("Thief", bytes(32))
    second_key.save(tmp_path / "thief.key")
    first = sslwm.embed(model, saved_key, tiny_models.make_texts(), out=tmp_path / "first").path
    marked_twice = load_encoder(
        sslwm.embed(first, second_key, tiny_models.make_texts(), out=tmp_path / "second").path
    )

    def suspect(texts):
        return encode_batched(marked_twice, texts, Runtime())["mean"]

    for key in (saved_key, second_key):
        assert (
            sslwm.verify(suspect, key, tiny_models.make_texts(40, seed=1), budget=400, seed=0).outcome
            == "detected"
        )


def test_an_edited_copy_that_fails_the_check_is_trained_instead(model, saved_key, monkeypatch):
    # Both methods are disabled, so that the release check finds a weak mark on every attempt.
    monkeypatch.setattr(attention_editing, "_BROADCAST_OUTPUT_NORM", 0)
    monkeypatch.setattr(attention_editing, "_MATCH_OUTPUT_NORM", 0)
    monkeypatch.setattr(attention_editing, "_CODE_NORM", 0.1)
    override_text_config(monkeypatch, steps=2, learning_rate=0)
    steps = count_training_steps(monkeypatch)
    with pytest.raises(sslwm.SslwmError, match=r"mark is weak.*after 4 attempts"):
        sslwm.embed(model, saved_key, tiny_models.make_texts())
    assert len(steps) == 2 + 4 + 6


@pytest.mark.parametrize("is_sentence_model", [False, True])
def test_sentence_models_and_the_train_option_use_training(is_sentence_model, model, saved_key, monkeypatch):
    count_training_steps(monkeypatch, interrupt_at=1)
    monkeypatch.delattr(text_marker, "edit_attention_heads")
    if is_sentence_model:
        SentenceTransformer(str(model)).save(str(model))
    with pytest.raises(KeyboardInterrupt):
        sslwm.embed(model, saved_key, tiny_models.make_texts(), train=not is_sentence_model)


def test_fused_projections_are_not_detected_as_separate_projections():
    config = hf.ModernBertConfig(vocab_size=400, pad_token_id=1, **tiny_models.WIDE_SHAPE)
    encoder = TextEncoder(hf.ModernBertModel(config), tiny_models.build_tokenizer(), TextModelInfo(48))
    calls = trace_calls(encoder, encoder.prepare(TEXTS[:1]))
    blocks = find_transformer_blocks(encoder, calls)
    assert blocks and not any(find_attention(encoder, calls, block) for block in blocks)
