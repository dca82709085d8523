"""The blind part of the line-up: choose the queries and rank the pool by effect on the suspect."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from sslwm.constants import LINEUP_VERSION, POOL_SIZE
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.features import fit_feature_encoder
from sslwm.lineup.label_scores import LabelScorer
from sslwm.lineup.plan import MIN_PROBES, Plan
from sslwm.lineup.queries import SCORE_DECIMALS, Answer, ItemList, Query, QueryFunction, Vector
from sslwm.lineup.vector_scores import VectorScorer
from sslwm.prng import HmacPrng, derive_bytes

PLACEMENT_SEED_COUNT = 2**31
# Exceeds any expected surprisal, so that a trigger is tried on every sample before one is repeated.
_REPEAT_PENALTY = 1000

type Scorer = LabelScorer | VectorScorer


@dataclass(frozen=True)
class Ranking:
    """`order` lists pool indices by descending score. `scores` is indexed by pool index.

    `diagnostic` is the reason, if there is one, why an intact mark might not have shown.
    """

    order: tuple[int, ...]
    scores: tuple[float, ...]
    queries: int
    failures: int
    diagnostic: Diagnostic | None


def rank_pool(
    query_suspect: QueryFunction, plan: Plan, seed: bytes, lineup_version: int = LINEUP_VERSION
) -> Ranking:
    """Rank the pool by successive halving: each round probes the best-ranked triggers again.

    Queries refer to samples 0 to `plan.sample_count` - 1, which the caller has drawn at random.
    `query_suspect` returns answers of one type, as `lineup.normalization` makes them.
    """
    is_failure: list[bool] = []

    def send_queries(queries: Sequence[Query]) -> Sequence[Answer]:
        answers = query_suspect(queries)
        is_failure.extend(answer is None for answer in answers)
        return answers

    @cache
    def derive_placement_seed(sample: int, repeat_count: int) -> int:
        """The seed does not depend on the trigger, so that triggers are compared at equal positions."""
        return HmacPrng(seed, f"place/{sample}/{repeat_count}").next_int(PLACEMENT_SEED_COUNT)

    clean_answers = send_queries([Query(sample) for sample in range(plan.clean_count)])
    scorer = _build_scorer(dict(enumerate(clean_answers)), lineup_version)
    scores, order = [0.0] * POOL_SIZE, list(range(POOL_SIZE))
    unused_samples = iter(range(plan.clean_count, plan.sample_count))
    probe_counts: dict[int, Counter[int]] = {}

    for round_index, round in enumerate(plan.rounds, start=1):
        if scorer is None:
            break
        queries = []
        for trigger in order[: round.trigger_count]:
            counts = probe_counts.setdefault(trigger, Counter())
            if plan.fresh:
                probes = [next(unused_samples) for _ in range(round.probe_count)]
            else:
                noise = _derive_uniform_noise(seed, f"probes/{round_index}/{trigger}", len(scorer.samples))
                probes = _select_probes(scorer, trigger, round.probe_count, counts, noise)
            queries += [
                Query(probe, trigger, derive_placement_seed(probe, counts[probe])) for probe in probes
            ]
            counts.update(probes)
        queries = HmacPrng(seed, f"round/{round_index}").shuffle_items(queries)
        scorer.add_answers(dict(zip(queries, send_queries(queries), strict=True)))
        scores = scorer.scores.round(SCORE_DECIMALS).tolist()
        order.sort(key=lambda trigger: (trigger not in probe_counts, -scores[trigger], trigger))

    diagnostic = None
    if not plan.covers_pool:
        limit = "the budget, or the number of samples," if plan.fresh else "the budget"
        diagnostic = Diagnostic(ReasonCode.BUDGET, f"{limit} was too small to try every trigger")
    elif scorer is None or 2 * sum(is_failure) > len(is_failure):
        diagnostic = Diagnostic(ReasonCode.FAILURES, "most queries failed")
    elif not scorer.any_prediction_changed:
        diagnostic = Diagnostic(ReasonCode.INSENSITIVE, "no stamp moved any answer")
    return Ranking(tuple(order), tuple(scores), len(is_failure), sum(is_failure), diagnostic)


def _build_scorer(clean_answers: Mapping[int, Answer], lineup_version: int) -> Scorer | None:
    """Return the scorer for the most common type of clean answer, or None if too few were answered."""
    labels = {sample: answer for sample, answer in clean_answers.items() if isinstance(answer, str)}
    others = [answer for answer in clean_answers.values() if isinstance(answer, np.ndarray | ItemList)]
    if max(len(labels), len(others)) < MIN_PROBES:
        return None
    if len(labels) >= len(others):
        return LabelScorer(labels, lineup_version)
    encode = fit_feature_encoder(others, lineup_version)
    vectors = {
        sample: vector for sample, answer in clean_answers.items() if (vector := encode(answer)) is not None
    }
    return VectorScorer(vectors, encode, lineup_version)


def _select_probes(
    scorer: Scorer, trigger: int, probe_count: int, previous_counts: Counter[int], noise: Vector
) -> list[int]:
    """Return the samples with the highest expected surprisal. `noise` adds exploration."""
    repeat_counts = np.array([previous_counts.get(sample, 0) for sample in scorer.samples])
    surprisal = (scorer.get_expected_surprisal(trigger) + noise).round(SCORE_DECIMALS)
    priority = surprisal - _REPEAT_PENALTY * repeat_counts
    return [scorer.samples[row] for row in np.argsort(-priority, kind="stable")[:probe_count]]


def _derive_uniform_noise(seed: bytes, label: str, size: int) -> Vector:
    """Return `size` values in [0, 1)."""
    integers = np.frombuffer(hashlib.shake_256(derive_bytes(seed, label)).digest(2 * size), ">u2")
    return integers.astype(np.float64) / 2**16
