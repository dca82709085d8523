from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch.nn import functional

import sslwm
from tests.comparison.models import write_modified_copy
from tests.encoders import tiny_models

# A draw would downscale and crop the large images. Only the last image has colour.
IMAGES = [
    *(image.convert("L").convert("RGB") for image in tiny_models.make_images(12)),
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 2100), dtype=np.uint8)).convert("RGB"),
    Image.new("RGB", (640, 480), "red"),
]
compare = partial(sslwm.fidelity, progress=False)


def damage_colour_response(tensors):
    """Make the first convolution respond to red minus green, which is 0 in every gray image."""
    [weight] = [tensor for tensor in tensors.values() if tensor.ndim == 4 and tensor.shape[1] == 3]
    response = torch.randn(weight[:, 0].shape, generator=torch.Generator().manual_seed(0))
    weight[:, 0] += response
    weight[:, 1] -= response


def add_noise(tensors):
    generator = torch.Generator().manual_seed(0)
    for tensor in tensors.values():
        if tensor.ndim > 1:
            tensor *= 1 + 0.1 * torch.randn(tensor.shape, generator=generator)


@torch.no_grad()
def run_timm_model(directory):
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in IMAGES])
    logits = model(pixels)
    model.reset_classifier(0)
    return {"logits": logits, "features": model(pixels)}


@torch.no_grad()
def run_vit_classifier(directory):
    model = transformers.ViTForImageClassification.from_pretrained(directory)
    inputs = tiny_models.build_processor()(IMAGES, return_tensors="pt")
    states = model.vit(**inputs).last_hidden_state
    return {"logits": model(**inputs).logits, "cls": states[:, 0], "mean": states.mean(1)}


@torch.no_grad()
def run_clip_model(directory):
    model = transformers.CLIPModel.from_pretrained(directory)
    output = model.vision_model(**tiny_models.build_processor()(IMAGES, return_tensors="pt"))
    states = output.last_hidden_state
    projection = model.visual_projection(output.pooler_output)
    return {"projection": projection, "cls": states[:, 0], "mean": states.mean(1)}


@pytest.mark.parametrize(
    ("family", "run_model"),
    [("timm resnet", run_timm_model), ("vit classifier", run_vit_classifier), ("clip", run_clip_model)],
)
def test_every_output_matches_an_independent_computation(tmp_path, family, run_model):
    original = tiny_models.save_model(family, tmp_path)
    copy = write_modified_copy(original, tmp_path / "copy", add_noise)
    result = compare(original, copy, IMAGES, worst=len(IMAGES))
    original_outputs, copy_outputs = run_model(original), run_model(copy)
    assert {*result.embeddings, *result.heads} == set(original_outputs)
    for name, embedding in result.embeddings.items():
        cosines = functional.cosine_similarity(original_outputs[name], copy_outputs[name]).tolist()
        assert {worst.name: worst.value for worst in embedding.worst_inputs} == pytest.approx(
            {f"item {index}": cosine for index, cosine in enumerate(cosines)}, abs=2e-6
        )
    for name, head in result.heads.items():
        standard_deviation = original_outputs[name].var(0, correction=0).mean().sqrt()
        max_change = (original_outputs[name] - copy_outputs[name]).abs().max() / standard_deviation
        assert head.max_change == pytest.approx(max_change.item(), rel=1e-3)


def test_the_damaged_image_and_the_unreadable_file_are_named(tmp_path):
    original = Path(__file__).parents[1] / "fixtures/0.3.0/image-copy"
    copy = write_modified_copy(original, tmp_path / "copy", damage_colour_response)
    (directory := tmp_path / "photos").mkdir()
    for index, image in enumerate(IMAGES):
        image.save(directory / f"{index}.png")
    (directory / "broken.jpg").write_bytes(b"junk")
    result = compare(original, copy, directory)
    worst, second_worst, *_ = result.embeddings["mean"].worst_inputs
    assert (worst.name, worst.excerpt, worst.value < 0.97) == (str(directory / "13.png"), None, True)
    assert second_worst.value == pytest.approx(1)
    assert (result.total_row_count, result.input_count, result.unreadable_count) == (15, 14, 1)
    assert result.unreadable[str(directory / "broken.jpg")].startswith("not a JPEG")


def test_checkpoint_files_are_compared_under_their_prefix(tmp_path):
    torch.manual_seed(0)
    first, second = (timm.create_model("test_resnet", num_classes=0).state_dict() for _ in range(2))
    torch.save({"teacher": first, "student": first}, tmp_path / "original.pt")
    torch.save({"teacher": first, "student": second}, tmp_path / "copy.pt")
    # An unrelated file in the checkpoints' directory.
    (tmp_path / "config.json").write_text('{"architectures": ["ViTForImageClassification"]}')
    compare_checkpoints = partial(
        compare, tmp_path / "original.pt", tmp_path / "copy.pt", IMAGES[:2], architecture="test_resnet"
    )
    assert compare_checkpoints(prefix="teacher").min_cosine == 1
    assert compare_checkpoints(prefix="student").min_cosine < 0.97
