"""Checks that the queries were enough, and the answers varied enough, for an intact mark to show."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np

from sslwm.constants import POOL_SIZE
from sslwm.lineup.answer_text import split_words
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.plan import Plan
from sslwm.lineup.queries import Observation, Query, TextLookup

# The probes of every trigger that labels and lists need before a miss means anything, by `Plan.fresh`.
MIN_LABEL_PROBES = {False: 2, True: 4}
# The most stamped answers that a cache is assumed to change, and the least fraction of tokens that a query
# is assumed to share with the cache entry that answers it.
MAX_CACHE_CHANGE_RATE = 0.2
MIN_CACHE_OVERLAP = 0.5
# Bounds the quadratic search for near-duplicate queries.
_MAX_EXAMINED_CHANGES = 200
# The most triggers that may give only the most common answer. A live set that is ranked at random among
# that many still has a p-value below 1e-3.
MAX_INDISTINGUISHABLE_TRIGGERS = POOL_SIZE // 2


def check_probe_count(stamped: Sequence[Observation], plan: Plan) -> Diagnostic | None:
    required_count = MIN_LABEL_PROBES[plan.fresh]
    vector_count = sum(isinstance(item.answer, np.ndarray) for item in stamped)
    if plan.min_probe_count >= required_count or 2 * vector_count >= len(stamped):
        return None
    return Diagnostic(
        ReasonCode.BUDGET,
        f"the budget, or the number of samples, was too small to try every trigger {required_count} times",
    )


def check_sensitivity(answered: Sequence[Observation], get_text: TextLookup) -> Diagnostic | None:
    """Fail unless triggers changed answers in a way that a cache of near-duplicate queries cannot explain.

    A change is a stamped answer other than its sample's most common one. A cache causes few, and only when
    the stamp is a large part of a short text or the query resembles one on another sample. So either many
    answers must change, or one in the longer half of the samples, without such an earlier query.
    """
    counts_by_sample: dict[int, Counter[Hashable]] = defaultdict(Counter)
    stamped = [(index, item) for index, item in enumerate(answered) if item.query.trigger is not None]
    for _, item in stamped:
        counts_by_sample[item.query.sample][item.answer_key] += 1
    modes = {sample: counts.most_common(1)[0][0] for sample, counts in counts_by_sample.items()}
    changes = [(index, item) for index, item in stamped if item.answer_key != modes[item.query.sample]]
    if len(changes) > MAX_CACHE_CHANGE_RATE * len(stamped):
        return None

    tokenize_query = cache(lambda query: set(split_words(get_text(query))))
    lengths = {sample: len(tokenize_query(Query(sample))) for sample in modes}
    median_length = statistics.median_low(list(lengths.values()) or [0])
    candidates = [(index, item) for index, item in changes if lengths[item.query.sample] >= median_length]
    for index, item in candidates[:_MAX_EXAMINED_CHANGES]:
        if not any(
            earlier.query.sample != item.query.sample
            and earlier.answer_key == item.answer_key
            and _compute_overlap(tokenize_query(item.query), tokenize_query(earlier.query))
            >= MIN_CACHE_OVERLAP
            for earlier in answered[:index]
        ):
            return None
    return Diagnostic(
        ReasonCode.INSENSITIVE, "no stamp moved any answer, except as a cache of near-duplicate queries would"
    )


def check_dominant_answer(stamped: Sequence[Observation]) -> Diagnostic | None:
    """Fail if most triggers got only the most common answer, such as an empty list of tags.

    A live trigger that forces this answer could not be told apart from them.
    """
    for dominant_key, _ in Counter(item.answer_key for item in stamped).most_common(1):
        other_triggers = {item.query.trigger for item in stamped if item.answer_key != dominant_key}
        if (trigger_count := POOL_SIZE - len(other_triggers)) > MAX_INDISTINGUISHABLE_TRIGGERS:
            return Diagnostic(
                ReasonCode.DOMINANT_ANSWER,
                f"one answer was so common that {trigger_count} of the {POOL_SIZE} triggers got no other",
            )
    return None


def _compute_overlap(tokens: set[str], other_tokens: set[str]) -> float:
    return len(tokens & other_tokens) / max(len(tokens), len(other_tokens), 1)
