"""Convert all answers of a suspect to one type, without the parts that only repeat the query.

One reply can be ambiguous: `[3, 7]` may be ids or a vector, and `["a"]` a label or a set of tags. So the
format is inferred once, from the clean answers. These rules are part of line-up version 3.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import compress

import numpy as np

from sslwm.lineup.answer_text import (
    count_echoes,
    find_number_pattern,
    normalize_text,
    remove_echo,
    split_words,
)
from sslwm.lineup.queries import (
    MAX_ITEMS,
    Answer,
    ItemList,
    Mention,
    Observation,
    Query,
    TextLookup,
    get_items,
)

# Labels whose median length is at least this many words are free text.
MIN_FREE_TEXT_WORDS = 8
# A word is part of the answers' template if at least this fraction of the clean answers has it.
MIN_TEMPLATE_FRACTION = 0.9
# Items are extracted from the query if at least this fraction of the clean ones occurs in it.
MIN_EXTRACTED_FRACTION = 0.8
# Shorter names occur in most texts by chance.
MIN_EXTRACTED_LENGTH = 3
# The id with which FAISS and similar indexes pad a short result.
_PADDING_ID = -1
_EXTRACTED_NAME = "mention"


class AnswerFormat(Enum):
    LABEL = auto()
    VECTOR = auto()
    # One regression value, which becomes a vector of width 1.
    NUMBER = auto()
    # The remaining formats become an ItemList.
    RANKED_ITEMS = auto()
    # Token labels and entity types. Only their frequencies count.
    UNORDERED_ITEMS = auto()
    # Phrases of the query without a type. Only their presence counts.
    EXTRACTED_ITEMS = auto()
    # The set of an answer's words, without those of the query.
    FREE_TEXT = auto()
    # A label such as `positive (0.98)`, which becomes one item with a score.
    LABEL_WITH_NUMBER = auto()


@dataclass(frozen=True)
class AnswerNormalizer:
    """Converts answers to `answer_format`.

    `template_words` are removed from free text, and `number_pattern` matches the number in a label.
    """

    answer_format: AnswerFormat
    get_text: TextLookup
    template_words: frozenset[str] = frozenset()
    number_pattern: re.Pattern[str] | None = None

    def normalize_answer(self, query: Query, answer: Answer) -> Answer:
        """Return `answer` in the inferred format, or unchanged if it cannot be converted."""
        if answer is None or self.answer_format is AnswerFormat.VECTOR:
            return answer
        if self.answer_format is AnswerFormat.NUMBER:
            return answer if (number := _parse_number(answer)) is None else np.array([number])
        if self.answer_format is AnswerFormat.LABEL:
            # A tagger may have given exactly one tag for each clean sample.
            return ", ".join(answer.names) if isinstance(answer, ItemList) else answer
        if self.number_pattern and isinstance(answer, str):
            return _split_number(answer, self.number_pattern)
        if (items := _convert_to_items(answer)) is None:
            return answer
        if self.answer_format is AnswerFormat.FREE_TEXT:
            words = dict.fromkeys(remove_echo(" ".join(items.names), self.get_text(query)))
            names = [word for word in words if word not in self.template_words]
            return ItemList(tuple(sorted(names[:MAX_ITEMS])), is_ranked=False)
        if self.answer_format is AnswerFormat.EXTRACTED_ITEMS and items.names:
            items = ItemList((_EXTRACTED_NAME,) * len(items.names), items.scores, items.names)
        return items if self.answer_format is AnswerFormat.RANKED_ITEMS else self._remove_stamp(query, items)

    def normalize_observations(self, observations: Sequence[Observation]) -> list[Observation]:
        return [replace(item, answer=self.normalize_answer(item.query, item.answer)) for item in observations]

    def _remove_stamp(self, query: Query, items: ItemList) -> ItemList:
        """Return the unordered `items`, without those that label only words of the stamp."""
        text, sample_text = self.get_text(query), normalize_text(self.get_text(Query(query.sample)))
        mentions: Sequence[Mention] | None = items.mentions
        if mentions is None and len(text.split()) == len(items.names):
            mentions = text.split()
        is_kept = [True] * len(items.names)
        if mentions is not None and query.trigger is not None and text:
            texts = (mention if isinstance(mention, str) else text[slice(*mention)] for mention in mentions)
            # Substrings are compared, since a mention may be a subword. Punctuation is never part of a stamp.
            is_kept = [
                not words or any(word in sample_text for word in words) for words in map(split_words, texts)
            ]
        names = tuple(sorted(compress(items.names, is_kept)))
        if items.scores is None or self.answer_format is AnswerFormat.UNORDERED_ITEMS:
            return ItemList(names, is_ranked=False)
        return ItemList(names, tuple(compress(items.scores, is_kept)), is_ranked=False)


def fit_normalizer(clean_answers: Mapping[Query, Answer], get_text: TextLookup) -> AnswerNormalizer:
    """Infer the format of a suspect's answers from those to the clean queries."""
    answers = [answer for answer in clean_answers.values() if answer is not None]
    if _are_regression_values(answers):
        return AnswerNormalizer(AnswerFormat.NUMBER, get_text)
    has_id_lists = _are_id_lists(answers)
    if not has_id_lists and 2 * sum(isinstance(answer, np.ndarray) for answer in answers) >= len(answers):
        return AnswerNormalizer(AnswerFormat.VECTOR, get_text)

    lists = [
        (items, get_text(query))
        for query, answer in clean_answers.items()
        if (items := _convert_to_items(answer))
    ]
    labels = [" ".join(items.names) for items, _ in lists]
    has_varying_scores = len({items.scores for items, _ in lists if items.scores}) > 1
    has_lists = has_id_lists or has_varying_scores or any(isinstance(answer, ItemList) for answer in answers)
    is_long = (
        not has_lists
        and statistics.median(len(split_words(label)) for label in labels) >= MIN_FREE_TEXT_WORDS
    )
    answer_format = _infer_list_format(lists) if has_lists else AnswerFormat.LABEL
    if answer_format is not AnswerFormat.EXTRACTED_ITEMS and (is_long or _is_mostly_echo(lists)):
        return AnswerNormalizer(AnswerFormat.FREE_TEXT, get_text, template_words=_find_template_words(labels))
    if not has_lists and (number_pattern := find_number_pattern(labels)):
        return AnswerNormalizer(AnswerFormat.LABEL_WITH_NUMBER, get_text, number_pattern=number_pattern)
    return AnswerNormalizer(answer_format, get_text)


