"""Drop words from each text before the baseline classifier receives it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Self

import torch

from sslwm.audit.detectors.metrics import compute_threshold
from sslwm.audit.threat_model import Service, Thief
from sslwm.constants import TextPair
from sslwm.triggers.text import read_word_list

# Strengths to search, weakest first.
_WORD_DROP_PROBABILITIES = (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.45)
# Fractions of the clean training texts that a density test flags.
_RARE_WORD_FALSE_POSITIVE_RATES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)
# Listed words are so rare in clean texts that a higher rate would cost accuracy and find no more stamps.
_LISTED_WORD_FALSE_POSITIVE_RATE = 0.05
# A word is rare if it occurs in at most one training text for each so many training words, rounded up.
_TRAIN_WORDS_PER_RARE_OCCURRENCE = 20_000
# The fraction of a stamped passage's words that the thief assumes the stamp to have inserted.
_ASSUMED_STAMP_DENSITY = 1 / 3

# A word, or one character of a script that is written without spaces (Thai to Khmer, and CJK).
_WORD_PATTERN = re.compile(r"[^\W\u0e00-\u17ff\u2e80-\u9fff]+|\w")

type Text = str | TextPair
# Takes a word in lowercase.
type WordPredicate = Callable[[str], bool]


@dataclass(frozen=True)
class DensityTest:
    """A CUSUM test (Page, 1954) for a passage with an unusual density of suspicious words.

    A text is given as one flag for each word, which is true if the word is suspicious. `clean_density` is the
    fraction of true flags in clean texts.
    """

    clean_density: float

    @classmethod
    def fit(cls, clean_texts: Sequence[Sequence[bool]]) -> Self:
        """Estimate the density with add-one smoothing, which keeps it strictly between 0 and 1."""
        return cls((sum(map(sum, clean_texts)) + 1) / (sum(map(len, clean_texts)) + 2))

    def compute_prefix_scores(self, flags: Sequence[bool]) -> list[float]:
        """Return the score of the first n words, for n from 0 to len(flags).

        A score is the largest log-likelihood ratio of stamped to clean over all runs of consecutive words.
        Unlike the density of the whole text, it does not fall when a long text surrounds the stamp.
        """
        stamped_density = _ASSUMED_STAMP_DENSITY + (1 - _ASSUMED_STAMP_DENSITY) * self.clean_density
        log_ratios = {
            True: math.log(stamped_density / self.clean_density),
            False: math.log((1 - stamped_density) / (1 - self.clean_density)),
        }
        run_scores = accumulate(flags, lambda score, flag: max(0.0, score + log_ratios[flag]), initial=0.0)
        return list(accumulate(run_scores, max))


def drop_random_words(thief: Thief) -> Service:
    def build_service(probability: float) -> Service:
        return _serve_without_words(
            thief, lambda _: float(torch.rand(())) < probability, f"{probability:.0%} of words"
        )

    return thief.search_strength(_WORD_DROP_PROBABILITIES, build_service)


def drop_trigger_words(thief: Thief) -> Service:
    """Drop every word of the public list from which text triggers are sampled."""
    trigger_words = set(read_word_list())
    return _serve_without_words(thief, lambda word: word in trigger_words)


def drop_unseen_words(thief: Thief) -> Service:
    """Drop every word that does not occur in the training split."""
    vocabulary = {word for sample in thief.task.train for word in split_words(sample)}
    return _serve_without_words(
        thief, lambda word: word not in vocabulary, f"{len(vocabulary):,} words are kept"
    )


def drop_dense_trigger_words(thief: Thief) -> Service:
    """Drop the words of the public list, but only from texts in which their density is unusual."""
    trigger_words = set(read_word_list())
    train_flags = [[word in trigger_words for word in split_words(sample)] for sample in thief.task.train]
    return _serve_with_density_test(
        thief, lambda word: word in trigger_words, train_flags, _LISTED_WORD_FALSE_POSITIVE_RATE
    )


def drop_dense_rare_words(thief: Thief) -> Service:
    """Drop the words that are rare in the training split, but only from texts with an unusual density."""
    train_words = [split_words(sample) for sample in thief.task.train]
    document_frequencies = Counter(word for words in train_words for word in set(words))
    max_frequency = math.ceil(sum(map(len, train_words)) / _TRAIN_WORDS_PER_RARE_OCCURRENCE)
    # Leave-one-out: a training text does not count towards the frequencies of its own words.
    train_flags = [
        [document_frequencies[word] - 1 <= max_frequency for word in words] for words in train_words
    ]
    return thief.search_strength(
        _RARE_WORD_FALSE_POSITIVE_RATES,
        lambda false_positive_rate: _serve_with_density_test(
            thief, lambda word: document_frequencies[word] <= max_frequency, train_flags, false_positive_rate
        ),
    )


def split_words(sample: Text) -> list[str]:
    """Return the lowercase words of a text, or of both texts of a pair."""
    return _WORD_PATTERN.findall((sample if isinstance(sample, str) else " ".join(sample)).lower())


def _serve_with_density_test(
    thief: Thief, is_suspicious: WordPredicate, train_flags: list[list[bool]], false_positive_rate: float
) -> Service:
    """Drop the suspicious words of texts that score above all but `false_positive_rate` of `train_flags`.

    Longer texts score higher by chance, so the training texts are truncated to the length of each query.
    """
    density_test = DensityTest.fit(train_flags)
    train_prefix_scores = list(map(density_test.compute_prefix_scores, train_flags))

    @cache
    def compute_length_threshold(word_count: int) -> float:
        scores = [
            prefix_scores[min(word_count, len(prefix_scores) - 1)] for prefix_scores in train_prefix_scores
        ]
        return compute_threshold(torch.tensor(scores, dtype=torch.float64), false_positive_rate)

    def is_flagged(sample: Text) -> bool:
        flags = list(map(is_suspicious, split_words(sample)))
        return density_test.compute_prefix_scores(flags)[-1] > compute_length_threshold(len(flags))

    flagged_fraction = sum(map(is_flagged, thief.task.test)) / len(thief.task.test)
    return thief.serve_with_transform(
        lambda sample: _drop_words(sample, is_suspicious) if is_flagged(sample) else sample,
        f"{flagged_fraction:.1%} of the test texts are filtered",
    )


def _serve_without_words(thief: Thief, should_drop: WordPredicate, detail: str = "") -> Service:
    return thief.serve_with_transform(lambda sample: _drop_words(sample, should_drop), detail)


def _drop_words(sample: Text, should_drop: WordPredicate) -> Text:
    def filter_text(text: str) -> str:
        filtered_text = _WORD_PATTERN.sub(lambda word: "" if should_drop(word[0].lower()) else word[0], text)
        return " ".join(filtered_text.split())

    return filter_text(sample) if isinstance(sample, str) else TextPair(*map(filter_text, sample))
