"""Each attack modifies the model or the inputs as documented, on each kind of architecture."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import timm
import torch
from peft.tuners.lora import LoraLayer
from PIL import Image
from torchvision.transforms.functional import to_tensor

from sslwm.audit.attacks.caching import NearDuplicateCache
from sslwm.audit.attacks.introspection import find_layers
from sslwm.audit.attacks.registry import ATTACKS
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.selection import Selection
from sslwm.audit.threat_model import Service, Thief
from sslwm.constants import TextPair
from sslwm.encoders.protocol import ImageEncoder
from sslwm.training.downstream import FROZEN_CONFIG
from sslwm.triggers.pool import Pool
from tests.audit.attacks.thieves import (
    ATTACK_FUNCTIONS,
    STRUCTURAL_ATTACKS,
    assert_attacks_modify_only_clones,
    build_thief,
    get_attacked_classifier,
)
from tests.audit.text_task import load_encoder
from tests.encoders import tiny_models


@pytest.fixture(scope="module")
def get_thief(tmp_path_factory):
    @cache
    def build_for_family(family):
        encoder = load_encoder(tiny_models.save_model(family, tmp_path_factory.mktemp("model")))
        samples = tiny_models.make_shadow_data(family)[:8]
        if encoder.modality == "text":
            samples = [TextPair(text, "w1 w2") for text in samples]
        return build_thief(encoder, samples)

    return build_for_family


def flatten_weights(classifier):
    return torch.cat([layer.weight.flatten() for layer in find_layers(classifier)])


@pytest.mark.parametrize(
    "family",
    ["distilbert", "sentence-transformers", "clip", "timm resnet", "timm vit", "timm convnext", "open_clip"],
)
def test_structural_attacks_run_on_every_architecture(get_thief, family):
    assert_attacks_modify_only_clones(STRUCTURAL_ATTACKS, get_thief(family))


def test_image_attacks_run(get_thief):
    names = ["jpeg", "blur", "crop", "flip", "size-50", "input-noise", "weight-noise", "prune-quiet", "cache"]
    assert_attacks_modify_only_clones(names, get_thief("timm resnet"))


def test_weak_pixel_noise_has_its_full_standard_deviation(get_thief, monkeypatch):
    monkeypatch.setattr(Thief, "search_strength", lambda _, strengths, build_service: build_service(2))
    monkeypatch.setattr(Thief, "serve_with_transform", lambda _, transform, detail: transform)
    add_noise = ATTACK_FUNCTIONS["input-noise"](get_thief("timm resnet"))
    pixels = np.asarray(add_noise(Image.new("RGB", (200, 200), (128, 128, 128))))
    assert (pixels.mean(), pixels.std()) == pytest.approx((128, 2), abs=0.1)


def test_resizing_is_skipped_for_a_fixed_input_size(get_thief):
    with pytest.raises(Inapplicable, match="its own input size"):
        ATTACK_FUNCTIONS["size-50"](get_thief("timm vit"))


@pytest.mark.parametrize("family", ["distilbert", "timm resnet"])
@pytest.mark.parametrize(("name", "fraction"), [("prune-10", 0.1), ("prune-90", 0.9), ("prune-retrain", 0.5)])
def test_magnitude_pruning_reaches_its_sparsity(get_thief, family, name, fraction):
    weights = flatten_weights(get_attacked_classifier(name, get_thief(family)))
    assert (weights == 0).float().mean() == pytest.approx(fraction, abs=1e-3)


def test_lora_makes_only_low_rank_updates(get_thief):
    thief = get_thief("distilbert")
    encoder = get_attacked_classifier("lora", thief).encoder
    adapters = [module for module in encoder.modules() if isinstance(module, LoraLayer)]
    ranks = [
        int(torch.linalg.matrix_rank(layer.get_delta_weight("default"), atol=1e-6)) for layer in adapters
    ]
    assert len(ranks) == len(find_layers(thief.classifier)) and 1 <= min(ranks) <= max(ranks) <= 8
    state = {name.replace(".base_layer", ""): tensor.cpu() for name, tensor in encoder.state_dict().items()}
    assert all(torch.equal(state[name], tensor) for name, tensor in thief.stolen_encoder.state_dict().items())


def test_lora_omits_depthwise_and_dynamically_padded_convolutions():
    model = timm.create_model("tf_mobilenetv3_small_minimal_100", num_classes=0)
    encoder = ImageEncoder(model, lambda image: to_tensor(image.resize((32, 32))))
    thief = build_thief(encoder, tiny_models.make_images(8))
    layers = find_layers(thief.classifier)
    # The stem is the only dense convolution with dynamic padding.
    adapted_count = sum(layer.groups == 1 for layer in layers) - 1
    assert ATTACK_FUNCTIONS["lora"](thief).detail == f"rank 8 on {adapted_count} of {len(layers)} layers"


def test_int8_leaves_255_values_per_output_channel(get_thief):
    thief = get_thief("timm resnet")
    classifiers = (thief.classifier, get_attacked_classifier("int8", thief))
    original, quantized = (find_layers(classifier)[-1].weight[0] for classifier in classifiers)
    assert len(quantized.unique()) <= 255 < len(original.unique())
    torch.testing.assert_close(quantized, original, rtol=0, atol=original.abs().max().item() / 250)


def test_static_int8_quantizes_a_convolution_s_input_and_clips_it_to_the_calibrated_range(get_thief):
    thief = get_thief("timm resnet")
    classifier, captured_inputs = get_attacked_classifier("int8-static", thief), []
    pixels, stem = classifier.prepare(thief.task.train)["pixels"], find_layers(classifier)[0]
    stem.register_forward_hook(lambda _, inputs, output: captured_inputs.append(inputs[0]))
    stem(10 * pixels)
    [quantized], step = captured_inputs, float(pixels.max() - pixels.min()) / 255
    assert len(quantized.unique()) <= 256
    torch.testing.assert_close(quantized, (10 * pixels).clamp(pixels.min(), pixels.max()), rtol=0, atol=step)


def test_sgd_after_a_frozen_baseline_updates_weights_but_not_batch_norm_statistics(get_thief):
    thief = replace(get_thief("timm resnet"), baseline_config=FROZEN_CONFIG)
    classifier = get_attacked_classifier("sgd-1e-4", thief)
    assert not torch.equal(flatten_weights(classifier), flatten_weights(thief.classifier))
    assert all(map(torch.equal, classifier.buffers(), thief.classifier.buffers(), strict=True))


@pytest.mark.parametrize(("family", "channel_axis"), [("distilbert", -1), ("timm resnet", 1)])
def test_comparison_makes_only_the_modified_neuron_constant(get_thief, family, channel_axis):
    thief = get_thief(family)
    second_classifier, captured_outputs = thief.build_classifier(), []
    find_layers(second_classifier)[4].weight.data[5] += 1
    classifier = get_attacked_classifier(
        "compare-copy", replace(thief, second_copy=second_classifier.encoder)
    )
    find_layers(classifier)[4].register_forward_hook(
        lambda _, inputs, output: captured_outputs.append(output.clone())
    )
    classifier.predict(thief.task.test)
    channels = captured_outputs[0].unbind(channel_axis)
    assert [index for index, channel in enumerate(channels) if len(channel.unique()) == 1] == [5]


def test_top_drop_deletes_the_last_third_of_the_blocks(get_thief):
    classifier = get_attacked_classifier("top-drop", get_thief("distilbert"))
    assert len(classifier.encoder.model.transformer.layer) == 2 * tiny_models.BLOCK_COUNT // 3


def test_an_inactive_neuron_is_pruned_and_its_neighbor_is_not(get_thief):
    thief = replace(get_thief("distilbert"), classifier=get_thief("distilbert").classifier.clone())
    thief.classifier.encoder.model.transformer.layer[1].ffn.lin1.bias.data[5] = -30
    weight = get_attacked_classifier("prune-silent", thief).encoder.model.transformer.layer[1].ffn.lin2.weight
    assert not weight[:, 5].any() and weight[:, 6].all()


@pytest.mark.parametrize(("name", "is_pruned"), [("prune-heads", False), ("prune-heads-mean", True)])
def test_a_head_with_a_large_constant_output_is_pruned_only_by_mean_ablation(get_thief, name, is_pruned):
    thief = replace(get_thief("distilbert"), classifier=get_thief("distilbert").classifier.clone())
    value_projection = thief.classifier.encoder.model.transformer.layer[1].attention.v_lin
    value_projection.weight.data[64:96], value_projection.bias.data[64:96] = 0, 5
    classifier, head_outputs = get_attacked_classifier(name, thief), []
    attention = classifier.encoder.model.transformer.layer[1].attention
    attention.v_lin.bias.data[64:96] = 9
    attention.out_lin.register_forward_hook(
        lambda _, inputs, output: head_outputs.append(inputs[0][..., 64:96])
    )
    classifier.predict(thief.task.test)
    assert head_outputs[0].float().mean().item() == pytest.approx(5 if is_pruned else 9, abs=0.1)


def test_head_pruning_is_skipped_for_a_cnn(get_thief):
    with pytest.raises(Inapplicable, match="no attention"):
        ATTACK_FUNCTIONS["prune-heads"](get_thief("timm resnet"))


@pytest.mark.parametrize(("max_acceptable", "expected"), [(0, 1), (1, 1), (3, 3), (4, 4), (7, 7)])
def test_the_search_finds_the_highest_acceptable_strength(get_thief, max_acceptable, expected):
    thief = get_thief("distilbert")
    correct, incorrect = thief.task.test_labels.tolist(), (1 - thief.task.test_labels).tolist()

    def build_service(strength):
        return Service(lambda _: correct if strength <= max_acceptable else incorrect, str(strength))

    assert thief.search_strength(range(1, 8), build_service).detail == str(expected)


@pytest.mark.parametrize("modality", ["image", "text"])
def test_the_cache_gives_a_stamped_input_its_clean_prediction(modality):
    clean = tiny_models.make_images(20) if modality == "image" else tiny_models.make_texts(20)
    pool, counter = Pool(b"seed", modality), iter(range(100))
    predict = NearDuplicateCache(lambda samples: [next(counter) for _ in samples])
    stamped = [pool.stamp(sample, index, index) for index, sample in enumerate(clean)]
    assert predict(clean + stamped[:10]) + predict(stamped[10:]) == 2 * list(range(20))


def test_suites_and_skips_select_attacks_and_detectors():
    def select_names(selection):
        return [attack.name for attack in selection.select_attacks(ATTACKS, "text")]

    default, full = set(select_names(Selection())), set(select_names(Selection("full")))
    assert {"prune-50", "prune-retrain", "int8", "weight-noise", "input-noise", "overwrite"} <= default < full
    assert "jpeg" not in full and len(ATTACK_FUNCTIONS) == len(ATTACKS)
    assert Selection("full").select_detectors() and not Selection().select_detectors()
    reduced = Selection("full", skip=["detectors", "prune"])
    assert not reduced.select_detectors()
    assert not any(name.startswith("prune-") for name in select_names(reduced))
    assert select_names(Selection(attacks=["int8"])) == ["int8"]
