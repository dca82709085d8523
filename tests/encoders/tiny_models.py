"""A tiny, randomly initialised model of each family, saved by its own library, and synthetic inputs."""

import json
import random

import numpy as np
import open_clip
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from sslwm.triggers.text import read_word_list

SIZE = 64
FILLER = [f"w{index}" for index in range(300)]
SPECIAL_TOKENS = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
# Arguments of `build_tokenizer`.
BARE_TOKENIZER = {"template": None, "special_tokens": {}}
LEFT_PADDING_TOKENIZER = {"template": "$A [SEP]", "padding_side": "left"}
SIGLIP_TOKENIZER = {"template": "$A [SEP]", "model_input_names": ["input_ids"]}
HIDDEN_SIZE, BLOCK_COUNT, HEAD_COUNT, MLP_SIZE = 128, 5, 4, 192
TEXT_CONFIG = {
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": BLOCK_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "intermediate_size": MLP_SIZE,
}
DECODER_CONFIG = TEXT_CONFIG | {"num_key_value_heads": 2, "head_dim": HIDDEN_SIZE // HEAD_COUNT}
T5_CONFIG = {
    "d_model": HIDDEN_SIZE,
    "num_layers": BLOCK_COUNT,
    "num_heads": HEAD_COUNT,
    "d_ff": MLP_SIZE,
    "d_kv": HIDDEN_SIZE // HEAD_COUNT,
    "decoder_start_token_id": 1,
}
# Wide enough for attention editing. A model with TEXT_CONFIG is marked by training.
WIDE_SHAPE = TEXT_CONFIG | {"hidden_size": 384, "num_attention_heads": 12, "initializer_range": 0.03}
VIT_CONFIG = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "image_size": SIZE,
    "patch_size": 16,
}


def make_texts(sample_count=300, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(FILLER, k=rng.randint(6, 20))) for _ in range(sample_count)]


def make_images(sample_count=150, seed=0):
    color_grids = np.random.default_rng(seed).integers(40, 216, (sample_count, 3, 3, 3), dtype=np.uint8)
    return [Image.fromarray(grid).resize((SIZE, SIZE), Image.Resampling.BICUBIC) for grid in color_grids]


def build_tokenizer(template="[CLS] $A [SEP]", special_tokens=SPECIAL_TOKENS, **options):
    """The defaults give a tokenizer like BERT's. With `template=None`, it adds no tokens to a text."""
    vocabulary = {
        word: token_id for token_id, word in enumerate([*SPECIAL_TOKENS.values(), *FILLER, *read_word_list()])
    }
    backend = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    if template:
        backend.post_processor = processors.TemplateProcessing(
            template, f"{template} $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=48, **special_tokens | options
    )


