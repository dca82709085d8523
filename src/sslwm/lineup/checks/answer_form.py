"""Checks that the answers have one type, and hold nothing that makes equal predictions differ."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sslwm.lineup.answer_text import count_echoes, find_number_pattern, split_words
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.queries import Answer, ItemList, Observation, TextLookup, get_names

MAX_UNUSABLE_FRACTION = 0.2
MIN_SHARED_NAME_FRACTION = 0.05
# Integer labels are quantities if stamps change them by less than this fraction of their standard deviation.
MAX_QUANTITY_CHANGE = 0.5
_INTEGER = re.compile(r"-?[0-9]{1,20}")


def check_answer_types(observations: Sequence[Observation]) -> Diagnostic | None:
    """Fail if many queries failed, or got another type or vector width than the first round's majority."""
    types = [_describe_type(item.answer) for item in observations if item.answer is not None]
    clean_types = Counter(
        _describe_type(item.answer) for item in observations if item.round == 0 and item.answer is not None
    )
    expected_type = max(sorted(clean_types), key=clean_types.__getitem__, default="an answer")
    unusable_count = len(observations) - types.count(expected_type)
    if unusable_count <= MAX_UNUSABLE_FRACTION * len(observations):
        return None
    return Diagnostic(
        ReasonCode.FAILURES,
        f"{unusable_count:,} of {len(observations):,} queries failed or did not return {expected_type}",
    )


def check_echo(observations: Sequence[Observation], get_text: TextLookup) -> Diagnostic | None:
    """Fail if most labels quote their input. Two inputs can then never get the same label."""
    labelled = [item for item in observations if isinstance(item.answer, str)]
    echo_count = count_echoes(
        [str(item.answer) for item in labelled],
        [get_text(item.query) for item in labelled],
        samples=[get_text(item.query) for item in observations if item.round == 0],
    )
    if 2 * echo_count <= len(observations):
        return None
    return Diagnostic(
        ReasonCode.ECHO, f"{echo_count:,} of {len(observations):,} answers quote the text of their query"
    )


def check_numbers_in_labels(observations: Sequence[Observation]) -> Diagnostic | None:
    """Fail if most labels include a score or a count, as in `positive (0.98)`, which splits one class."""
    labels = [item.answer for item in observations if isinstance(item.answer, str)]
    if 2 * len(labels) <= len(observations) or find_number_pattern(labels) is None:
        return None
    return Diagnostic(ReasonCode.NUMBER_IN_LABEL, "most labels include a number that varies, such as a score")


def check_quantities(answered: Sequence[Observation]) -> Diagnostic | None:
    """Fail if the labels are integers that most stamps change slightly, as in a regression of prices.

    A live trigger would give close values and not one label. The clean answers alone look like class ids.
    """
    values = {
        item.query: int(item.answer)
        for item in answered
        if isinstance(item.answer, str) and _INTEGER.fullmatch(item.answer)
    }
    clean_values = {query.sample: value for query, value in values.items() if query.trigger is None}
    changes = [
        abs(value - clean_values[query.sample])
        for query, value in values.items()
        if query.trigger is not None and query.sample in clean_values
    ]
    # Unchanged answers would lower the median, and make any change of class look small.
    nonzero_changes = [change for change in changes if change]
    if 2 * len(changes) <= len(answered) or 2 * len(nonzero_changes) < len(changes):
        return None
    if statistics.median(nonzero_changes) >= MAX_QUANTITY_CHANGE * statistics.pstdev(clean_values.values()):
        return None
    return Diagnostic(
        ReasonCode.QUANTITY,
        "the answers are whole numbers that were read as labels, but vary like a quantity",
    )


def check_shared_names(stamped: Sequence[Observation], get_text: TextLookup) -> Diagnostic | None:
    """Fail unless two samples could get the same label or item, which is all that a mark can cause.

    With many classes or documents, few samples share one. Such a name still repeats on its own sample and,
    if it is a label, has no word in common with the query.
    """
    named = [item for item in stamped if get_names(item.answer)]
    if 2 * len(named) < len(stamped):
        return None
    occurrences = [(name, item) for item in named for name in dict.fromkeys(get_names(item.answer))]
    name_counts = Counter(name for name, _ in occurrences)
    # An item that every answer holds would hide that the others are unique.
    occurrences = [(name, item) for name, item in occurrences if name_counts[name] < len(named)]
    sample_counts = Counter(name for name, _ in {(name, item.query.sample) for name, item in occurrences})
    shared_count = sum(sample_counts[name] > 1 for name, _ in occurrences)
    if shared_count >= MIN_SHARED_NAME_FRACTION * len(occurrences):
        return None
    identifier_count = sum(
        name_counts[name] > 1
        and (
            isinstance(item.answer, ItemList)
            or set(split_words(name)).isdisjoint(split_words(get_text(item.query)))
        )
        for name, item in occurrences
    )
    if 2 * identifier_count > len(occurrences):
        return None
    return Diagnostic(
        ReasonCode.UNIQUE_ANSWERS,
        f"answers do not repeat: {shared_count:,} of {len(occurrences):,} were also given for another sample",
    )


def _describe_type(answer: Answer) -> str:
    if isinstance(answer, np.ndarray):
        return f"a vector of {len(answer):,} numbers"
    return "a list" if isinstance(answer, ItemList) else "a label"
