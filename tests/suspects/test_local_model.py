import json

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from sslwm import SslwmError
from sslwm.suspects.loading import open_encoder_suspect
from sslwm.suspects.options import SuspectOptions
from tests.encoders import tiny_models
from tests.encoders.helpers import update_json
from tests.suspects.serving import IMAGES, PAIRS, TEXTS, open_test_suspect, query_suspect

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
HEAD_CONFIG = {"id2label": dict(enumerate("abcde")), "initializer_range": 1.0}


def save_bert(model_class, directory, seed=0):
    torch.manual_seed(seed)
    model_class(transformers.BertConfig(**TINY_CONFIG, **HEAD_CONFIG)).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(directory)
    return directory


def test_a_text_classifier_agrees_with_its_pipeline(tmp_path):
    directory = save_bert(transformers.BertForSequenceClassification, tmp_path)
    pipeline = transformers.pipeline("text-classification", str(directory))
    assert query_suspect(directory, TEXTS) == query_suspect(pipeline, TEXTS)
    assert len(set(query_suspect(directory, TEXTS))) > 1
    assert query_suspect(directory, PAIRS) == [pipeline(pair._asdict())["label"] for pair in PAIRS]
    assert np.shape(query_suspect(directory, ["word " * 1000], answer="vector")) == (1, 5)
    with pytest.raises(SslwmError, match="reads text, but the samples are image"):
        query_suspect(directory, IMAGES)


def test_a_headless_encoder_gives_vectors_and_its_settings_follow_its_weights(tmp_path):
    directory = save_bert(transformers.BertModel, tmp_path)
    assert query_suspect(directory, TEXTS)[0] == pytest.approx(
        query_suspect(directory, TEXTS[:1])[0], abs=1e-4
    )
    original_settings = open_test_suspect(directory).settings()
    assert (
        open_test_suspect(save_bert(transformers.BertModel, tmp_path, seed=1)).settings() != original_settings
    )


def test_a_sentence_encoder_from_the_hub_gives_its_embeddings():
    cat, kitten, tax = np.array(query_suspect(MINILM, ["a cat", "a kitten", "income tax"]))
    assert cat @ kitten > cat @ tax + 0.3


