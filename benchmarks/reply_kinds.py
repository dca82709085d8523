"""Measure the p-value for each kind of reply, on a marked copy and on its unmarked original.

    python benchmarks/reply_kinds.py COPY ORIGINAL --key KEY --dataset ag_news --data DATA

Each suspect is a function on the frozen encoder: a search, a reranker, a tagger and so on. `verify` runs with
its default options. Token labels come from a linear head that is fitted to capitalization and digits.
The exit code is 1 if the copy's p-value is above 1e-9, or if the original is detected.
"""

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from marked_copies import VERIFICATION_SAMPLE_COUNT, download_original
from reporting import print_table_header, print_table_row, round_p_value
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import normalize
from tasks import read_dataset
from thief import DEVICE, MAX_TOKENS, Backbone, fit_logistic_head, load_backbone

import sslwm
from sslwm.suspects.inputs import hash_input

MAX_P_VALUE = 1e-9
CORPUS_SIZE, TOKEN_TRAIN_COUNT = 600, 150
TOP_K, RERANK_DOCUMENT_COUNT, TAG_COUNT = 10, 8, 12
# Each tag applies to this fraction of the corpus, which leaves many inputs without a tag.
TAG_RATE = 0.08
# Convert a cosine to a logit: for the reranker, most documents then have a probability near 0.
LOGIT_SCALE, RERANK_LOGIT_BIAS = 20, -10
OUTSIDE_LABEL = "O"


class Encoding(NamedTuple):
    """An input, its unit-length embedding and, for a text, the label and the offsets of each word."""

    sample: Any
    embedding: np.ndarray
    word_labels: list[tuple[str, int, int]]


@dataclass(frozen=True)
class Heads:
    """What a deployer fits on a corpus. `documents` and `class_centroids` have unit-length rows."""

    corpus: list
    documents: np.ndarray
    class_centroids: np.ndarray
    tag_thresholds: np.ndarray
    regressor: Ridge
    classifier: Pipeline

    def search(self, embedding: np.ndarray) -> list[tuple[int, float]]:
        cosines = self.documents @ embedding
        return [(int(index), float(cosines[index])) for index in np.argsort(-cosines)[:TOP_K]]

    def rerank(self, embedding: np.ndarray) -> list[dict]:
        scores = expit(LOGIT_SCALE * self.documents[:RERANK_DOCUMENT_COUNT] @ embedding + RERANK_LOGIT_BIAS)
        return [{"index": index, "relevance_score": scores[index]} for index in np.argsort(-scores)]

    def predict_tags(self, embedding: np.ndarray) -> list[str]:
        is_tagged = self.documents[:TAG_COUNT] @ embedding > self.tag_thresholds
        return [f"tag-{index}" for index in np.flatnonzero(is_tagged)]

    def classify_zero_shot(self, embedding: np.ndarray) -> dict:
        scores = softmax(LOGIT_SCALE * self.class_centroids @ embedding)
        order = np.argsort(-scores)
        return {"labels": [f"class-{index}" for index in order], "scores": scores[order]}

    def classify_top_1(self, embedding: np.ndarray) -> dict:
        [probabilities] = self.classifier.predict_proba([embedding])
        return {"label": f"class-{probabilities.argmax()}", "score": probabilities.max()}


type ReplyFunction = Callable[[Heads, Encoding], Any]

REPLIES: dict[str, ReplyFunction] = {
    "label": lambda heads, query: heads.classify_top_1(query.embedding)["label"],
    "label with score": lambda heads, query: heads.classify_top_1(query.embedding),
    "ranked ids": lambda heads, query: [index for index, _ in heads.search(query.embedding)],
    "ranked ids with scores": lambda heads, query: {
        "hits": [{"id": f"doc-{index}", "score": score} for index, score in heads.search(query.embedding)]
    },
    "rerank scores": lambda heads, query: {"results": heads.rerank(query.embedding)},
    "tags": lambda heads, query: heads.predict_tags(query.embedding),
    "zero-shot": lambda heads, query: heads.classify_zero_shot(query.embedding),
    "regression": lambda heads, query: heads.regressor.predict([query.embedding])[0],
}
TEXT_REPLIES: dict[str, ReplyFunction] = {
    "ranked documents": lambda heads, query: [
        heads.corpus[index] for index, _ in heads.search(query.embedding)
    ],
    "answer with echo": lambda heads, query: {
        "answer": f"Regarding {query.sample!r}: {heads.corpus[heads.search(query.embedding)[0][0]]}"
    },
    "token labels": lambda _, query: [label for label, _, _ in query.word_labels],
    "entity spans": lambda _, query: [
        {"entity_group": label, "start": start, "end": end}
        for label, start, end in query.word_labels
        if label != OUTSIDE_LABEL
    ],
}


def fit_heads(backbone: Backbone, corpus: list, labels: np.ndarray) -> Heads:
    documents = normalize(backbone.extract_features(corpus))
    centroids = normalize([documents[labels == label].mean(axis=0) for label in np.unique(labels)])
    return Heads(
        corpus=corpus,
        documents=documents,
        class_centroids=centroids,
        tag_thresholds=np.quantile(documents @ documents[:TAG_COUNT].T, 1 - TAG_RATE, axis=0),
        regressor=Ridge().fit(documents, labels % 2),
        classifier=fit_logistic_head(documents, labels),
    )


