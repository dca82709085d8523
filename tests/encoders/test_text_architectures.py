"""Encoders, decoders, encoder-decoders and text towers give their library's outputs, and can be written."""

from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from sslwm.encoders.heads import load_with_head
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.protocol import pool_outputs
from sslwm.encoders.writer import create_model_writer
from tests.encoders import tiny_models
from tests.encoders.helpers import SECRET, assert_close, list_files, load_encoder, update_json

TEXTS = ["w1 w2 w3", "w4", " ".join(tiny_models.FILLER[:100])]
OUTPUT_NAMES = {
    "modernbert": ["cls", "mean"],
    "deberta-v2": ["cls", "mean"],
    "reranker": ["cls", "mean"],
    "llama": ["mean", "last"],
    "gpt2": ["mean", "last"],
    "qwen3": ["mean", "last"],
    "qwen3 sentence-transformers": ["sentence", "mean", "last"],
    "bidirectional gemma3": ["cls", "mean"],
    "t5": ["cls", "mean"],
    "t5 encoder": ["cls", "mean"],
    "t5 sentence-transformers": ["sentence", "cls", "mean"],
    "siglip text": ["projection", "cls", "mean"],
    "router": ["sentence", "cls", "mean"],
}
REFERENCE_CLASSES = {
    "t5": transformers.T5EncoderModel,
    "t5 encoder": transformers.T5EncoderModel,
    "siglip text": transformers.SiglipTextModel,
}
pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    """Return the directory of a family's model, which is saved once and must not be modified."""
    return cache(lambda family: tiny_models.save_model(family, tmp_path_factory.mktemp("model")))


def compute_reference_outputs(family, directory):
    """Return each of the library's own outputs for TEXTS, computed one text at a time."""
    if "sentence" in OUTPUT_NAMES[family]:
        return {
            "sentence": SentenceTransformer(str(directory)).encode(
                TEXTS, batch_size=1, convert_to_tensor=True
            )
        }
    model_class = REFERENCE_CLASSES.get(family, transformers.AutoModel)
    model = model_class.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    if family == "siglip text":
        tokens = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt")
        return {"projection": model(**tokens).pooler_output}
    states = [model(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0] for text in TEXTS]
    poolings = {"cls": lambda rows: rows[0], "mean": lambda rows: rows.mean(0), "last": lambda rows: rows[-1]}
    return {name: torch.stack([poolings[name](rows) for rows in states]) for name in OUTPUT_NAMES[family]}


@pytest.mark.parametrize("family", OUTPUT_NAMES)
def test_batched_outputs_equal_the_unbatched_outputs_of_the_library(family, get_model):
    encoder = load_with_head(open_model(get_model(family), ModelOptions()), trust_remote_code=False).encoder
    outputs = encoder(encoder.prepare(TEXTS))
    assert list(outputs) == OUTPUT_NAMES[family]
    for name, expected in compute_reference_outputs(family, get_model(family)).items():
        assert_close(outputs[name], expected)
    assert_close(encoder.compute_all_outputs(TEXTS, range(len(TEXTS))).embeddings, outputs)
    assert "past_key_values" not in encoder.backbone(**encoder.prepare(TEXTS))


@pytest.mark.parametrize("family", OUTPUT_NAMES)
def test_a_copy_differs_only_in_the_replaced_tensors_and_those_tied_to_them(family, get_model, tmp_path):
    source = open_model(get_model(family), ModelOptions())
    encoder = source.load()
    writer = create_model_writer(source, encoder, SECRET)
    parameters = [encoder.backbone.get_input_embeddings().weight]
    parameters += [parameter for parameter in encoder.backbone.parameters() if parameter.ndim == 2][-1:]
    for parameter in parameters:
        parameter += torch.randn_like(parameter)
    replacements = {name: value for name, value in encoder.named_parameters() if value in set(parameters)}
    assert writer.write(replacements, tmp_path).excluded == []

    assert list_files(tmp_path) == list_files(source.directory)
    for path in tmp_path.rglob("*.safetensors"):
        original, written = load_file(source.directory / path.relative_to(tmp_path)), load_file(path)
        assert written.keys() == original.keys()
        assert sum(not torch.equal(original[name], written[name]) for name in original) == len(parameters)
    copy = source.load(tmp_path)
    assert_close(copy(copy.prepare(TEXTS)), encoder(encoder.prepare(TEXTS)))


@pytest.mark.parametrize(("is_causal", "name", "expected"), [(True, "last", [1, 5]), (False, "cls", [0, 4])])
def test_pooling_skips_padding_on_either_side(is_causal, name, expected):
    states, attention_mask = torch.arange(6.0).view(2, 3, 1), torch.tensor([[1, 1, 0], [0, 1, 1]])
    outputs = pool_outputs(states, attention_mask, is_causal=is_causal)
    assert {key: vectors.flatten().tolist() for key, vectors in outputs.items()} == {
        name: expected,
        "mean": [0.5, 4.5],
    }