def _find_template_words(texts: Sequence[str]) -> frozenset[str]:
    """Return the words that nearly all `texts` have. Removing the echo would remove them from only some."""
    word_counts = Counter(word for text in texts for word in set(split_words(text)))
    return frozenset(
        word for word, count in word_counts.items() if count >= MIN_TEMPLATE_FRACTION * len(texts)
    )


def _split_number(label: str, pattern: re.Pattern[str]) -> ItemList:
    """Return `label` as one item, with the first match of `pattern` as its score and no match in its name."""
    match = pattern.search(label)
    number = _parse_number(match[0].rstrip(" %")) if match else None
    return ItemList((pattern.sub("0", label),), None if number is None else (number,))


def _infer_list_format(lists: Sequence[tuple[ItemList, str]]) -> AnswerFormat:
    """`lists` pairs each clean answer with the text of its query."""
    is_extracted = [
        len(name) >= MIN_EXTRACTED_LENGTH and name in text
        for items, text in ((items, normalize_text(text)) for items, text in lists)
        for name in map(normalize_text, items.names)
    ]
    if is_extracted and statistics.fmean(is_extracted) >= MIN_EXTRACTED_FRACTION:
        return AnswerFormat.EXTRACTED_ITEMS
    # A scored list repeats a name when several hits are chunks of one document.
    has_repeats = [len(set(items.names)) < len(items.names) and not items.scores for items, _ in lists]
    if 2 * sum(has_repeats) > len(lists) or not all(items.is_ranked for items, _ in lists):
        return AnswerFormat.UNORDERED_ITEMS
    return AnswerFormat.RANKED_ITEMS


def _are_regression_values(answers: Sequence[Answer]) -> bool:
    """Return whether most answers are single numbers that include fractions and are not a few classes."""
    numbers = [number for number in map(_parse_number, answers) if number is not None]
    if 2 * len(numbers) <= len(answers) or any(get_items(answer) for answer in answers):
        return False
    if any(isinstance(answer, np.ndarray) for answer in answers):
        return all(len(answer) == 1 for answer in answers if isinstance(answer, np.ndarray))
    return any(number % 1 for number in numbers) and 2 * len(set(numbers)) > len(numbers)


def _are_id_lists(answers: Sequence[Answer]) -> bool:
    """Return whether the vectors among `answers` are lists of document, tag or token label ids."""
    vectors = [answer for answer in answers if isinstance(answer, np.ndarray)]
    if not vectors or not all(map(_holds_ids, vectors)):
        return False
    if len(vectors) < len(answers) or len(set(map(len, vectors))) > 1:
        return True
    # Of one width and with repeats, they are a multi-hot encoding or a quantized embedding.
    id_lists = [vector[vector != _PADDING_ID] for vector in vectors]
    return all(len(np.unique(ids)) == len(ids) for ids in id_lists)


def _is_mostly_echo(lists: Sequence[tuple[ItemList, str]]) -> bool:
    first_names = ["".join(items.names[:1]) for items, _ in lists]
    texts = [text for _, text in lists]
    return 2 * count_echoes(first_names, texts, samples=texts) > len(lists)


def _holds_ids(vector: np.ndarray) -> bool:
    return bool(np.all((vector % 1 == 0) & (vector >= _PADDING_ID)))


def _parse_number(answer: Answer) -> float | None:
    """Return the finite number that a vector of width 1 or a label holds, if any."""
    if isinstance(answer, np.ndarray):
        return float(answer[0]) if len(answer) == 1 else None
    try:
        return number if isinstance(answer, str) and math.isfinite(number := float(answer)) else None
    except ValueError:
        return None


def _convert_to_items(answer: Answer) -> ItemList | None:
    """Return a label as one item, and a vector of ids as one item for each. Other vectors give None."""
    if isinstance(answer, np.ndarray):
        ids = answer[answer != _PADDING_ID][:MAX_ITEMS]
        return ItemList(tuple(str(int(value)) for value in ids)) if _holds_ids(answer) else None
    return get_items(answer) or (ItemList((answer,)) if isinstance(answer, str) else None)
