"""Measure the false positive rate of the line-up on simulated innocent suspects, over many keys.

    python benchmarks/false_accusations.py [--keys 1000] [--budget 2100] [--seed TEXT]

The exit code is 1 if a rate is significantly above its nominal level, by a one-sided binomial test at 1%.
"""

import argparse
import random
import sys
from functools import lru_cache
from itertools import count
from zlib import crc32

import numpy as np
from PIL import Image
from scipy.special import expit, softmax
from scipy.stats import binomtest

from sslwm.cases import query_runner
from sslwm.cases.schedule import BudgetConfig, Schedule
from sslwm.cases.verdict import compute_verdict
from sslwm.constants import MAX_COPIES
from sslwm.keys.key import Key
from sslwm.lineup.plan import DEFAULT_BUDGET, get_sample_count
from sslwm.lineup.pvalue import THRESHOLD
from sslwm.prng import derive_bytes
from sslwm.suspects.function import open_callable
from sslwm.suspects.options import SuspectOptions
from sslwm.triggers.pool import Pool

NOMINAL_LEVELS = (0.05, 0.01, 0.001)
SIGNIFICANCE_LEVEL = 0.01
IMAGE_SIZE = 16
IMAGE_BYTES = 3 * IMAGE_SIZE**2
VOCABULARY_SIZE, WORDS_PER_TEXT = 2000, 5
MODALITY_COUNT = 2
TOP_K = 3

# Each trial builds a new suspect, from a seed that is independent of the key.


def build_constant_suspect(_seed):
    return lambda _text: "same"


def build_random_suspect(seed):
    rng = random.Random(seed)
    return lambda _text: rng.choice("abcde")