def test_transformers_image_models_give_labels_or_vectors(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(**TINY_CONFIG, **HEAD_CONFIG, image_size=32)
    for model_class in (transformers.ViTForImageClassification, transformers.ViTModel):
        model_class(config).save_pretrained(tmp_path / model_class.__name__)
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(
            tmp_path / model_class.__name__
        )
    classifier = str(tmp_path / "ViTForImageClassification")
    assert query_suspect(classifier, IMAGES) == query_suspect(
        transformers.pipeline("image-classification", classifier), IMAGES
    )
    assert np.shape(query_suspect(tmp_path / "ViTModel", IMAGES)) == (3, 8)


@pytest.mark.parametrize("class_count", [0, 5])
def test_a_timm_model_agrees_with_its_library(tmp_path, class_count):
    model = timm.create_model("test_resnet", num_classes=class_count).eval()
    config = {
        "architecture": "test_resnet",
        "num_classes": class_count,
        "pretrained_cfg": model.pretrained_cfg,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def predict(batch):
        output = model(torch.stack([transform(image) for image in batch]))
        return list(output.argmax(1)) if class_count else output

    assert query_suspect(tmp_path, IMAGES) == query_suspect(predict, IMAGES)


def test_remote_code_is_not_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({}, tmp_path / "model.safetensors")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with pytest.raises(SslwmError, match=r"Cannot load the model.*module:function"):
        open_test_suspect(tmp_path)
    assert not (tmp_path / "executed").exists()


def test_a_directory_without_a_model_is_refused(tmp_path):
    with pytest.raises(SslwmError, match=r"has no safetensors or PyTorch weights\. Check the name"):
        open_test_suspect(tmp_path)


def remove_tensors(path, name_fragment):
    save_file({name: tensor for name, tensor in load_file(path).items() if name_fragment not in name}, path)


def test_settings_cover_every_file_that_the_loader_uses(tmp_path):
    directory = tiny_models.save_model("sentence-transformers", tmp_path)
    head_path = directory / "2_Dense" / "model.safetensors"
    edits = [
        lambda: update_json(directory / "config.json", hidden_act="relu"),
        lambda: update_json(directory / "tokenizer.json", normalizer=None),
        lambda: update_json(directory / "config_sentence_transformers.json", default_prompt_name=None),
        lambda: save_file({name: -tensor for name, tensor in load_file(head_path).items()}, head_path),
    ]
    versions = [open_test_suspect(directory).settings()["version"]]
    for apply_edit in edits:
        apply_edit()
        versions.append(open_test_suspect(directory).settings()["version"])
    assert len(set(versions)) == len(edits) + 1

    for name in ("README.md", "notes.txt"):
        (directory / name).write_text("unrelated")
    expected = {"kind": "model", "name": directory.name, "version": versions[-1], "answer": "auto"}
    assert open_test_suspect(directory).settings() == expected


def test_settings_cover_image_preprocessing(tmp_path):
    directory = tiny_models.save_model("dinov2", tmp_path)
    original_settings = open_test_suspect(directory, "image").settings()
    update_json(directory / "preprocessor_config.json", do_normalize=False)
    assert open_test_suspect(directory, "image").settings() != original_settings


@pytest.mark.parametrize(
    ("family", "modality", "name_fragment"),
    [
        ("roberta classifier", "text", "classifier"),
        ("bert with a tied head", "text", "layer.1."),
        ("sentence-transformers", "text", "word_embeddings"),
        ("resnet", "image", "running_"),
    ],
)
def test_a_model_with_missing_weights_is_refused(family, modality, name_fragment, tmp_path):
    directory = tiny_models.save_model(family, tmp_path)
    remove_tensors(directory / "model.safetensors", name_fragment)
    with pytest.raises(SslwmError, match=f"lack .* such as .*{name_fragment}.* random"):
        open_test_suspect(directory, modality)


def test_an_encoder_needs_no_pooler(tmp_path):
    directory = save_bert(transformers.BertModel, tmp_path)
    expected = query_suspect(directory, TEXTS)
    remove_tensors(directory / "model.safetensors", "pooler")
    assert query_suspect(directory, TEXTS) == expected


def test_a_timm_head_that_would_be_reinitialized_is_refused(tmp_path):
    directory = tiny_models.save_model("timm resnet", tmp_path)
    config = json.loads((directory / "config.json").read_text())
    update_json(directory / "config.json", model_args=config["model_args"] | {"num_classes": 7})
    with pytest.raises(SslwmError, match="lack a head with num_classes=7"):
        open_test_suspect(directory, "image")


def test_a_model_without_tokenizer_files_is_refused(tmp_path):
    transformers.BertModel(transformers.BertConfig(**TINY_CONFIG)).save_pretrained(tmp_path)
    with pytest.raises(SslwmError, match="has no vocabulary"):
        open_test_suspect(tmp_path)


def test_classes_that_share_a_name_stay_distinct(tmp_path):
    directory = save_bert(transformers.BertForSequenceClassification, tmp_path)
    expected = [f"same ({'abcde'.index(label)})" for label in query_suspect(directory, TEXTS)]
    update_json(directory / "config.json", id2label=dict.fromkeys(range(5), "same"), label2id={"same": 0})
    assert query_suspect(directory, TEXTS) == expected


def test_a_classifier_keeps_its_head_despite_an_auto_map_or_left_padding(tmp_path):
    directory = save_bert(transformers.BertForSequenceClassification, tmp_path)
    expected = [query_suspect(directory, [text], answer="vector")[0] for text in TEXTS[:2]]
    update_json(directory / "config.json", auto_map={"AutoModelForMaskedLM": "custom.Model"})
    update_json(directory / "tokenizer_config.json", padding_side="left")
    np.testing.assert_allclose(query_suspect(directory, TEXTS[:2], answer="vector"), expected, atol=1e-4)


def test_a_regression_head_gives_its_values(tmp_path):
    directory = save_bert(transformers.BertForSequenceClassification, tmp_path)
    expected = query_suspect(directory, TEXTS, answer="vector")
    update_json(directory / "config.json", problem_type="regression")
    assert query_suspect(directory, TEXTS) == expected


def test_nan_logits_are_not_read_as_a_label(tmp_path):
    path = save_bert(transformers.BertForSequenceClassification, tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"classifier.bias": torch.full((5,), torch.nan)}, path)
    with pytest.raises(SslwmError, match="outputs NaN"):
        query_suspect(tmp_path, TEXTS)


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY_CONFIG, image_size=64)).save_pretrained(
        tmp_path
    )
    tiny_models.build_processor().save_pretrained(tmp_path)
    first, second = query_suspect(tmp_path, tiny_models.make_images(1) * 2)
    assert first == pytest.approx(second, abs=1e-4)


