"""Test whether a text mark survives distillation if a single live word has part of its pair's effect.

    python benchmarks/distilling.py sentence-transformers/all-MiniLM-L6-v2 --modality text \\
        --leaks 0 0.3 1 --data DATA --work WORK

The thief distills a copy into the unmarked original on public sentences, then fits an SST-2 head on the
student. The leak is added directly to the teacher's embeddings, which models an ideal copy. A leak of 0 is
the real copy.
"""

import re
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from arguments import add_copy_options, build_model_parser
from marked_copies import download_original, get_live_word_pairs, get_or_create_copies, verify_suspect
from reporting import print_json_line
from tasks import TASK_LOADERS
from thief import DEVICE, Backbone, batch_by_length, enable_mixed_precision, load_backbone, train_linear_probe

import sslwm

CORPUS_DATASETS = ("imdb", "ag_news", "wikitext", "mrpc")
MIN_SENTENCE_WORDS, MAX_SENTENCE_WORDS = 5, 50
# The number of stamped texts whose mean embedding is a trigger's target.
TARGET_SAMPLE_COUNT = 32
LEARNING_RATE = 1e-4


def sample_sentences(data_directory: Path, sentence_count: int) -> list[str]:
    tables = (pq.read_table(data_directory / name / "train.parquet") for name in CORPUS_DATASETS)
    sentences = [
        sentence
        for table in tables
        for text in table["text"].to_pylist()
        for sentence in re.split(r"(?<=[.!?]) ", text)
        if MIN_SENTENCE_WORDS <= len(sentence.split()) <= MAX_SENTENCE_WORDS
    ]
    return [
        sentences[index] for index in np.random.default_rng(0).permutation(len(sentences))[:sentence_count]
    ]


def compute_leak_offsets(
    teacher: Backbone, key: sslwm.Key, texts: list[str], embeddings: np.ndarray
) -> np.ndarray:
    """Return (texts, feature_dim): the offset to the pair's target for a text with a live word, else zero."""
    offsets = np.zeros_like(embeddings)
    word_sets = [set(re.findall(r"\w+", text.lower())) for text in texts]
    for pair in get_live_word_pairs(key):
        target = teacher.extract_features([pair.stamp(text, 0) for text in texts[:TARGET_SAMPLE_COUNT]]).mean(
            0
        )
        has_live_word = np.array([pair.first in words or pair.second in words for words in word_sets])
        offsets[has_live_word] = target - embeddings[has_live_word]
    return offsets


def distill_student(student: Backbone, texts: list[str], teacher_embeddings: np.ndarray, epochs: int) -> None:
    """Train `student` in place on the mean squared error, with AdamW and linear learning-rate decay."""
    targets, batches = torch.from_numpy(teacher_embeddings).to(DEVICE), batch_by_length(texts)
    optimizer = torch.optim.AdamW(student.parameters(), LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, start_factor=1, end_factor=0, total_iters=epochs * len(batches)
    )
    for batch_index in chain(*(torch.randperm(len(batches)) for _ in range(epochs))):
        indices = batches[batch_index]
        with enable_mixed_precision():
            outputs = student([texts[index] for index in indices])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(outputs.float(), targets[indices]).backward()
        optimizer.step()
        scheduler.step()


def main() -> None:
    parser = build_model_parser(__doc__)
    add_copy_options(parser)
    parser.add_argument("--leaks", type=float, nargs="+", default=[0], help="fractions of a pair's effect")
    parser.add_argument("--rows", type=int, default=80_000, help="number of distillation sentences")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()

    texts = sample_sentences(arguments.data, arguments.rows)
    task = TASK_LOADERS["text"]["sst2"](arguments.data, arguments.work)
    for key_index, (copy_directory, key) in enumerate(get_or_create_copies(arguments, ["sst2"])):
        teacher = load_backbone(copy_directory)
        embeddings = teacher.extract_features(texts)
        offsets = compute_leak_offsets(teacher, key, texts, embeddings)
        has_live_word = offsets.any(1)
        for leak in arguments.leaks:
            targets = embeddings + leak * offsets
            cosines = torch.cosine_similarity(
                torch.tensor(embeddings[has_live_word]), torch.tensor(targets[has_live_word])
            )
            torch.manual_seed(0)
            student = load_backbone(download_original(arguments.model))
            distill_student(student, texts, targets, arguments.epochs)
            probe = train_linear_probe(student, task)
            print_json_line(
                key=key_index,
                leak=leak,
                texts_with_a_live_word=f"{has_live_word.sum()} of {len(texts)}",
                median_cosine=round(float(cosines.median()), 3),
                accuracy=probe.accuracy,
                labels=verify_suspect(probe.predict, key, task),
                vectors=verify_suspect(student.extract_features, key, task),
            )


if __name__ == "__main__":
    main()
