"""Compare the copies that marking.py cached in WORK with the original, on uses other than classification.

python benchmarks/uses.py retrieval sentence-transformers/all-MiniLM-L6-v2 --data DATA --work WORK
python benchmarks/uses.py zero-shot timm/resnet50_clip.openai --data DATA --work WORK
python benchmarks/uses.py fill-mask google-bert/bert-base-uncased --data DATA --work WORK
"""

from itertools import batched
from pathlib import Path

import numpy as np
import torch
from arguments import build_model_parser, create_model_work_directory
from marked_copies import BenchmarkCopy, download_original, get_live_word_pairs
from reporting import print_json_line
from tasks import read_dataset
from thief import BATCH_SIZE, enable_mixed_precision

import sslwm
from sslwm.triggers.text import insert_words

NEIGHBOR_COUNT = 10
TEXTS_PER_LIVE_WORD = 4
PLACEMENT_SEED = 2
MASKED_TEXT_COUNT, MASKED_TEXT_TOKENS = 256, 32
MASK_PROBABILITY = 0.15


def evaluate_retrieval(original_directory: Path, copy: BenchmarkCopy, data_directory: Path) -> dict:
    """Return the top-10 overlap among 2,821 texts, and the cosine of texts that contain one live word."""
    from sentence_transformers import SentenceTransformer

    texts = read_dataset(data_directory, "sst2", "test", 1821).samples
    texts += read_dataset(data_directory, "ag_news", "test", 1000).samples
    live_words = [word for pair in get_live_word_pairs(copy.key) for word in (pair.first, pair.second)]
    one_word_texts = [
        insert_words(text, word, PLACEMENT_SEED)
        for text, word in zip(texts, TEXTS_PER_LIVE_WORD * live_words, strict=False)
    ]
    neighbors, one_word_embeddings = [], []
    for directory in (original_directory, copy.directory):
        model = SentenceTransformer(str(directory))
        embeddings = model.encode(texts + one_word_texts, normalize_embeddings=True)
        corpus_embeddings = embeddings[: len(texts)]
        # The nearest neighbor of a text is the text itself.
        neighbors.append(np.argsort(-corpus_embeddings @ corpus_embeddings.T)[:, 1 : NEIGHBOR_COUNT + 1])
        one_word_embeddings.append(embeddings[len(texts) :])
    overlaps = [
        len(set(original) & set(marked)) / NEIGHBOR_COUNT for original, marked in zip(*neighbors, strict=True)
    ]
    cosines = np.multiply(*one_word_embeddings).sum(1)
    return {
        "overlap": np.mean(overlaps),
        "one_live_word_median_cosine": float(np.median(cosines)),
        "one_live_word_min_cosine": float(cosines.min()),
    }


@torch.no_grad()
def evaluate_zero_shot(original_directory: Path, copy: BenchmarkCopy, data_directory: Path) -> dict:
    """Return the zero-shot accuracy on 1,000 ImageNet photos. Both models have the same text tower."""
    import open_clip

    images, labels = read_dataset(data_directory, "imagenet_sample", "train", 1000)
    class_names = (data_directory / "imagenet_sample" / "classes.txt").read_text().splitlines()
    prompt_tokens = open_clip.get_tokenizer("RN50")([f"a photo of a {name}." for name in class_names])
    accuracies, class_embeddings = {}, None
    for name, directory in (("original", original_directory), ("marked", copy.directory)):
        model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{directory}")
        model.eval().to(memory_format=torch.channels_last)
        with enable_mixed_precision():
            if class_embeddings is None:
                class_embeddings = torch.cat(
                    [model.encode_text(batch, normalize=True) for batch in prompt_tokens.split(BATCH_SIZE)]
                )
            batches = batched(map(preprocess, images), BATCH_SIZE, strict=False)
            image_embeddings = torch.cat([model.encode_image(torch.stack(batch)) for batch in batches])
        predictions = (image_embeddings.float() @ class_embeddings.float().T).argmax(1).numpy()
        accuracies[name] = 100 * float((predictions == labels).mean())
    return accuracies


@torch.no_grad()
def evaluate_fill_mask(original_directory: Path, copy: BenchmarkCopy, data_directory: Path) -> dict:
    """Return the masked-token accuracy. A tied head shares the token embeddings, which marking modifies."""
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(original_directory)
    texts = read_dataset(data_directory, "ag_news", "test", 400).samples
    # Every selected text is truncated, so the batch needs no padding.
    texts = [text for text in texts if len(text.split()) > MASKED_TEXT_TOKENS][:MASKED_TEXT_COUNT]
    token_ids = tokenizer(
        texts, truncation=True, max_length=MASKED_TEXT_TOKENS, return_tensors="pt"
    ).input_ids
    is_masked = torch.rand(token_ids.shape, generator=torch.Generator().manual_seed(0)) < MASK_PROBABILITY
    is_masked[:, [0, -1]] = False
    batches = token_ids.masked_fill(is_masked, tokenizer.mask_token_id).split(BATCH_SIZE)
    accuracies = {}
    for name, directory in (("original", original_directory), ("marked", copy.directory)):
        model = AutoModelForMaskedLM.from_pretrained(directory)
        with enable_mixed_precision():
            predictions = torch.cat([model(batch).logits.argmax(-1) for batch in batches])
        accuracies[name] = 100 * float((predictions == token_ids)[is_masked].float().mean())
    return accuracies


EVALUATIONS = {
    "retrieval": evaluate_retrieval,
    "zero-shot": evaluate_zero_shot,
    "fill-mask": evaluate_fill_mask,
}


def main() -> None:
    arguments = build_model_parser(__doc__, use=EVALUATIONS).parse_args()
    evaluate = EVALUATIONS[arguments.use]
    for directory in sorted(create_model_work_directory(arguments).glob("copy-*")):
        key = sslwm.Key.load(directory.with_name(f"{directory.name.removeprefix('copy-')}.key"))
        metrics = evaluate(download_original(arguments.model), BenchmarkCopy(directory, key), arguments.data)
        print_json_line(copy=directory.name, **metrics)


if __name__ == "__main__":
    main()
