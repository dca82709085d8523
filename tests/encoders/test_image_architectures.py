"""Vision models, two-tower models and checkpoints give their library's outputs, and can be written."""

import pytest
import torch
import torchvision
import transformers as hf
from torch import nn

import sslwm
from sslwm.encoders.heads import load_with_head
from sslwm.encoders.loading import ModelOptions, open_model
from tests.encoders import tiny_models
from tests.encoders.helpers import assert_close, list_files, load_encoder, write_copy

IMAGES = [
    image.resize(size)
    for image, size in zip(tiny_models.make_images(3), [(64, 64), (150, 40), (50, 90)], strict=True)
]
TEXTS = tiny_models.make_texts(3)
VISION_CONFIG = tiny_models.VIT_CONFIG | {"num_hidden_layers": 1}
TOWER_CONFIGS = {
    "vision_config": VISION_CONFIG,
    "text_config": tiny_models.TEXT_CONFIG
    | tiny_models.TOKEN_IDS
    | {"vocab_size": len(tiny_models.build_tokenizer()), "max_position_embeddings": 48},
}
pytestmark = pytest.mark.usefixtures("disable_gradients")


def save_pretrained(directory, model_class, config_fields):
    """Save a model with its processor, and return the model and its inputs for IMAGES."""
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config_fields)).eval()
    processor = tiny_models.build_processor(model_class)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor(IMAGES, return_tensors="pt")


@pytest.mark.parametrize(
    ("model_class", "config_fields", "output_name", "field_name"),
    [
        (hf.DINOv3ViTModel, VISION_CONFIG | {"num_register_tokens": 2}, "cls", "pooler_output"),
        (hf.DINOv3ViTModel, VISION_CONFIG | {"use_gated_mlp": True}, "cls", "pooler_output"),
        (hf.DINOv3ConvNextModel, {"hidden_sizes": [8, 8, 8, 16], "depths": [1] * 4}, "cls", "pooler_output"),
        (hf.SiglipModel, TOWER_CONFIGS, "projection", "pooler_output"),
        (hf.SiglipVisionModel, VISION_CONFIG, "projection", "pooler_output"),
        (hf.Siglip2Model, TOWER_CONFIGS, "projection", "pooler_output"),
        (hf.Siglip2VisionModel, VISION_CONFIG, "projection", "pooler_output"),
        (hf.CLIPVisionModelWithProjection, VISION_CONFIG, "projection", "image_embeds"),
    ],
)
def test_a_vision_model_gives_the_vectors_of_its_library(
    model_class, config_fields, output_name, field_name, tmp_path, caplog
):
    model, inputs = save_pretrained(source := tmp_path / "source", model_class, config_fields)
    expected = getattr(model, "get_image_features", model)(**inputs)[field_name]
    encoder = load_encoder(source)
    outputs = encoder.compute_all_outputs(IMAGES, range(len(IMAGES))).embeddings
    assert_close(outputs[output_name], expected)
    assert "not compared" not in caplog.text
    # A batch of one image has no padding.
    assert_close(
        encoder(encoder.prepare(IMAGES[1:2])), {name: vectors[1:2] for name, vectors in outputs.items()}
    )
    assert write_copy(source, tmp_path / "out") == set()
    assert list_files(tmp_path / "out") == list_files(source)


@pytest.mark.parametrize("model_class", [hf.SiglipForImageClassification, hf.Siglip2ForImageClassification])
def test_a_classifier_on_an_image_tower_gives_its_logits_and_token_states(model_class, tmp_path):
    model, inputs = save_pretrained(tmp_path, model_class, TOWER_CONFIGS)
    loaded = load_with_head(open_model(tmp_path, ModelOptions()), trust_remote_code=False)
    outputs = loaded.encoder.compute_all_outputs(IMAGES, range(len(IMAGES)))
    expected = model(**inputs).logits
    assert_close(loaded.compute_logits(IMAGES), expected)
    assert_close(torch.cat(outputs.heads["logits"]), expected)
    assert_close(model.classifier(loaded.encoder(loaded.encoder.prepare(IMAGES))["mean"]), expected)


def test_naflex_is_differentiable_in_the_pixels_of_a_batch_of_mixed_shapes(tmp_path):
    save_pretrained(tmp_path, hf.Siglip2VisionModel, VISION_CONFIG)
    encoder = load_encoder(tmp_path)
    batch = encoder.prepare(IMAGES)
    with torch.enable_grad():
        pixels = batch["pixels"].requires_grad_()
        projection = encoder({"pixels": pixels})["projection"]
        projection.square().sum().backward()
    assert pixels.grad.shape == (3, 3, 64, 64)
    assert pixels.grad.flatten(1).any(1).all()
    assert_close(projection[0], encoder(batch)["projection"][0])


@pytest.mark.parametrize(
    ("model_class", "tokenizer_options"), [(hf.SiglipModel, tiny_models.SIGLIP_TOKENIZER), (hf.CLIPModel, {})]
)
def test_the_modality_selects_the_tower(model_class, tokenizer_options, tmp_path):
    model, _ = save_pretrained(source := tmp_path / "source", model_class, TOWER_CONFIGS)
    tokenizer = tiny_models.build_tokenizer(**tokenizer_options)
    tokenizer.save_pretrained(source)
    tokens = hf.AutoTokenizer.from_pretrained(source)(TEXTS, padding="max_length", return_tensors="pt")
    encoder = load_encoder(source, modality="text")
    assert_close(
        encoder(encoder.prepare(TEXTS))["projection"], model.get_text_features(**tokens).pooler_output
    )
    assert load_encoder(source).modality == "image"

    model.text_model.get_input_embeddings().weight.normal_()
    model.save_pretrained(copy := tmp_path / "copy")
    for preprocessor in (tokenizer, tiny_models.build_processor()):
        preprocessor.save_pretrained(copy)
    assert sslwm.fidelity(source, copy, IMAGES, progress=False).min_cosine == 1
    assert sslwm.fidelity(source, copy, TEXTS, progress=False).min_cosine < 0.9


@pytest.mark.parametrize(
    ("has_cifar_stem", "omitted_children"),
    [(False, ["fc"]), (False, ["fc", "maxpool"]), (True, None), (True, ["fc"]), (True, ["fc", "maxpool"])],
    ids=str,
)
def test_a_resnet_checkpoint_may_be_sequential_or_have_a_cifar_stem(
    has_cifar_stem, omitted_children, tmp_path
):
    backbone = torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    if has_cifar_stem:
        backbone.conv1, backbone.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    if omitted_children:
        backbone = nn.Sequential(
            *(child for name, child in backbone.named_children() if name not in omitted_children)
        )
    model = nn.ModuleDict({"backbone": backbone.eval(), "projector": nn.Linear(512, 8)})
    torch.save({"state_dict": model.state_dict()}, path := tmp_path / "last.ckpt")

    encoder = load_encoder(path, architecture="resnet18")
    batch = encoder.prepare(IMAGES[:1])
    assert batch["pixels"].shape[-1] == (32 if has_cifar_stem else 224)
    assert_close(encoder(batch)["features"], backbone(batch["pixels"]).flatten(1))
    assert write_copy(path, tmp_path / "out", architecture="resnet18") == set()
    model.load_state_dict(torch.load(tmp_path / "out" / path.name)["state_dict"], strict=True)
