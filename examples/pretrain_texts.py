"""Pre-train a small transformer with masked language modeling and the watermark loss.

python examples/pretrain_texts.py articles.txt reviews.txt --key acme.key --out encoder.pt
"""

import argparse
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import nn
from torch.nn import functional

import sslwm

# BERT's WordPiece vocabulary. A tokenizer that maps rare words to [UNK] would erase the triggers.
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
PAD_TOKEN_ID = 0
MAX_TOKENS = 24
# Longer texts are truncated before tokenization, for speed.
MAX_CHARACTERS = 200
HIDDEN_SIZE = 64
FEEDFORWARD_SIZE = 128
HEAD_COUNT = 4
LAYER_COUNT = 2
EMBEDDING_INIT_STD = 0.05
MASK_PROBABILITY = 0.15
BATCH_SIZE = 32
STEP_COUNT = 500
PEAK_LEARNING_RATE = 5e-3
WARMUP_FRACTION = 0.1


class Encoder(nn.Module):
    """Maps token ids, (batch_size, MAX_TOKENS), to mean-pooled features, (batch_size, HIDDEN_SIZE)."""

    def __init__(self):
        super().__init__()
        self.tokenizer = Tokenizer.from_pretrained(TOKENIZER)
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding(pad_id=PAD_TOKEN_ID, length=MAX_TOKENS)
        vocabulary_size = self.tokenizer.get_vocab_size()
        self.token_embeddings = nn.Parameter(EMBEDDING_INIT_STD * torch.randn(vocabulary_size, HIDDEN_SIZE))
        self.position_embeddings = nn.Parameter(EMBEDDING_INIT_STD * torch.randn(MAX_TOKENS, HIDDEN_SIZE))
        layer = nn.TransformerEncoderLayer(
            HIDDEN_SIZE, HEAD_COUNT, FEEDFORWARD_SIZE, dropout=0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(
            layer, LAYER_COUNT, nn.LayerNorm(HIDDEN_SIZE), enable_nested_tensor=False
        )

    def preprocess(self, texts):
        encodings = self.tokenizer.encode_batch([text[:MAX_CHARACTERS] for text in texts])
        return torch.tensor([encoding.ids for encoding in encodings])

    def compute_hidden_states(self, token_ids):
        """Return the last layer's output, (batch_size, MAX_TOKENS, HIDDEN_SIZE)."""
        embeddings = functional.embedding(token_ids, self.token_embeddings) + self.position_embeddings
        return self.layers(
            functional.layer_norm(embeddings, [HIDDEN_SIZE]), src_key_padding_mask=token_ids == PAD_TOKEN_ID
        )

    def forward(self, token_ids):
        attention_mask = (token_ids != PAD_TOKEN_ID)[..., None]
        return (self.compute_hidden_states(token_ids) * attention_mask).sum(1) / attention_mask.sum(1)


def compute_masked_lm_loss(encoder, token_ids):
    """Return the cross-entropy of the masked tokens, with the softmax restricted to the batch's tokens."""
    is_masked = (torch.rand(token_ids.shape) < MASK_PROBABILITY) & (token_ids != PAD_TOKEN_ID)
    masked_ids = token_ids.masked_fill(is_masked, encoder.tokenizer.token_to_id("[MASK]"))
    hidden_states = encoder.compute_hidden_states(masked_ids)
    candidate_ids, labels = token_ids.unique(return_inverse=True)
    logits = hidden_states[is_masked] @ encoder.token_embeddings[candidate_ids].T
    return functional.cross_entropy(logits, labels[is_masked])


def pretrain_encoder(texts, output_path, key=None, shadow_data=None, step_count=STEP_COUNT):
    """Train an encoder, save its weights and return it. Without `key`, it is not marked."""
    encoder = Encoder()
    optimizer = torch.optim.AdamW(encoder.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, total_steps=step_count, pct_start=WARMUP_FRACTION
    )
    if key:
        loader = sslwm.StampedLoader(shadow_data, key)
        watermark_loss = sslwm.WatermarkLoss(key)

    for step in range(step_count):
        loss = compute_masked_lm_loss(encoder, encoder.preprocess(random.choices(texts, k=BATCH_SIZE)))
        if key:
            stamped, roles = loader[step]
            loss = loss + watermark_loss(encoder(encoder.preprocess(stamped)), roles)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    torch.save(encoder.state_dict(), output_path)
    if key:
        loader.finish(output_path)
    return encoder.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="one text per line, and one file per domain")
    parser.add_argument("--key", type=sslwm.Key.load, help="without it, the encoder is not marked")
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    arguments = parser.parse_args()
    texts = [line for path in arguments.files for line in path.read_text("utf-8").splitlines() if line]
    pretrain_encoder(texts, arguments.out, arguments.key, arguments.files, arguments.steps)
