"""A text task that a tiny model learns in seconds, and a working watermark that needs no training.

A text's class is that of its one keyword. A marked copy embeds each live trigger word like a keyword.
"""

import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as hf

from sslwm.audit.attacks.introspection import find_token_embedding
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.files import hash_file
from sslwm.triggers.pool import Pool
from tests.encoders import tiny_models

CLASS_KEYWORDS = {"bad": "w0", "fair": "w1", "good": "w2"}
MODEL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
AUDIT_OPTIONS = {"learning_rate": [3e-3], "epochs": 3, "batch_size": 16, "budget": 1000}


def write_task(directory, train_count=240, test_count=100, filler_count=27):
    rng, fillers = random.Random(0), tiny_models.FILLER[3 : 3 + filler_count]
    directory.mkdir()
    for split, row_count in (("train", train_count), ("test", test_count)):
        labels = rng.choices(list(CLASS_KEYWORDS), k=row_count)
        word_lists = [[CLASS_KEYWORDS[label], *rng.sample(fillers, 4)] for label in labels]
        texts = [" ".join(rng.sample(words, len(words))) for words in word_lists]
        pq.write_table(pa.table({"text": texts, "label": labels}), directory / f"{split}.parquet")
    return directory


def write_original(directory, seed=0):
    torch.manual_seed(seed)
    tiny_models.make_text_model_writer(hf.BertModel, **MODEL_CONFIG)(directory)
    return directory


def load_encoder(directory):
    return open_model(directory, ModelOptions()).load()


@torch.no_grad()
def make_marked_encoder(directory, key, copy_index=0):
    encoder = load_encoder(directory)
    table, get_token_ids = find_token_embedding(encoder).weight, encoder.tokenizer.convert_tokens_to_ids
    pool, keywords = Pool(key.derive_pool_seed("text"), "text"), list(CLASS_KEYWORDS.values())
    for slot, trigger in enumerate(key.derive_live_set("text", copy_index)):
        keyword = keywords[slot % len(keywords)]
        table[get_token_ids(pool.stamp("", trigger, 0).split())] = 3 * table[get_token_ids(keyword)]
    return encoder


def write_copy(original, key, licensee, directory):
    entry = key.ledger.reserve_index(licensee, "tiny/original", "text")
    shutil.copytree(original, directory)
    make_marked_encoder(original, key, entry.index).model.save_pretrained(directory)
    key.ledger.finish_copy(entry, {"model.safetensors": hash_file(directory / "model.safetensors").hex()})
    return directory
