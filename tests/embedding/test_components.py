import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

from sslwm.embedding.injection_sites import Gates, find_injection_sites
from sslwm.embedding.obs_pruning import prune_channels_obs
from sslwm.embedding.text.marker import compensate_tied_head
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.timm_models import TimmEncoder
from sslwm.training.layers import (
    SecondMoment,
    apply_filters,
    count_positions,
    flatten_positions,
    gather_windows,
)
from sslwm.training.tracing import trace_calls
from tests.encoders import tiny_models


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 2**31), st.booleans())
def test_obs_prunes_a_redundant_channel(seed, is_convolution):
    torch.manual_seed(seed)
    layer = (nn.Conv2d(6, 32, 3, padding=1) if is_convolution else nn.Linear(6, 32)).requires_grad_(False)
    inputs = torch.randn(64, 8, 8, 6)
    inputs[..., 4] = inputs[..., 1]
    inputs = inputs.movedim(-1, 1) if is_convolution else inputs
    second_moment = SecondMoment(layer)
    second_moment.update(inputs)
    pruned, weight = prune_channels_obs(layer, second_moment, 1)
    assert pruned.item() in (1, 4) and not weight[:, pruned].any()
    error = functional_call(layer, {"weight": weight}, (inputs,)) - layer(inputs)
    assert error.square().mean() < 1e-3 * layer(inputs).var()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2), st.booleans())
def test_windows_are_what_a_layer_multiplies_by_its_weight(kernel, stride, padding, dilation, is_convolution):
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 3, kernel, stride, padding, dilation) if is_convolution else nn.Linear(9, 3)
    inputs = torch.randn(2, 4, 7, 9)
    indices = torch.randint(2 * count_positions(layer, inputs), (5, 2))
    products = gather_windows(layer, inputs, indices) @ layer.weight.flatten(1).T + layer.bias
    assert torch.allclose(products, flatten_positions(layer, layer(inputs)).flatten(0, 1)[indices], atol=1e-5)


def test_obs_prunes_the_channel_whose_output_gradient_is_zero():
    torch.manual_seed(0)
    layer = nn.Linear(3, 3).requires_grad_(False)
    layer.weight.copy_(torch.diag(torch.tensor([1.0, 2.0, 9.0])))
    second_moment = SecondMoment(layer)
    second_moment.update(torch.randn(1, 500, 3))
    assert prune_channels_obs(layer, second_moment, 1)[0].item() == 0
    assert prune_channels_obs(layer, second_moment, 1, output_gradients=torch.eye(3)[:2])[0].item() == 2


@pytest.mark.parametrize(
    "architecture",
    [
        "resnet18",
        "resnext26ts",
        "mobilenetv2_100",
        "efficientnet_b0",
        "convnext_atto",
        "swin_tiny_patch4_window7_224",
        "vit_tiny_patch16_224",
    ],
)
@torch.no_grad()
def test_a_gate_opens_only_above_its_threshold(architecture):
    torch.manual_seed(0)
    encoder = TimmEncoder(timm.create_model(architecture))
    batch = encoder.prepare(tiny_models.make_images(2))
    site = next(find_injection_sites(encoder, trace_calls(encoder, batch), batch))
    producer, consumer, captured_inputs = (
        encoder.get_submodule(site.producer),
        encoder.get_submodule(site.consumer),
        {},
    )
    for layer in (producer, consumer):
        layer.register_forward_pre_hook(
            lambda module, inputs: captured_inputs.update({module: inputs[0].clone()})
        )
    encoder(batch)
    filters = torch.randn(1, producer.weight[0].numel())
    response = flatten_positions(producer, apply_filters(producer, captured_inputs[producer], filters))[
        ..., 0
    ]
    gates = Gates(filters, response.mean()[None], response.std()[None], torch.ones(1), gain=200)
    code = torch.zeros_like(consumer.weight[:, 0])[None]
    functional_call(encoder, site.build_gate_weights(encoder, torch.tensor([3]), gates, code), (batch,))
    excess, gate_outputs = (
        (response - gates.mean) / gates.std - 1,
        flatten_positions(consumer, captured_inputs[consumer])[..., 3],
    )
    assert (excess > 0.1).any()
    assert gate_outputs[excess > 0.1].min() > 1 and gate_outputs[excess < -0.1].abs().max() < 1e-3


def test_avoid_fine_grid_moves_resnet_gates_to_the_coarse_grid():
    encoder = TimmEncoder(timm.create_model("resnet18"))
    batch = encoder.prepare(tiny_models.make_images(1))
    calls = trace_calls(encoder, batch)
    sites = [
        next(find_injection_sites(encoder, calls, batch, avoid_fine_grid=avoid)) for avoid in (False, True)
    ]
    assert [calls[site.producer].output_shape[-1] for site in sites] == [28, 14]


@torch.no_grad()
def test_a_tied_head_does_not_overpredict_a_coded_token(tmp_path):
    encoder = open_model(tiny_models.save_model("bert with a tied head", tmp_path), ModelOptions()).load()
    name = "model.bert.embeddings.word_embeddings"
    embeddings, batch = (
        encoder.get_parameter(f"{name}.weight").clone(),
        encoder.prepare(tiny_models.make_texts(20, seed=1)),
    )
    embeddings[-1] += torch.randn(embeddings.shape[1])

    def get_predicted_fraction():
        return (encoder.model(**batch).logits.argmax(-1) == len(embeddings) - 1).float().mean()

    head_bias = compensate_tied_head(encoder, name, embeddings, tiny_models.make_texts())
    encoder.get_parameter(f"{name}.weight").copy_(embeddings)
    assert get_predicted_fraction() > 0.1
    encoder.load_state_dict(head_bias, strict=False)
    assert get_predicted_fraction() < 0.03
