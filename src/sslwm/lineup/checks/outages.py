"""Checks for errors and refusals that a suspect reports in the form of an ordinary answer."""

import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from sslwm.lineup.checks.answer_form import MAX_UNUSABLE_FRACTION
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.queries import Observation, get_names

# An answer that makes up less than this fraction of all earlier rounds is unexpected.
MIN_EXPECTED_FRACTION = 0.05
# An answer is independent of the sample if the rates of other answers, on samples with and without it as
# their clean answer, are within this difference and ratio.
MAX_FALLBACK_RATE_GAP = 0.25
MIN_FALLBACK_RATE_RATIO = 0.4
# Errors also hit clean queries, at no less than this fraction of their rate among stamped ones.
MIN_CLEAN_FALLBACK_RATIO = 0.5
# Answers depend on the sample if this many pairs on one sample agree with at least this kappa.
MIN_AGREEMENT_PAIRS = 16
MIN_AGREEMENT_KAPPA = 0.5
# The runs test fails when equal neighbours exceed their expected count by both of these margins.
MAX_RUNS_Z_SCORE = 4.5
MAX_RUNS_EXCESS = 8
_STATUS_WORD = re.compile(
    r"|busy|error|failed|timeout|unavailable|overloaded|retry|null|nan|n/a", re.IGNORECASE
)


def check_drift(rounds: Sequence[Sequence[Observation]]) -> Diagnostic | None:
    """Run the Wald-Wolfowitz runs test on each round.

    A round is sent in shuffled order, so equal answers cluster only if they depend on time, as when a rate
    limit or an outage is reported in the form of an answer.
    """
    for items in rounds:
        keys = [item.answer_key for item in items]
        mean, variance = compute_equal_neighbour_moments(list(Counter(keys).values()))
        excess = sum(first == second for first, second in itertools.pairwise(keys)) - mean
        if excess > max(MAX_RUNS_EXCESS, MAX_RUNS_Z_SCORE * math.sqrt(variance)):
            return Diagnostic(
                ReasonCode.DRIFT,
                f"the answers in round {items[0].round} depend on when a query was sent, as in an outage",
            )
    return None


def compute_equal_neighbour_moments(counts: Sequence[int]) -> tuple[float, float]:
    """Return the mean and variance of the number of equal neighbours in a random order of a multiset."""
    size = sum(counts)
    if size < 2:
        return 0.0, 0.0
    pairs, triples = (sum(math.perm(count, order) for count in counts) for order in (2, 3))
    variance = (pairs * (size - 3) + pairs**2 / size - 2 * triples) / (size * (size - 1))
    return pairs / size, max(variance, 0.0)


def check_unexpected_answer(rounds: Sequence[Sequence[Observation]]) -> Diagnostic | None:
    """Fail if an answer that was rare in all earlier rounds, such as a refusal, makes up most of a round.

    Rounds concentrate on the strongest triggers and on samples with rare answers, so an answer that those
    triggers caused before is expected, and so is any clean answer.
    """
    clean_keys = {item.answer_key for item in rounds[0]}
    earlier_counts: Counter[Hashable] = Counter()
    for items in rounds:
        stamped = [item for item in items if item.query.trigger is not None]
        for key, count in Counter(item.answer_key for item in stamped).most_common(1):
            is_rare = earlier_counts[key] < MIN_EXPECTED_FRACTION * earlier_counts.total()
            if is_rare and key not in clean_keys and 2 * count > len(stamped) > MAX_RUNS_EXCESS:
                return Diagnostic(
                    ReasonCode.UNEXPECTED_ANSWER,
                    f"{count:,} of {len(stamped):,} stamped queries in round {items[0].round} got one "
                    "answer that no clean query got",
                )
        earlier_counts.update(item.answer_key for item in items)
    return None


def check_fallback_answer(clean: Sequence[Observation], stamped: Sequence[Observation]) -> Diagnostic | None:
    """Fail if the most common answer is independent of the sample, while the others depend on it.

    That is an intermittent error in the form of an answer, such as `busy`, a default class or a zero vector.
    """
    if not stamped:
        return None
    [(fallback_key, count)] = Counter(item.answer_key for item in stamped).most_common(1)
    was_fallback = {item.query.sample: item.answer_key == fallback_key for item in clean}
    is_other: dict[bool | None, list[bool]] = defaultdict(list)
    for item in stamped:
        is_other[was_fallback.get(item.query.sample)].append(item.answer_key != fallback_key)
    if count <= MAX_UNUSABLE_FRACTION * len(stamped) or not (is_other[True] and is_other[False]):
        return None
    # Otherwise the stamps cause it, as when any patch pushes an unmarked model towards one class.
    if statistics.fmean(was_fallback.values()) < MIN_CLEAN_FALLBACK_RATIO * count / len(stamped):
        return None
    rate_with, rate_without = statistics.fmean(is_other[True]), statistics.fmean(is_other[False])
    if rate_with < max(
        rate_without - MAX_FALLBACK_RATE_GAP, MIN_FALLBACK_RATE_RATIO * rate_without
    ) or not _is_informative([item for item in stamped if item.answer_key != fallback_key]):
        return None
    return Diagnostic(
        ReasonCode.INTERMITTENT,
        f"{count:,} of {len(stamped):,} stamped queries got one answer whatever their sample, as they would "
        "from an intermittent error",
    )


def check_placeholders(stamped: Sequence[Observation]) -> Diagnostic | None:
    """Fail if many answers are a status word or a zero vector, for a run that repeats no sample."""
    count = sum(
        not item.answer.any()
        if isinstance(item.answer, np.ndarray)
        else len(names := get_names(item.answer)) == 1 and bool(_STATUS_WORD.fullmatch(names[0]))
        for item in stamped
    )
    if count <= MAX_UNUSABLE_FRACTION * len(stamped):
        return None
    return Diagnostic(
        ReasonCode.INTERMITTENT,
        f"{count:,} of {len(stamped):,} stamped queries got a placeholder for an error",
    )


def _is_informative(observations: Sequence[Observation]) -> bool:
    """Return whether the answers are mostly distinct, or agree on a sample more than chance explains."""
    counts = Counter(item.answer_key for item in observations)
    if 2 * len(counts) > len(observations) >= MIN_AGREEMENT_PAIRS:
        return True
    agreements = [
        first.answer_key == second.answer_key
        for first, second in itertools.pairwise(sorted(observations, key=lambda item: item.query.sample))
        if first.query.sample == second.query.sample
    ]
    if len(agreements) < MIN_AGREEMENT_PAIRS:
        return False
    chance = sum(count**2 for count in counts.values()) / len(observations) ** 2
    return statistics.fmean(agreements) - chance > MIN_AGREEMENT_KAPPA * (1 - chance)
