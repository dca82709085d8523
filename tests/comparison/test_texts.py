import json
import math
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestNeighbors

import sslwm
from sslwm.comparison import batching, retrieval
from sslwm.comparison.runner import compare_encoders
from sslwm.encoders.protocol import TextEncoder
from tests.comparison.models import (
    DAMAGED_TEXT,
    MASK_TOKEN,
    RARE_WORD,
    run_unbatched,
    save_text_model,
    write_damaged_copy,
    write_modified_copy,
)
from tests.encoders import tiny_models
from tests.encoders.helpers import load_encoder, update_json

RELEASED_COPIES = Path(__file__).parents[1] / "fixtures/0.3.0"
DAMAGED_INDEX = 17
TEXTS = tiny_models.make_texts(60)
TEXTS[DAMAGED_INDEX] = DAMAGED_TEXT
PAIRS = list(zip(tiny_models.make_texts(60, seed=1), TEXTS, strict=True))
compare = partial(sslwm.fidelity, progress=False)


def compute_cosines(original_vectors, copy_vectors):
    return cosine_similarity(original_vectors, copy_vectors).diagonal()


def compute_overlap(*vector_sets):
    neighbours = [
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(vectors).kneighbors(return_distance=False)
        for vectors in vector_sets
    ]
    return np.mean([len(set(first) & set(second)) / 10 for first, second in zip(*neighbours, strict=True)])


def pool_unbatched(directory, texts, output_name="mean"):
    states = [output.last_hidden_state[0].double().numpy() for output in run_unbatched(directory, texts)]
    return np.array([state[0] if output_name == "cls" else state.mean(0) for state in states])


def assert_head_matches(head, original_logits, copy_logits):
    """Each of the two lists has an array (positions, logit_count) per input."""
    standard_deviation = np.sqrt(np.concatenate(original_logits).var(0, dtype=np.float64).mean())
    changes = [
        np.abs(first - second).max() for first, second in zip(original_logits, copy_logits, strict=True)
    ]
    assert head.standard_deviation == pytest.approx(standard_deviation, rel=1e-3)
    assert head.max_change == pytest.approx(max(changes) / standard_deviation, rel=1e-3)
    assert head.median_change == pytest.approx(np.median(changes) / standard_deviation, rel=1e-2)
    assert head.worst_inputs[0].name == f"item {np.argmax(changes)}"
    assert head.worst_inputs[0].value == pytest.approx(head.max_change)


