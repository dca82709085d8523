"""Find the parts of a textual answer that are not its prediction: a quote of the query, or a measurement."""

import re
from collections import defaultdict
from collections.abc import Sequence

# An answer echoes its query if it contains a prefix of this length, which must extend this far past the
# prefix that all samples share.
ECHO_PREFIX_LENGTH = 12
ECHO_DISTINCT_LENGTH = 3
# A word, or one character of a script that is written without spaces (Thai to Khmer, and CJK).
_WORD = re.compile(r"[^\W\u0e00-\u17ff\u2e80-\u9fff]+|\w")
# The distinct values that make a number in a label a measurement: a fraction in one label, or any number
# in each of two labels.
MIN_DISTINCT_FRACTIONS = 5
MIN_DISTINCT_NUMBERS = 3
_FRACTION = re.compile(r"(?<![\w.])-?(\d?\.\d+(e-?\d+)?(?![\d.%])|[\d.]+ ?%)")
# Excludes a number that is part of an identifier, as in `LABEL_3` or `doc-17`.
_NUMBER = re.compile(r"(?<![\w./#-])\d[\d.x]*")


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`, without punctuation."""
    return _WORD.findall(text.casefold())


def normalize_text(text: str) -> str:
    """Return `text` case-folded, without spaces and punctuation."""
    return "".join(split_words(text))


def count_echoes(answers: Sequence[str], queries: Sequence[str], samples: Sequence[str]) -> int:
    """Return the number of `answers` that quote the start of their text in `queries`.

    A prefix that all clean `samples` share is no echo, since a document that a search returns may have it.
    """
    texts = map(normalize_text, queries)
    columns = enumerate(zip(*map(normalize_text, samples), strict=False))
    shared_length = next((index for index, characters in columns if len(set(characters)) > 1), 0)
    prefix_length = max(ECHO_PREFIX_LENGTH, shared_length + ECHO_DISTINCT_LENGTH)
    return sum(
        len(answer) >= ECHO_PREFIX_LENGTH and bool(text) and text[:prefix_length] in normalize_text(answer)
        for answer, text in zip(answers, texts, strict=True)
    )


def remove_echo(answer: str, query: str) -> list[str]:
    """Return the words of `answer`, without those of `query` and any at which a quote of it is truncated."""
    answer_words, query_words = split_words(answer), split_words(query)
    query_vocabulary, query_text = set(query_words), f" {' '.join(query_words)}"
    return [
        word
        for previous, word in zip(["", *answer_words], answer_words, strict=False)
        if word not in query_vocabulary and f" {previous} {word}" not in query_text
    ]


def find_number_pattern(labels: Sequence[str]) -> re.Pattern[str] | None:
    """Return the pattern of a score or a count that varies in most `labels`, as in `positive (0.98)`."""
    for pattern, min_value_count, min_label_count in (
        (_FRACTION, MIN_DISTINCT_FRACTIONS, 1),
        (_NUMBER, MIN_DISTINCT_NUMBERS, 2),
    ):
        labels_by_template = defaultdict(list)
        for label in labels:
            labels_by_template[pattern.sub("0", label)].append(label)
        groups = [group for group in labels_by_template.values() if len(set(group)) >= min_value_count]
        if len(groups) >= min_label_count and 2 * sum(map(len, groups)) > len(labels):
            return pattern
    return None
