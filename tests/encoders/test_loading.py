"""Text encoders load as their own library runs them, whatever their configs and tokenizers declare."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import sslwm
from sslwm import SslwmError
from tests.embedding.short_training import override_text_config, shorten_training
from tests.encoders import tiny_models
from tests.encoders.helpers import list_files, load_encoder, update_json, write_copy
from tests.suspects.serving import query_suspect

TEXTS = tiny_models.make_texts()
FAMILIES = ("bert", "sentence-transformers")
REMOTE_CODE = """
from transformers import BertForMaskedLM, BertModel
class CustomModel(BertModel): pass
class CustomForMaskedLM(BertForMaskedLM): pass
"""


@pytest.fixture
def minimal_training(monkeypatch):
    shorten_training(monkeypatch)
    override_text_config(monkeypatch, steps=2)


def update_weights(directory, transform):
    path = directory / "model.safetensors"
    save_file(transform(load_file(path)), path, {"format": "pt"})


def add_tokens(directory, tokens, **special_tokens):
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.add_tokens(tokens)
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save_pretrained(directory)
    return tokenizer


@pytest.mark.usefixtures("minimal_training")
@pytest.mark.parametrize("family", FAMILIES)
def test_unused_tokens_without_an_embedding_do_not_change_the_copy(family, saved_key, tmp_path):
    model = tiny_models.save_model(family, tmp_path)
    expected = sslwm.embed(model, saved_key, TEXTS).report.digests
    add_tokens(model, [f"<extra{index}>" for index in range(500)])
    same_key = sslwm.Key(saved_key.owner, saved_key.secret)
    same_key.save(tmp_path / "other" / "acme.key")
    assert sslwm.embed(model, same_key, TEXTS).report.digests == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padding_token_needs_no_embedding(family, tmp_path):
    model = tiny_models.save_model(family, tmp_path)
    expected = query_suspect(model, TEXTS[:4])
    add_tokens(model, [], pad_token="<padding>")
    np.testing.assert_allclose(query_suspect(model, TEXTS[:4]), expected, atol=1e-5)


@pytest.mark.parametrize("family", [*FAMILIES, "module"])
@pytest.mark.parametrize("affected_count", [1, len(TEXTS)])
def test_a_used_token_without_an_embedding_is_named_before_an_index_is_reserved(
    family, affected_count, saved_key, tmp_path
):
    model = tiny_models.save_model("bert" if family == "module" else family, tmp_path)
    tokenizer, options = add_tokens(model, ["<url>"]), {}
    if family == "module":
        model, options = BareModule(transformers.BertModel.from_pretrained(model)), {"preprocess": tokenizer}
    texts = [f"<url> {text}" for text in TEXTS[:affected_count]] + TEXTS[affected_count:]
    with pytest.raises(SslwmError, match=rf"'<url>'.* only {len(tokenizer) - 1} rows.*resize_token_embed"):
        sslwm.embed(model, saved_key, texts, **options)
    assert saved_key.ledger.list_copies() == []


class BareModule(torch.nn.Module):
    """A text encoder without a config or `save_pretrained`."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, **batch):
        return self.backbone(**batch)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("config_fields", "stored_dtype"),
    [
        ({"dtype": "float16"}, torch.float32),
        ({"dtype": None, "torch_dtype": "bfloat16"}, torch.float32),
        ({"dtype": "bfloat16"}, torch.float16),
        ({"dtype": "float32"}, torch.float16),
        ({"dtype": "float32"}, torch.bfloat16),
        ({"dtype": "float16"}, torch.float16),
    ],
    ids=str,
)
def test_weights_load_exactly_whatever_dtype_the_config_names(family, config_fields, stored_dtype, tmp_path):
    model = tiny_models.save_model(family, tmp_path)
    update_weights(model, lambda weights: {name: value.to(stored_dtype) for name, value in weights.items()})
    expected = load_encoder(model).state_dict()
    update_json(model / "config.json", **config_fields)
    torch.testing.assert_close(load_encoder(model).state_dict(), expected, atol=0, rtol=0)
    write_copy(model, tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert {tensor.dtype for tensor in written.values()} == {stored_dtype}
    assert (tmp_path / "out" / "config.json").read_bytes() == (model / "config.json").read_bytes()


@pytest.mark.usefixtures("minimal_training")
def test_a_copy_is_detected_when_its_licensee_loads_it_in_the_dtype_of_its_config(saved_key, tmp_path):
    model = tiny_models.save_model("wide bert", tmp_path)
    update_json(model / "config.json", dtype="bfloat16")
    sslwm.embed(model, saved_key, TEXTS, "Beta", tmp_path / "out")
    copy, tokenizer = transformers.AutoModel.from_pretrained(tmp_path / "out"), tiny_models.build_tokenizer()
    assert copy.dtype == torch.bfloat16

    @torch.no_grad()
    def predict(texts):
        return copy(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state[:, 0].float()

    verdict = sslwm.verify(predict, saved_key, TEXTS[:40], budget=400, seed=0)
    assert (verdict.outcome, verdict.licensee) == ("detected", "Beta")


@pytest.mark.parametrize("pooling_mode", ["mean", "cls", "max", "weightedmean"])
@pytest.mark.parametrize(
    ("include_prompt", "truncate_dim", "has_router"),
    [(False, None, False), (True, 24, False), (False, 24, True)],
)
def test_sentence_vectors_equal_those_of_encode(
    pooling_mode, include_prompt, truncate_dim, has_router, tmp_path
):
    backbone = tiny_models.save_model("bert", tmp_path)

    def create_tower():
        pooling = modules.Pooling(128, pooling_mode, include_prompt=include_prompt)
        return [modules.Transformer(str(backbone)), pooling]

    tower = (
        [modules.Router.for_query_document(create_tower(), create_tower())] if has_router else create_tower()
    )
    SentenceTransformer(
        modules=[*tower, modules.Normalize()],
        prompts={"query": "w1 w2 w3 "},
        default_prompt_name="query",
        truncate_dim=truncate_dim,
    ).save(str(tmp_path / "model"))
    texts = [*TEXTS[:4], "w4", " ".join(TEXTS[:10])]
    expected = SentenceTransformer(str(tmp_path / "model")).encode(texts)
    assert expected.shape == (len(texts), truncate_dim or 128)
    np.testing.assert_allclose(query_suspect(tmp_path / "model", texts), expected, atol=1e-5)


@pytest.mark.usefixtures("minimal_training")
def test_a_model_that_excludes_its_prompt_and_truncates_is_marked(saved_key, tmp_path):
    model = tiny_models.save_model("sentence-transformers", tmp_path)
    update_json(model / "1_Pooling" / "config.json", include_prompt=False)
    update_json(model / "config_sentence_transformers.json", truncate_dim=24)
    marked = sslwm.embed(model, saved_key, TEXTS, out=tmp_path / "out")
    expected = marked.model.encode(TEXTS[:4])
    assert expected.shape == (4, 24)
    np.testing.assert_allclose(query_suspect(marked.path, TEXTS[:4]), expected, atol=1e-5)


@pytest.mark.parametrize("family", [*FAMILIES, "bert with a tied head", "roberta classifier"])
def test_a_native_architecture_needs_no_remote_code(family, tmp_path):
    model = tiny_models.save_model(family, tmp_path)
    expected = query_suspect(model, TEXTS[:2])
    (model / "custom.py").write_text("raise AssertionError('remote code ran')")
    update_json(model / "config.json", auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})
    assert query_suspect(model, TEXTS[:2]) == expected
    assert write_copy(model, tmp_path / "out") == set()
    assert "custom.py" in list_files(tmp_path / "out")


ARCHITECTURE_CHANGES = {
    "missing tensor": lambda weights: {name: weights[name] for name in weights if "position" not in name},
    "additional tensor": lambda weights: weights | {"encoder.layer.0.gate.weight": torch.ones(4, 4)},
    "other shape": lambda weights: weights | {"encoder.layer.0.intermediate.dense.bias": torch.ones(256)},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("change", ARCHITECTURE_CHANGES)
def test_a_modified_architecture_with_a_native_model_type_needs_its_code(family, change, tmp_path):
    model = tiny_models.save_model(family, tmp_path)
    update_weights(model, ARCHITECTURE_CHANGES[change])
    update_json(model / "config.json", auto_map={"AutoModelForMaskedLM": "custom.Model"})
    with pytest.raises(SslwmError, match="--trust-remote-code"):
        load_encoder(model)


@pytest.mark.parametrize(
    ("auto_class", "class_name"),
    [("AutoModel", "CustomModel"), ("AutoModelForMaskedLM", "CustomForMaskedLM")],
)
def test_trusted_remote_code_replaces_the_native_class(auto_class, class_name, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = tiny_models.save_model("bert with a tied head", tmp_path)
    (model / "custom.py").write_text(REMOTE_CODE)
    update_json(model / "config.json", auto_map={auto_class: f"custom.{class_name}"})
    assert type(load_encoder(model, trust_remote_code=True).model).__name__ == class_name
    assert type(load_encoder(model).model) is transformers.BertForMaskedLM
