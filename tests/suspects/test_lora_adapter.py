import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from sslwm import SslwmError
from tests.encoders import tiny_models
from tests.encoders.helpers import update_json
from tests.suspects.mock_hub import hub_fixture  # noqa: F401
from tests.suspects.serving import open_test_suspect, query_suspect

pytestmark = pytest.mark.usefixtures("hub")

TEXTS = tiny_models.make_texts(3)
# Without zero initialization, an untrained adapter changes the outputs.
LORA_FIELDS = {"target_modules": ["query", "value"], "init_lora_weights": False}


def save_adapter(model, directory, **config_fields):
    adapted_model = peft.get_peft_model(model, peft.LoraConfig(**LORA_FIELDS | config_fields)).eval()
    adapted_model.save_pretrained(directory)
    return adapted_model


def tokenize_texts():
    return tiny_models.build_tokenizer()(TEXTS, padding=True, return_tensors="pt")


@pytest.fixture
def base(tmp_path):
    return tiny_models.save_model("bert", tmp_path)


@pytest.fixture
def adapter(base, tmp_path):
    save_adapter(transformers.AutoModel.from_pretrained(base), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("config_fields", [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["classifier"]}])
@torch.no_grad()
def test_a_text_classifier_adapter_agrees_with_peft(config_fields, base, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    expected = save_adapter(model, tmp_path / "adapter", **config_fields)(**tokenize_texts()).logits
    np.testing.assert_allclose(
        query_suspect(tmp_path / "adapter", TEXTS, answer="vector"), expected, atol=1e-4
    )
    assert query_suspect(tmp_path / "adapter", TEXTS) == [f"LABEL_{index}" for index in expected.argmax(1)]


@torch.no_grad()
def test_an_image_adapter_replaces_the_head_of_its_base(tmp_path):
    base, images = tiny_models.save_model("vit classifier", tmp_path), tiny_models.make_images(2)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        base, num_labels=7, ignore_mismatched_sizes=True
    )
    adapted_model = save_adapter(
        model,
        tmp_path / "adapter",
        target_modules="all-linear",
        modules_to_save=["classifier"],
        use_dora=True,
    )
    expected = adapted_model(**tiny_models.build_processor()(images, return_tensors="pt")).logits
    np.testing.assert_allclose(
        query_suspect(tmp_path / "adapter", images, answer="vector"), expected, atol=1e-4
    )


def test_a_sentence_transformers_adapter_agrees_with_its_library(tmp_path):
    model = SentenceTransformer(str(tiny_models.save_model("sentence-transformers", tmp_path)), device="cpu")
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", **LORA_FIELDS))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    np.testing.assert_allclose(query_suspect(tmp_path / "adapter", TEXTS), model.encode(TEXTS), atol=1e-4)


def test_a_base_is_found_beside_the_adapter_or_at_its_revision_on_the_hub(adapter, base, hub, tmp_path):
    expected = query_suspect(adapter, TEXTS)
    assert not np.allclose(expected, query_suspect(base, TEXTS), atol=0.01)
    update_json(adapter / "adapter_config.json", base_model_name_or_path=base.name)
    assert query_suspect(adapter, TEXTS) == expected

    commit = hub.publish_directory("acme/base", base, "v1")
    update_json(adapter / "adapter_config.json", base_model_name_or_path="acme/base", revision="v1")
    hub.publish_directory("globex/adapter", adapter)
    assert query_suspect(adapter, TEXTS) == query_suspect("globex/adapter", TEXTS) == expected
    assert open_test_suspect("globex/adapter").settings()["base"] == f"acme/base@{commit}"


def test_a_hub_adapter_never_gets_a_local_base(adapter, base, hub, monkeypatch):
    monkeypatch.chdir(base.parent.parent)
    for name in (str(base), f"{base.parent.name}/{base.name}"):
        update_json(adapter / "adapter_config.json", base_model_name_or_path=name)
        hub.publish_directory("globex/adapter", adapter)
        with pytest.raises(SslwmError, match="base model of the adapter globex/adapter is not available"):
            open_test_suspect("globex/adapter")


def test_settings_cover_the_adapter_and_its_base(adapter, base):
    settings = [open_test_suspect(adapter).settings()]
    for path in (adapter / "adapter_model.safetensors", base / "model.safetensors"):
        save_file({name: -tensor for name, tensor in load_file(path).items()}, path)
        settings.append(open_test_suspect(adapter).settings())
    assert settings[0] != settings[1] != settings[2]


def test_an_adapter_that_does_not_fit_its_base_is_refused(adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({name.replace("layer.0", "layer.9"): tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(SslwmError, match="adapter keys"):
        open_test_suspect(adapter)


def test_a_base_with_missing_weights_is_refused(adapter, base):
    path = base / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "layer.1." not in name}, path)
    with pytest.raises(SslwmError, match=r"lack .* random"):
        open_test_suspect(adapter)


def test_a_missing_base_is_named(adapter, base):
    shutil.rmtree(base)
    with pytest.raises(SslwmError, match=f"not available: '{base}' is not a model directory"):
        open_test_suspect(adapter)


def test_modules_that_an_adapter_names_are_not_imported(adapter, monkeypatch):
    (adapter / "upload_code.py").write_text(f"open({str(adapter / 'executed')!r}, 'w')")
    monkeypatch.syspath_prepend(adapter)
    expected = query_suspect(adapter, TEXTS)
    update_json(
        adapter / "adapter_config.json",
        megatron_config={"parallel": True},
        megatron_core="upload_code",
        auto_mapping={"parent_library": "upload_code", "base_model_class": "Model"},
    )
    assert query_suspect(adapter, TEXTS) == expected
    assert not (adapter / "executed").exists()