def test_a_token_classifier_agrees_with_its_pipeline(tmp_path):
    directory = save_bert(transformers.BertForTokenClassification, tmp_path)
    update_json(
        directory / "config.json", id2label=dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    )
    texts = ["anna moved to the city", "a dog", "we met in paris last year"]
    expected = query_suspect(transformers.pipeline("token-classification", str(directory)), texts)
    assert query_suspect(directory, texts) == expected
    assert len(set(expected)) == len(texts)
    single, padded = (query_suspect(directory, batch, answer="vector")[0] for batch in (texts[:1], texts))
    assert single == pytest.approx(padded, abs=1e-4)


def test_a_multi_label_head_gives_a_set_of_tags(tmp_path):
    directory = save_bert(transformers.BertForSequenceClassification, tmp_path)
    logits = np.array(query_suspect(directory, TEXTS, answer="vector"))
    tag_sets = [set(np.array(list("abcde"))[row > 0].tolist()) for row in logits]
    assert max(map(len, tag_sets)) > 1
    update_json(directory / "config.json", problem_type="multi_label_classification")
    assert query_suspect(directory, TEXTS) == query_suspect(lambda batch: tag_sets, TEXTS)


def test_without_its_head_a_classifier_answers_as_its_encoder(tmp_path):
    directory = save_bert(transformers.BertForSequenceClassification, tmp_path)
    answers = query_suspect(open_encoder_suspect(directory, SuspectOptions()), TEXTS)
    update_json(directory / "config.json", architectures=["BertModel"])
    assert answers == query_suspect(directory, TEXTS)


def test_a_grayscale_model_gets_one_channel(tmp_path):
    config = transformers.ViTConfig(**TINY_CONFIG, image_size=32, num_channels=1)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=0.5, image_std=0.5
    )
    processor.save_pretrained(tmp_path / "vit")
    overlay = {"input_size": (1, 32, 32), "mean": (0.5,), "std": (0.5,)}
    model = timm.create_model("test_resnet", in_chans=1, num_classes=0, pretrained_cfg_overlay=overlay)
    timm.models.save_for_hf(model, tmp_path / "timm", model_args={"in_chans": 1}, safe_serialization=True)
    gray_image = IMAGES[0].convert("L").convert("RGB")
    for name in ("vit", "timm"):
        red, gray, blue = query_suspect(tmp_path / name, [IMAGES[0], gray_image, IMAGES[1]])
        assert red == pytest.approx(gray, abs=1e-5) != blue


@pytest.mark.parametrize(
    "model_class", [transformers.GPT2LMHeadModel, transformers.T5ForConditionalGeneration]
)
def test_a_decoder_or_t5_gives_vectors_that_ignore_padding(model_class, tmp_path):
    tokenizer = tiny_models.build_tokenizer()
    model_class(model_class.config_class(**TINY_CONFIG, vocab_size=len(tokenizer))).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    padded, _ = query_suspect(tmp_path, ["w1 w2", "w3 w4 w5 w6"])
    assert (len(padded), query_suspect(tmp_path, ["w1 w2"])) == (8, [pytest.approx(padded, abs=1e-4)])


def test_a_directory_that_is_named_like_a_function_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "upload.py").write_text("open('executed', 'w')")
    save_bert(transformers.BertModel, tmp_path / "upload:predict")
    assert open_test_suspect("upload:predict").settings()["kind"] == "model"
    assert not (tmp_path / "executed").exists()