@torch.no_grad()
def extract_word_features(backbone: Backbone, texts: list[str]) -> list[dict[tuple[int, int], np.ndarray]]:
    """Return, for each text, the hidden state of each word's first token, by the word's offsets."""
    batch = backbone.tokenizer(
        texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    hidden_states = backbone.model(**batch.to(DEVICE))[0].float().cpu().numpy()
    return [
        {
            word.span(): hidden_states[row, token_index]
            for word in re.finditer(r"\S+", text)
            if (token_index := batch.char_to_token(row, word.start())) is not None
        }
        for row, text in enumerate(texts)
    ]


def fit_token_head(backbone: Backbone, texts: list[str]) -> Pipeline:
    features, labels = [], []
    for text, words in zip(texts, extract_word_features(backbone, texts), strict=True):
        for (start, _), vector in words.items():
            features.append(vector)
            labels.append(
                "NUMBER" if text[start].isdigit() else "NAME" if text[start].isupper() else OUTSIDE_LABEL
            )
    return fit_logistic_head(np.array(features), np.array(labels))


def encode_samples(backbone: Backbone, token_head: Pipeline | None, samples: list) -> list[Encoding]:
    embeddings = normalize(backbone.extract_features(samples))
    word_labels: list[list] = [[] for _ in samples]
    for row, words in enumerate(extract_word_features(backbone, samples) if token_head else ()):
        labels = token_head.predict(list(words.values())).tolist()
        word_labels[row] = [(label, *offsets) for label, offsets in zip(labels, words, strict=True)]
    return list(map(Encoding, samples, embeddings, word_labels, strict=True))


def verify_model(directory: Path, arguments: argparse.Namespace) -> dict[str, list[sslwm.Verdict]]:
    """Return one verdict for each seed, by kind of reply."""
    backbone, key = load_backbone(directory), sslwm.Key.load(arguments.key)
    corpus, labels = read_dataset(arguments.data, arguments.dataset, "train", CORPUS_SIZE)
    samples = read_dataset(arguments.data, arguments.dataset, "test", VERIFICATION_SAMPLE_COUNT).samples
    heads = fit_heads(backbone, corpus, labels)
    token_head = fit_token_head(backbone, corpus[:TOKEN_TRAIN_COUNT]) if backbone.tokenizer else None
    # Line-ups with one seed share their first rounds.
    encodings: dict[str, Encoding] = {}

    def build_suspect(reply: ReplyFunction) -> Callable[[list], list]:
        def predict(batch: list) -> list:
            digests = list(map(hash_input, batch))
            missing = {
                digest: sample
                for digest, sample in zip(digests, batch, strict=True)
                if digest not in encodings
            }
            if missing:
                encodings.update(
                    zip(missing, encode_samples(backbone, token_head, list(missing.values())), strict=True)
                )
            return [reply(heads, encodings[digest]) for digest in digests]

        return predict

    replies = REPLIES | TEXT_REPLIES if backbone.tokenizer else REPLIES
    return {
        kind: [
            sslwm.verify(build_suspect(reply), key, samples, arguments.budget, seed=seed)
            for seed in range(arguments.seeds)
        ]
        for kind, reply in replies.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("copy", type=Path, help="directory of the marked copy")
    parser.add_argument("original", help="directory or Hugging Face Hub id of the unmarked encoder")
    parser.add_argument("--key", type=Path, required=True, help="the copy's key file")
    parser.add_argument("--data", type=Path, required=True, help="directory of datasets")
    parser.add_argument("--dataset", required=True, help="a labelled dataset of the encoder's modality")
    parser.add_argument("--budget", type=int, default=500, help="queries per line-up")
    parser.add_argument("--seeds", type=int, default=1, help="line-ups per kind of reply and model")
    arguments = parser.parse_args()
    original = Path(arguments.original)
    marked_verdicts = verify_model(arguments.copy, arguments)
    control_verdicts = verify_model(
        original if original.is_dir() else download_original(arguments.original), arguments
    )

    print_table_header("Reply", "Copy: largest p", "Original: least p", "Original: outcomes")
    failed_kinds = []
    for kind, controls in control_verdicts.items():
        max_p_value = max(verdict.p_value for verdict in marked_verdicts[kind])
        min_control_p_value = min(verdict.p_value for verdict in controls)
        outcomes = sorted({verdict.reason_code or verdict.outcome for verdict in controls})
        print_table_row(
            kind, round_p_value(max_p_value), round_p_value(min_control_p_value), ", ".join(outcomes)
        )
        if max_p_value > MAX_P_VALUE or "detected" in outcomes:
            failed_kinds.append(kind)
    if failed_kinds:
        sys.exit(
            f"The copy has p > {MAX_P_VALUE:g} or the original is detected for: {', '.join(failed_kinds)}."
        )


if __name__ == "__main__":
    main()
