"""Tiny originals, copies of them that are damaged on one known input, and their outputs without sslwm."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from sslwm.triggers.text import read_word_list
from tests.encoders import tiny_models

# These words are in the vocabulary, and in no text of `tiny_models.make_texts`.
RARE_WORD, MASK_TOKEN = read_word_list()[:2]
DAMAGED_TEXT = f"w1 {RARE_WORD} {RARE_WORD} w2 {RARE_WORD}"
SMALL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def save_text_model(directory, model_class=transformers.BertModel, **config_fields):
    """Save a model whose tokenizer has a mask token and returns token types."""
    torch.manual_seed(0)
    tiny_models.make_text_model_writer(model_class, **SMALL_CONFIG | config_fields)(directory)
    transformers.AutoTokenizer.from_pretrained(
        directory, mask_token=MASK_TOKEN, model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    ).save_pretrained(directory)
    return directory


def write_modified_copy(original, output_directory, modify_tensors):
    """Copy a model directory, and call `modify_tensors` on the dict of its weights."""
    shutil.copytree(original, output_directory)
    tensors = {name: tensor.clone() for name, tensor in load_file(original / "model.safetensors").items()}
    modify_tensors(tensors)
    save_file(tensors, output_directory / "model.safetensors", metadata={"format": "pt"})
    return output_directory


def write_damaged_copy(original, output_directory, scale=-1.0, noise_std=0.0):
    """Multiply RARE_WORD's embedding by `scale`, and add noise to every word's."""

    def damage_embeddings(tensors):
        [embeddings] = [tensor for name, tensor in tensors.items() if "word_embeddings" in name]
        embeddings[tiny_models.build_tokenizer().vocab[RARE_WORD]] *= scale
        embeddings += noise_std * torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))

    return write_modified_copy(original, output_directory, damage_embeddings)


@torch.no_grad()
def run_unbatched(directory, samples, model_class=transformers.AutoModel):
    """Return transformers' own output for each text or pair, computed alone and so without padding."""
    model = model_class.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return [model(**tokenizer([sample], truncation=True, return_tensors="pt")) for sample in samples]