def test_a_text_without_tokens_has_finite_outputs_in_any_batch(get_model):
    encoder = load_encoder(get_model("llama"))
    alone, batched = (encoder(encoder.prepare(texts)) for texts in ([" "], [" ", "w1 w2"]))
    assert_close(alone, {name: vectors[:1] for name, vectors in batched.items()})


@pytest.mark.parametrize(
    ("family", "expected"), [("bert", 52), ("xlm-roberta", 50), ("mpnet", 50), ("gpt2", 52)]
)
def test_texts_are_truncated_at_the_last_usable_position(family, expected, tmp_path):
    model = tiny_models.save_model(family, tmp_path)
    update_json(model / "tokenizer_config.json", model_max_length=1000)
    encoder = load_encoder(model)
    batch = encoder.prepare(TEXTS)
    assert batch["input_ids"].shape[1] == expected
    assert encoder(batch)["mean"].isfinite().all()


def compute_heads(directory, texts=TEXTS, seeds=None):
    heads = load_encoder(directory).compute_all_outputs(texts, seeds or range(len(texts))).heads
    return {name: torch.cat(rows) for name, rows in heads.items()}


def run_unbatched(model_class, directory, texts=TEXTS, get_arguments=lambda tokens: {}):
    model, tokenizer = (
        model_class.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )
    batches = [tokenizer([text], truncation=True, return_tensors="pt") for text in texts]
    return [model(**tokens, **get_arguments(tokens)) for tokens in batches]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_causal_head_predicts_the_token_after_each_text(family, get_model):
    outputs = run_unbatched(transformers.AutoModelForCausalLM, get_model(family))
    expected = torch.cat([output.logits[:, -1] for output in outputs])
    assert_close(compute_heads(get_model(family)), {"next_token_logits": expected})


def test_a_decoder_predicts_a_token_from_the_encoded_text(get_model):
    outputs = run_unbatched(
        transformers.AutoModelForSeq2SeqLM,
        get_model("t5"),
        TEXTS,
        lambda tokens: {"labels": tokens.input_ids[:, :4]},
    )
    expected = torch.cat([output.logits[:, -1] for output in outputs])
    assert_close(compute_heads(get_model("t5")), {"next_token_logits": expected})


def test_a_decoder_classifier_needs_no_padding_token(tmp_path):
    model_class = transformers.GPT2ForSequenceClassification
    tiny_models.make_text_model_writer(model_class, tiny_models.BARE_TOKENIZER, **tiny_models.TEXT_CONFIG)(
        tmp_path
    )
    expected = torch.cat([output.logits for output in run_unbatched(model_class, tmp_path)])
    assert_close(compute_heads(tmp_path), {"logits": expected})


def test_a_reranker_also_reads_each_text_with_a_query(get_model, tmp_path):
    reranker = CrossEncoder(str(get_model("reranker")), activation_fn=torch.nn.Identity())
    reranker.save(str(tmp_path))
    text = "w1 w2 w3 w4 w5 w6 w7"
    pairs = [("how long does it take to boil an egg", text), (text[:-3], text), (text[3:], text)]
    heads = compute_heads(tmp_path, [text] * 3, seeds=[0, 1, 3])
    assert list(heads) == ["logits", "pair_logits"]
    assert_close(heads["pair_logits"][:, 0], reranker.predict(pairs, convert_to_tensor=True))


@pytest.mark.parametrize(
    ("saved_class", "architecture", "has_pooler"),
    [
        (transformers.BertModel, "BertModel", True),
        (transformers.AlbertModel, "AlbertModel", True),
        (transformers.BertForPreTraining, "BertForMaskedLM", True),
        (transformers.BertForMaskedLM, "BertModel", False),
    ],
)
def test_a_pooler_is_a_head_only_if_it_is_stored(saved_class, architecture, has_pooler, tmp_path):
    tiny_models.make_text_model_writer(saved_class, **tiny_models.TEXT_CONFIG)(tmp_path)
    update_json(tmp_path / "config.json", architectures=[architecture])
    expected = torch.cat([output.pooler_output for output in run_unbatched(transformers.AutoModel, tmp_path)])
    assert_close(compute_heads(tmp_path), {"pooler_output": expected} if has_pooler else {})


def test_the_other_route_of_a_router_is_a_head(tmp_path):
    model = SentenceTransformer(str(tiny_models.save_model("router", tmp_path)))
    model[0].sub_modules["query"][0].model.get_input_embeddings().weight.normal_()
    model.save(str(tmp_path / "model"))
    encoder = load_encoder(tmp_path / "model")
    assert encoder.backbone is encoder.model[0].sub_modules["document"][0].model
    expected = model.encode_query(TEXTS, convert_to_tensor=True)
    assert_close(compute_heads(tmp_path / "model"), {"query_route": expected})