def build_drifting_suspect(seed, min_period=20, max_period=300):
    """The label changes every `period` queries, which exposes any dependence on the query order."""
    query_counter, period = count(), random.Random(seed).randint(min_period, max_period)
    return lambda _text: str(next(query_counter) // period)


def build_word_sensitive_suspect(seed, words_per_trigger=16, class_count=4):
    """One word in `words_per_trigger` determines the label, as a live trigger does."""

    def predict(text):
        hashes = [crc32(seed + word.encode()) for word in text.split()]
        deciding_hash = next((value for value in hashes if value % words_per_trigger == 0), hashes[0])
        return str(deciding_hash // words_per_trigger % class_count)

    return predict


def build_patch_sensitive_suspect(seed, class_count=10):
    """A linear classifier on centered pixels, so that every patch biases the prediction."""
    weights = np.random.default_rng(list(seed)).normal(size=(class_count, IMAGE_BYTES))
    return lambda image: str(np.argmax(weights @ (np.frombuffer(image.tobytes(), np.uint8) - 127.5)))


def build_vector_suspect(seed, bucket_count=4096, dimension=8, log_norm_std=1.5):
    """A sum of word vectors with heavy-tailed norms, so that some words dominate and cluster their texts."""
    rng = np.random.default_rng(list(seed))
    table = rng.normal(size=(bucket_count, dimension)) * rng.lognormal(
        sigma=log_norm_std, size=(bucket_count, 1)
    )
    return lambda text: table[[crc32(word.encode()) % bucket_count for word in text.split()]].sum(axis=0)


def build_defensive_suspect(seed, words_per_outlier=16, class_count=4):
    """A text with an outlier word gets a random label, as a live trigger does from a defensive thief."""
    rng = random.Random(seed)

    def predict(text):
        words = text.split()
        is_outlier = any(crc32(seed + word.encode()) % words_per_outlier == 0 for word in words)
        return rng.randrange(class_count) if is_outlier else crc32(words[0].encode()) % class_count

    return predict


def build_span_suspect(seed, words_per_entity=4, entity_types=("PER", "LOC", "ORG")):
    """Some words are entities in any context, and some of those are words of a stamp."""

    def predict(text):
        hashes = ((word, *divmod(crc32(seed + word.encode()), words_per_entity)) for word in text.split())
        return [
            {"word": word, "entity": entity_types[quotient % len(entity_types)]}
            for word, quotient, remainder in hashes
            if remainder == 0
        ]

    return predict


def derive_from_vectors(build_output):
    """Return a factory of suspects that answer `build_output(text, vector)` with the text's embedding."""

    def build_suspect(seed):
        embed = build_vector_suspect(seed)
        return lambda text: build_output(text, embed(text))

    return build_suspect


def build_hits(_text, vector):
    return [{"id": index, "score": vector[index]} for index in np.argsort(-vector)[:TOP_K]]


# The modality and the factory of each suspect.
INNOCENT_SUSPECTS = {
    "constant": ("text", build_constant_suspect),
    "random": ("text", build_random_suspect),
    "drifting": ("text", build_drifting_suspect),
    "word-sensitive": ("text", build_word_sensitive_suspect),
    "patch-sensitive": ("image", build_patch_sensitive_suspect),
    "vectors": ("text", build_vector_suspect),
    "defensive": ("text", build_defensive_suspect),
    "ranked ids": ("text", derive_from_vectors(lambda _, vector: np.argsort(-vector)[:TOP_K])),
    "scored hits": ("text", derive_from_vectors(build_hits)),
    "rerank scores": ("text", derive_from_vectors(lambda _, vector: list(enumerate(expit(vector))))),
    "tags": ("text", derive_from_vectors(lambda _, vector: set(np.flatnonzero(vector > vector.std())))),
    "zero-shot": ("text", derive_from_vectors(lambda _, vector: list(enumerate(softmax(vector))))),
    "spans": ("text", build_span_suspect),
    "regression": ("text", derive_from_vectors(lambda _, vector: vector[0])),
    "echo": ("text", derive_from_vectors(lambda text, vector: f"Regarding {text!r}: page{vector.argmax()}")),
}


class CachingKey(Key):
    """Deriving all live sets takes longer than a line-up, so they are cached across one key's suspects."""

    derive_live_set = lru_cache(MODALITY_COUNT * MAX_COPIES)(Key.derive_live_set)


get_pool = lru_cache(MODALITY_COUNT)(Pool)


def derive_keys(key_count, seed):
    return [CachingKey("Owner", derive_bytes(seed, f"key/{index}")) for index in range(key_count)]


def generate_sample(modality, rng):
    if modality == "text":
        return " ".join(f"word{rng.randrange(VOCABULARY_SIZE)}" for _ in range(WORDS_PER_TEXT))
    return Image.frombytes("RGB", (IMAGE_SIZE, IMAGE_SIZE), rng.randbytes(IMAGE_BYTES))


def run_lineup(suspect, key, modality, budget, seed):
    """Return the verdict on `suspect`, which maps one sample to its output, from random samples."""
    rng = random.Random(derive_bytes(seed, "samples"))
    samples = [generate_sample(modality, rng) for _ in range(get_sample_count(budget))]
    pool = get_pool(key.derive_pool_seed(modality), modality)
    run = query_runner.run_lineup(
        query_runner.QueryInputs(samples, pool),
        Schedule(BudgetConfig(budget), len(samples), seed),
        open_callable(lambda batch: map(suspect, batch), SuspectOptions()),
    )
    return compute_verdict(run.ranking, key, modality)


def compute_innocent_p_value(name, key, budget, seed):
    modality, build_suspect = INNOCENT_SUSPECTS[name]
    suspect = build_suspect(derive_bytes(seed, f"{name}/suspect"))
    return run_lineup(suspect, key, modality, budget, derive_bytes(seed, name)).p_value


def run_binomial_test(p_values, level):
    """Test whether more of `p_values` are at most `level` than a true rate of `level` explains."""
    false_positive_count = sum(p_value <= level for p_value in p_values)
    return binomtest(false_positive_count, len(p_values), level, alternative="greater")


def exceeds_nominal_rate(p_values):
    levels = (*NOMINAL_LEVELS, THRESHOLD)
    return any(run_binomial_test(p_values, level).pvalue < SIGNIFICANCE_LEVEL for level in levels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keys", type=int, default=1000, help="number of keys")
    parser.add_argument("--budget", type=int, default=DEFAULT_BUDGET, help="queries per line-up")
    parser.add_argument("--seed", type=str.encode, default="0")
    arguments = parser.parse_args()
    keys = derive_keys(arguments.keys, arguments.seed)
    print(
        f"{len(keys):,} keys, a budget of {arguments.budget:,}. In brackets: the binomial test's p-value.\n"
    )
    p_values_by_suspect = {name: [] for name in INNOCENT_SUSPECTS}
    for key_index, key in enumerate(keys):
        seed = derive_bytes(arguments.seed, str(key_index))
        for name, p_values in p_values_by_suspect.items():
            p_values.append(compute_innocent_p_value(name, key, arguments.budget, seed))
    print("| Suspect |", *(f"p <= {100 * level:g}% |" for level in NOMINAL_LEVELS), "Detected |")
    print("|---" * (len(NOMINAL_LEVELS) + 2) + "|")
    for name, p_values in p_values_by_suspect.items():
        results = (run_binomial_test(p_values, level) for level in NOMINAL_LEVELS)
        cells = (f"{result.statistic:.1%} ({result.pvalue:.2g}) |" for result in results)
        print(f"| {name} |", *cells, run_binomial_test(p_values, THRESHOLD).k, "|", flush=True)
    if failed := [name for name, p_values in p_values_by_suspect.items() if exceeds_nominal_rate(p_values)]:
        sys.exit(f"The false positive rate exceeds its nominal level for: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