@pytest.mark.parametrize("output_name", ["cls", "mean"])
def test_every_statistic_matches_an_independent_computation(original, noisy_copy, output_name, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_CHUNK_INPUTS", 25)
    result = compare(original, noisy_copy, TEXTS, batch_size=7)
    vectors = [pool_unbatched(model, TEXTS, output_name) for model in (original, noisy_copy)]
    cosines = compute_cosines(*vectors)
    ascending = np.sort(cosines)
    spread = np.sqrt(np.square(vectors[0] - vectors[0].mean(0)).sum(1).mean())
    embedding, approx = result.embeddings[output_name], partial(pytest.approx, abs=1e-6)
    assert (set(result.embeddings), set(result.heads)) == ({"cls", "mean"}, {"pooler_output"})
    assert (result.input_count, result.retrieval_subset_size, result.max_tokens) == (60, 60, 48)
    assert embedding.min_cosine == approx(ascending[0])
    assert embedding.percentiles == approx({"0.1": ascending[0], "1": ascending[0], "5": ascending[2]})
    assert (embedding.median_cosine, embedding.mean_cosine) == approx((np.median(cosines), cosines.mean()))
    assert embedding.counts_below == {"0.97": sum(cosines < 0.97), "0.9": sum(cosines < 0.9)}
    max_distance = np.linalg.norm(vectors[0] - vectors[1], axis=1).max()
    assert embedding.max_distance == pytest.approx(max_distance / spread, rel=1e-4)
    assert embedding.retrieval_overlap == pytest.approx(compute_overlap(*vectors))
    assert embedding.retrieval_overlap < 1
    assert {worst.name: worst.value for worst in embedding.worst_inputs} == approx(
        {f"item {index}": cosines[index] for index in cosines.argsort()[:5]}
    )
    assert [worst.value for worst in embedding.worst_inputs] == approx(ascending[:5].tolist())


def test_one_damaged_text_among_thousands_is_named(original, damaged_copy, tmp_path):
    lines = tiny_models.make_texts(2100)
    lines[2050] = DAMAGED_TEXT
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    result = compare(original, damaged_copy, tmp_path / "corpus.txt")
    embedding = result.embeddings["mean"]
    assert (result.input_count, result.retrieval_subset_size) == (2100, 2000)
    assert embedding.counts_below == {"0.97": 1, "0.9": 1}
    assert embedding.median_cosine == embedding.worst_inputs[1].value == 1
    assert embedding.worst_inputs[0].name == f"{tmp_path / 'corpus.txt'} line 2051"
    assert (embedding.worst_inputs[0].excerpt, result.min_cosine) == (DAMAGED_TEXT, embedding.min_cosine)


def test_texts_are_read_up_to_the_maximum_length_of_the_model(original, damaged_copy):
    # 46 words fit between the two special tokens. The spaces take no token.
    texts = [f"{'w1 ' * word_count}{' ' * 5000}{RARE_WORD}" for word_count in (46, 45)]
    worst_inputs = compare(original, damaged_copy, texts).embeddings["mean"].worst_inputs
    assert [(worst.name, worst.value < 1) for worst in worst_inputs] == [("item 1", True), ("item 0", False)]
    assert worst_inputs[0].excerpt == texts[1][:80] + "…"


def test_a_released_copy_is_identical_to_itself():
    result = compare(RELEASED_COPIES / "text-copy", RELEASED_COPIES / "text-copy", TEXTS)
    for embedding in result.embeddings.values():
        assert (embedding.min_cosine, embedding.max_distance, embedding.retrieval_overlap) == (1, 0, 1)


def test_the_copy_uses_its_own_preprocessing(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    update_json(copy / "tokenizer_config.json", model_max_length=8)
    expected = compute_cosines(pool_unbatched(original, TEXTS), pool_unbatched(copy, TEXTS)).min()
    assert compare(original, copy, TEXTS).embeddings["mean"].min_cosine == pytest.approx(expected, abs=1e-6)
    assert expected < 0.97


def test_a_scaled_output_changes_the_distance_and_not_the_cosine(original, tmp_path):
    def double_outputs(tensors):
        tensors["encoder.layer.0.output.LayerNorm.weight"] *= 2

    copy = write_modified_copy(original, tmp_path / "copy", double_outputs)
    embedding = compare(original, copy, TEXTS).embeddings["mean"]
    assert (embedding.min_cosine, embedding.max_distance > 1) == (1, True)


def test_an_enclosing_autocast_does_not_lower_the_precision(original, noisy_copy):
    with torch.autocast("cpu", torch.bfloat16):
        result = compare(original, noisy_copy, TEXTS)
    assert result == compare(original, noisy_copy, TEXTS)


def test_limit_selects_rows_of_all_sources_by_seed(original, noisy_copy):
    def list_compared_names(seed):
        result = compare(original, noisy_copy, [TEXTS[:30], TEXTS[30:]], limit=20, seed=seed, worst=60)
        assert (result.total_row_count, result.selected_row_count, result.input_count) == (60, 20, 20)
        return {worst.name for worst in result.embeddings["mean"].worst_inputs}

    names = list_compared_names(0)
    assert names == list_compared_names(0) != list_compared_names(1)
    assert {name.partition(" item")[0] for name in names} == {"list 0", "list 1"}


def test_the_retrieval_subset_is_independent_of_order_and_duplicates(original, noisy_copy, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_SUBSET_SIZE", 30)
    results = [compare(original, noisy_copy, texts, batch_size=8) for texts in (TEXTS, 2 * TEXTS[::-1])]
    assert [(result.input_count, result.retrieval_subset_size) for result in results] == [(60, 30), (120, 30)]
    assert results[0].embeddings["mean"].retrieval_overlap == results[1].embeddings["mean"].retrieval_overlap


def test_the_retrieval_subset_keeps_the_vectors_of_the_lowest_hashes(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_SUBSET_SIZE", 30)
    generator = torch.Generator().manual_seed(0)
    original_vectors, noise = torch.randn(2, 100, 8, generator=generator)
    hashes, subset = torch.randperm(100, generator=generator), retrieval.RetrievalSubset()
    vector_sets = (original_vectors, original_vectors + noise)
    for indices in torch.arange(100).split(7):
        subset.add_batch(hashes[indices].tolist(), *({"mean": vectors[indices]} for vectors in vector_sets))
    expected = compute_overlap(*(vectors[hashes < 30].numpy() for vectors in vector_sets))
    assert subset.compute_overlap("mean") == pytest.approx(expected)


def test_a_sentence_encoder_embeds_each_text_of_a_pair_with_its_prompt(tmp_path):
    original = tiny_models.save_model("sentence-transformers", tmp_path)
    copy = write_damaged_copy(original, tmp_path / "copy", noise_std=0.01)
    texts = [text for pair in PAIRS for text in pair]
    cosines = compute_cosines(*(SentenceTransformer(str(model)).encode(texts) for model in (original, copy)))
    result = compare(original, copy, PAIRS)
    assert (list(result.embeddings), result.input_count) == (["sentence", "cls", "mean"], 120)
    assert result.embeddings["sentence"].mean_cosine == pytest.approx(cosines.mean(), abs=1e-6)
    assert result.embeddings["mean"].worst_inputs[0].name == f"item {DAMAGED_INDEX}, second text"


@pytest.mark.parametrize(
    ("model_class", "label_count", "samples", "field_names"),
    [
        (transformers.BertForSequenceClassification, 1, PAIRS, ["logits"]),
        (transformers.RobertaForSequenceClassification, 3, TEXTS, ["logits"]),
        (transformers.BertForTokenClassification, 3, TEXTS, ["logits"]),
        (transformers.BertForQuestionAnswering, 2, PAIRS, ["start_logits", "end_logits"]),
    ],
)
def test_task_heads_match_an_independent_computation(
    tmp_path, model_class, label_count, samples, field_names
):
    original = save_text_model(
        tmp_path / "original", model_class, num_labels=label_count, initializer_range=0.3
    )
    copy = write_damaged_copy(original, tmp_path / "copy", noise_std=0.01)
    result = compare(original, copy, samples)
    expected_outputs = [run_unbatched(model, samples, model_class) for model in (original, copy)]
    assert list(result.heads) == field_names
    for name, head in result.heads.items():
        logit_count = label_count if name == "logits" else 1
        logits = (
            [output[name].reshape(-1, logit_count).numpy() for output in each] for each in expected_outputs
        )
        assert_head_matches(head, *logits)
    cosines = compute_cosines(pool_unbatched(original, samples), pool_unbatched(copy, samples))
    assert result.embeddings["mean"].min_cosine == pytest.approx(cosines.min(), abs=1e-6)


@pytest.mark.parametrize(
    "model_class",
    [
        transformers.BertForMaskedLM,
        transformers.BertForPreTraining,
        transformers.RobertaForMaskedLM,
        transformers.DebertaV2ForMaskedLM,
    ],
)
def test_masked_word_logits_match_an_independent_computation(tmp_path, model_class):
    original = save_text_model(tmp_path / "original", model_class, initializer_range=0.3)
    copy = write_damaged_copy(original, tmp_path / "copy", scale=1, noise_std=0.01)
    # Each text has one ordinary token, which is therefore the masked one. The others are unknown words.
    positions = range(1, 13)
    texts = [f"{'zzz ' * (position - 1)}w{position} zzz" for position in positions]
    masked_texts = [f"{'zzz ' * (position - 1)}{MASK_TOKEN} zzz" for position in positions]
    logits = (
        [
            output[0][:, position].numpy()
            for output, position in zip(
                run_unbatched(model, masked_texts, model_class), positions, strict=True
            )
        ]
        for model in (original, copy)
    )
    assert_head_matches(compare(original, copy, texts).heads["masked_word_logits"], *logits)


def test_a_head_that_cannot_be_run_is_reported_and_omitted(original, tmp_path, caplog):
    without_mask_token = tiny_models.save_model("bert with a tied head", tmp_path)
    without_weights = shutil.copytree(original, tmp_path / "headless")
    update_json(without_weights / "config.json", architectures=["BertForMaskedLM"])
    for model, cause in ((without_mask_token, "cannot be run"), (without_weights, "weights lack cls.")):
        result = compare(model, model, TEXTS[:3])
        assert (result.heads.keys() - {"pooler_output"}, result.min_cosine, cause in caplog.text) == (
            set(),
            1,
            True,
        )


@pytest.mark.parametrize("is_original_damaged", [False, True])
def test_nan_outputs_count_as_worst(tmp_path, is_original_damaged):
    intact = save_text_model(tmp_path / "intact", transformers.BertForSequenceClassification)
    models = [intact, write_damaged_copy(intact, tmp_path / "damaged", scale=math.nan)]
    result = compare(*(models[::-1] if is_original_damaged else models), TEXTS)
    embedding, head = result.embeddings["mean"], result.heads["logits"]
    assert (embedding.min_cosine, embedding.median_cosine, embedding.max_distance) == (-1, 1, math.inf)
    assert (embedding.non_finite_count, embedding.counts_below) == (1, {"0.97": 1, "0.9": 1})
    assert 0.9 < embedding.retrieval_overlap <= 59 / 60
    assert (head.non_finite_count, head.max_change, head.median_change) == (1, math.inf, 0)
    assert embedding.worst_inputs[0].name == head.worst_inputs[0].name == f"item {DAMAGED_INDEX}"
    assert json.loads(result.model_dump_json())["heads"]["logits"]["max_change"] == "Infinity"
    assert sslwm.FidelityResult.model_validate_json(result.model_dump_json()) == result


def test_one_input_has_no_spread_and_no_neighbours(tmp_path):
    original = save_text_model(tmp_path / "original", transformers.BertForSequenceClassification)
    result = compare(original, write_damaged_copy(original, tmp_path / "copy"), [DAMAGED_TEXT])
    embedding, head = result.embeddings["mean"], result.heads["logits"]
    assert embedding.min_cosine == embedding.median_cosine < 0.9
    assert (embedding.max_distance, embedding.retrieval_overlap) == (None, None)
    assert (head.standard_deviation, head.max_change) == (0, None)


def test_modules_in_memory_give_the_same_result_as_their_directories(original, noisy_copy):
    modules = [transformers.AutoModel.from_pretrained(model) for model in (original, noisy_copy)]
    result = compare(*modules, TEXTS, preprocess=transformers.AutoTokenizer.from_pretrained(original))
    assert result.embeddings == compare(original, noisy_copy, TEXTS).embeddings


def test_loaded_encoders_give_the_same_result_as_their_directories(original, noisy_copy):
    result = compare_encoders(load_encoder(original), load_encoder(noisy_copy), TEXTS)
    expected = compare(original, noisy_copy, TEXTS)
    assert (result.embeddings, result.heads) == (expected.embeddings, expected.heads)


def test_models_that_are_not_comparable_are_refused(original, tmp_path):
    wider = save_text_model(tmp_path / "wider", hidden_size=48)
    classifier = save_text_model(tmp_path / "classifier", transformers.BertForSequenceClassification)
    for copy, message in (
        (wider, "original has cls of width 32, mean of width 32, .*, and .*wider has cls of width 48"),
        (classifier, "different outputs.*logits of width 2"),
        (RELEASED_COPIES / "image-copy", "original reads texts, and .*image-copy reads images"),
        (tmp_path / "missing", "There is no model at"),
    ):
        with pytest.raises(sslwm.SslwmError, match=message):
            compare(original, copy, TEXTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "no samples in the list: it is empty"),
        ({"data": ["x " * 100_000]}, "skipped 'item 0' .over 100,000 characters"),
        ({"data": tiny_models.make_images(2)}, "read texts, but --data has images"),
        ({"data": [TEXTS, tiny_models.make_images(2)]}, "mixes images and texts"),
        ({"limit": 0}, r"limit \(--limit\) must be at least 1, not 0"),
        ({"worst": -1}, r"worst \(--worst\) must be at least 0, not -1"),
        ({"batch_size": 0}, r"batch_size \(--batch-size\) must be at least 1, not 0"),
    ],
)
def test_invalid_arguments_are_refused(original, arguments, message):
    with pytest.raises(sslwm.SslwmError, match=message):
        compare(original, original, **{"data": TEXTS} | arguments)


def test_a_model_that_fails_on_an_input_is_named(original, tmp_path):
    copy = save_text_model(tmp_path / "copy", type_vocab_size=1)
    with pytest.raises(sslwm.SslwmError, match=r"copy fails on the batch that holds 'item 1' .IndexError"):
        compare(original, copy, ["w1 w2", ("w1", "w2")], batch_size=1)


def test_a_token_without_an_embedding_is_named_with_its_input(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy)
    tokenizer.add_tokens(["outofrange"])
    tokenizer.save_pretrained(copy)
    with pytest.raises(sslwm.SslwmError, match=r"copy fails .* 'item 1'\. The tokenizer .* 'outofrange'"):
        compare(original, copy, ["w1 w2", "w1 outofrange"], batch_size=1)


def test_running_out_of_memory_names_the_batch_size(original, monkeypatch):
    monkeypatch.setattr(TextEncoder, "pool_tokens", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(sslwm.SslwmError, match=r"Out of memory .* \(--batch-size\), now 9"):
        compare(original, original, TEXTS, batch_size=9)