def make_text_model_writer(model_class, tokenizer_options=None, **config_fields):
    def save_to_directory(directory, **save_options):
        tokenizer = build_tokenizer(**tokenizer_options or {})
        defaults = {
            "vocab_size": len(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
            "max_position_embeddings": 52,
            "initializer_range": 0.06,
        }
        config = model_class.config_class(**defaults | (config_fields or WIDE_SHAPE))
        model_class(config).save_pretrained(directory, **save_options)
        tokenizer.save_pretrained(directory)

    return save_to_directory


def make_sentence_model_writer(save_backbone, pooling_mode, has_router=False):
    def save_to_directory(directory):
        save_backbone(backbone := directory.with_name("backbone"))

        def create_tower():
            return [modules.Transformer(str(backbone)), modules.Pooling(HIDDEN_SIZE, pooling_mode)]

        tower = (
            [modules.Router.for_query_document(create_tower(), create_tower())]
            if has_router
            else create_tower()
        )
        SentenceTransformer(modules=[*tower, modules.Normalize()]).save(str(directory))

    return save_to_directory


def save_sentence_model(directory):
    make_text_model_writer(hf.BertModel, **TEXT_CONFIG)(directory.with_name("backbone"))
    sentence_modules = [
        modules.Transformer(str(directory.with_name("backbone"))),
        modules.Pooling(HIDDEN_SIZE, "cls"),
        modules.Dense(HIDDEN_SIZE, 64),
    ]
    SentenceTransformer(
        modules=sentence_modules, prompts={"query": "w1 w2 "}, default_prompt_name="query"
    ).save(str(directory))


def build_processor(model_class=hf.ViTModel):
    if model_class.__name__.startswith("Siglip2"):
        return hf.Siglip2ImageProcessor(max_num_patches=(SIZE // VIT_CONFIG["patch_size"]) ** 2)
    return hf.ViTImageProcessor(size={"height": SIZE, "width": SIZE})


def initialize_statistics(model):
    """Randomize the biases and fit BatchNorm's running statistics, as training would."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.01)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
            torch.nn.init.uniform_(norm.bias, -0.2, 0.2)
            # Training leaves some channels nearly inactive. A narrow layer needs 32 for the gates.
            step = 6 if norm.num_features >= 192 else 4
            norm.weight.data[::step] = norm.bias.data[::step] = 0.01
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(*build_processor(type(model))(make_images(32), return_tensors="pt").values())
    return model.eval()


def make_vision_model_writer(model_class, **config_fields):
    def save_to_directory(directory):
        model = model_class(model_class.config_class(**config_fields))
        (model if model_class is hf.CLIPModel else initialize_statistics(model)).save_pretrained(directory)
        build_processor(model_class).save_pretrained(directory)

    return save_to_directory


def make_timm_model_writer(architecture, **model_args):
    def save_to_directory(directory):
        overlay = {"input_size": (3, SIZE, SIZE), "crop_pct": 1.0, "mean": (0.5,) * 3, "std": (0.5,) * 3}
        model = initialize_statistics(
            timm.create_model(architecture, pretrained_cfg_overlay=overlay, num_classes=5, **model_args)
        )
        timm.models.save_for_hf(model, directory, model_args=model_args, safe_serialization=True)

    return save_to_directory


def save_open_clip_model(directory):
    config = {
        "embed_dim": 64,
        "vision_cfg": {"image_size": SIZE, "layers": [1, 2, 1, 1], "width": 64, "patch_size": None},
        "text_cfg": {"context_length": 8, "vocab_size": 50, "width": 16, "heads": 2, "layers": 1},
    }
    model = open_clip.CLIP(**config)
    initialize_statistics(model.visual)
    directory.mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": {}}))
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")


TEXT_FAMILIES = {
    "bert": make_text_model_writer(hf.BertModel, **TEXT_CONFIG),
    "wide bert": make_text_model_writer(hf.BertModel),
    "bert with a tied head": make_text_model_writer(hf.BertForMaskedLM, **TEXT_CONFIG),
    "roberta classifier": make_text_model_writer(hf.RobertaForSequenceClassification),
    "distilbert": make_text_model_writer(
        hf.DistilBertModel,
        dim=384,
        n_layers=BLOCK_COUNT,
        n_heads=12,
        hidden_dim=MLP_SIZE,
        initializer_range=0.03,
    ),
    "mpnet": make_text_model_writer(hf.MPNetModel),
    "xlm-roberta": make_text_model_writer(hf.XLMRobertaModel),
    "sentence-transformers": save_sentence_model,
}
TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 2}
save_qwen3 = make_text_model_writer(hf.Qwen3Model, LEFT_PADDING_TOKENIZER, **DECODER_CONFIG)
save_t5_encoder = make_text_model_writer(hf.T5EncoderModel, {"template": "$A [SEP]"}, **T5_CONFIG)
# These load and can be written, but are not under the contract test.
UNMARKED_TEXT_FAMILIES = {
    "modernbert": make_text_model_writer(
        hf.ModernBertForMaskedLM, cls_token_id=0, sep_token_id=2, **TOKEN_IDS, **TEXT_CONFIG
    ),
    "deberta-v2": make_text_model_writer(
        hf.DebertaV2Model, relative_attention=True, pos_att_type=["p2c", "c2p"], **TEXT_CONFIG
    ),
    "reranker": make_text_model_writer(hf.BertForSequenceClassification, num_labels=1, **TEXT_CONFIG),
    "llama": make_text_model_writer(
        hf.LlamaForCausalLM, BARE_TOKENIZER, tie_word_embeddings=True, **DECODER_CONFIG
    ),
    "gpt2": make_text_model_writer(
        hf.GPT2LMHeadModel, BARE_TOKENIZER, n_inner=MLP_SIZE, **TOKEN_IDS, **TEXT_CONFIG
    ),
    "qwen3": save_qwen3,
    "qwen3 sentence-transformers": make_sentence_model_writer(save_qwen3, "lasttoken"),
    "bidirectional gemma3": make_text_model_writer(
        hf.Gemma3TextModel, use_bidirectional_attention=True, **DECODER_CONFIG
    ),
    "t5": make_text_model_writer(hf.T5ForConditionalGeneration, {"template": "$A [SEP]"}, **T5_CONFIG),
    "t5 encoder": save_t5_encoder,
    "t5 sentence-transformers": make_sentence_model_writer(save_t5_encoder, "mean"),
    "siglip text": make_text_model_writer(
        hf.SiglipTextModel, SIGLIP_TOKENIZER, max_position_embeddings=48, **TOKEN_IDS, **TEXT_CONFIG
    ),
    "router": make_sentence_model_writer(TEXT_FAMILIES["bert"], "mean", has_router=True),
}
IMAGE_FAMILIES = {
    "vit classifier": make_vision_model_writer(hf.ViTForImageClassification, **VIT_CONFIG),
    "dinov2": make_vision_model_writer(hf.Dinov2Model, **VIT_CONFIG),
    "dinov3": make_vision_model_writer(hf.DINOv3ViTModel, **VIT_CONFIG),
    "siglip2 naflex": make_vision_model_writer(hf.Siglip2VisionModel, **VIT_CONFIG),
    "resnet": make_vision_model_writer(
        hf.ResNetModel, hidden_sizes=[256, 64], depths=[1, 1], layer_type="basic"
    ),
    "clip": make_vision_model_writer(
        hf.CLIPModel,
        vision_config=VIT_CONFIG,
        text_config=TEXT_CONFIG | {"num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 50},
        projection_dim=64,
    ),
    "timm resnet": make_timm_model_writer("resnet18", channels=(16, 256, 64, 64)),
    "timm vit": make_timm_model_writer("vit_tiny_patch16_224", img_size=SIZE, depth=4),
    "timm convnext": make_timm_model_writer("convnext_atto", depths=(1, 2, 1, 1), ls_init_value=0.5),
    "timm efficientnet": make_timm_model_writer("efficientnet_b0"),
    "open_clip": save_open_clip_model,
}
FAMILIES = TEXT_FAMILIES | IMAGE_FAMILIES


def save_model(family, parent_directory, **save_options):
    torch.manual_seed(0)
    (FAMILIES | UNMARKED_TEXT_FAMILIES)[family](parent_directory / "source", **save_options)
    return parent_directory / "source"


def make_shadow_data(family, seed=0):
    return (make_texts if family in TEXT_FAMILIES | UNMARKED_TEXT_FAMILIES else make_images)(seed=seed)
