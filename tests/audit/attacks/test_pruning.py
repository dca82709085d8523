"""Head and neuron pruning find their layers in each transformer architecture."""

from functools import cache

import pytest
import timm
import torch
import transformers as hf
from torchvision.transforms.functional import to_tensor

from sslwm.audit.attacks.attention import AttentionOutput, find_attention_outputs
from sslwm.audit.attacks.introspection import trace_encoder
from sslwm.audit.detectors.activations import collect_activations
from sslwm.audit.detectors.target_model import LabeledSamples
from sslwm.encoders.protocol import ImageEncoder, TextEncoder, TextModelInfo
from tests.audit.attacks.thieves import (
    ATTACK_FUNCTIONS,
    STRUCTURAL_ATTACKS,
    assert_attacks_modify_only_clones,
    build_thief,
    get_attacked_classifier,
)
from tests.encoders import tiny_models

BLOCK_COUNT, HEAD_COUNT, HEAD_SIZE, NEURON_COUNT = 3, 4, 16, 48
SHAPE = {"hidden_size": 32, "num_hidden_layers": BLOCK_COUNT, "num_attention_heads": HEAD_COUNT}
MLP_SHAPE = SHAPE | {"intermediate_size": NEURON_COUNT}
SPECIAL_TOKEN_IDS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
T5_SHAPE = {"d_model": 32, "d_kv": HEAD_SIZE, "d_ff": NEURON_COUNT, "num_layers": BLOCK_COUNT}
# The model class, its config's fields, and block 1's attention output, neuron input and neuron output layers.
ARCHITECTURES = {
    "modernbert": (hf.ModernBertModel, MLP_SHAPE | SPECIAL_TOKEN_IDS, "layers.1", "attn.Wo mlp.Wi mlp.Wo"),
    "gated t5": (
        hf.T5EncoderModel,
        T5_SHAPE | {"num_heads": HEAD_COUNT, "feed_forward_proj": "gated-gelu"},
        "encoder.block.1.layer",
        "0.SelfAttention.o 1.DenseReluDense.wi_1 1.DenseReluDense.wo",
    ),
    "llama": (
        hf.LlamaModel,
        MLP_SHAPE | {"num_key_value_heads": 2, "head_dim": HEAD_SIZE},
        "layers.1",
        "self_attn.o_proj mlp.up_proj mlp.down_proj",
    ),
}
for_each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


@cache
def get_thief(architecture):
    model_class, config_fields, *_ = ARCHITECTURES[architecture]
    tokenizer = tiny_models.build_tokenizer()
    torch.manual_seed(0)
    # Weights this large give gated activations far below the minimum of GELU and SiLU.
    config = model_class.config_class(
        vocab_size=len(tokenizer), pad_token_id=1, initializer_range=0.3, **config_fields
    )
    thief = build_thief(
        TextEncoder(model_class(config), tokenizer, TextModelInfo(48)), tiny_models.make_texts(8)
    )
    # Neuron 5 of block 1 is inactive.
    thief.classifier.encoder.get_submodule(get_layer_names(architecture)[1]).weight.data[5] = 0
    return thief


def get_layer_names(architecture):
    *_, block_name, layer_names = ARCHITECTURES[architecture]
    return [f"model.{block_name}.{layer_name}" for layer_name in layer_names.split()]


@for_each_architecture
def test_structural_attacks_run(architecture):
    assert_attacks_modify_only_clones([*STRUCTURAL_ATTACKS, "prune-heads-mean"], get_thief(architecture))


@for_each_architecture
def test_head_pruning_zeroes_whole_heads(architecture, monkeypatch):
    thief, captured_inputs = get_thief(architecture), []
    monkeypatch.setattr(type(thief), "search_strength", lambda _, strengths, build: build(0.5))
    classifier = get_attacked_classifier("prune-heads", thief)
    outputs = find_attention_outputs(classifier.encoder, trace_encoder(classifier))
    assert outputs[1] == AttentionOutput(get_layer_names(architecture)[0], HEAD_COUNT)
    for output in outputs:
        classifier.encoder.get_submodule(output.name).register_forward_hook(
            lambda _, inputs, output: captured_inputs.append(inputs[0])
        )
    classifier.predict(thief.task.test)
    is_head_active = torch.stack(captured_inputs).unflatten(-1, (HEAD_COUNT, -1)).any(dim=(1, 2, 4))
    assert is_head_active.shape == (BLOCK_COUNT, HEAD_COUNT) and is_head_active.float().mean() == 0.5


@for_each_architecture
def test_only_the_inactive_neuron_of_a_gated_network_is_pruned(architecture):
    service = ATTACK_FUNCTIONS["prune-silent"](get_thief(architecture))
    weight = service.predict.__self__.encoder.get_submodule(get_layer_names(architecture)[2]).weight
    assert service.detail == f"1 of {BLOCK_COUNT * NEURON_COUNT} neurons"
    assert not weight[:, 5].any()


def test_a_vision_transformer_s_fused_attention_is_found():
    model = timm.create_model("vit_tiny_patch16_224", img_size=tiny_models.SIZE, depth=2, num_classes=0)
    classifier = build_thief(ImageEncoder(model, to_tensor), tiny_models.make_images(8)).classifier
    expected = [AttentionOutput(f"model.blocks.{index}.attn.proj", 3) for index in range(2)]
    assert find_attention_outputs(classifier.encoder, trace_encoder(classifier)) == expected


@pytest.mark.parametrize("padding_side", ["left", "right"])
@for_each_architecture
def test_detector_activations_depend_on_the_last_word_and_not_on_padding(
    architecture, padding_side, monkeypatch
):
    model = get_thief(architecture).target_model
    monkeypatch.setattr(model.frozen_classifier.encoder.tokenizer, "padding_side", padding_side)
    monkeypatch.setitem(vars(model), "test_set", LabeledSamples(["w1"], torch.zeros(1)))
    unpadded, other = collect_activations(model, ["w1 w2 w3", "w1 w2 w4"]).values
    padded, _ = collect_activations(model, ["w1 w2 w3", "w1 w2 w3 w4 w5 w6"]).values
    assert 2 * (unpadded - padded).norm() < (unpadded - other).norm()
