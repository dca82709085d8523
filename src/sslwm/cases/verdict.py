"""The verdict of a finished ranking. Live sets are first derived here."""

from functools import lru_cache

from sslwm.cases.schema import Match, Verdict
from sslwm.constants import MAX_COPIES, Modality, PoolName
from sslwm.keys.attribution import Attribution
from sslwm.keys.key import Key
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.pvalue import THRESHOLD, compute_copy_p_value
from sslwm.lineup.ranking import Ranking

# A p-value between the significance level and this neither accuses nor clears a suspect.
INCONCLUSIVE_THRESHOLD = 1e-3
_WEAK_EVIDENCE = Diagnostic(
    ReasonCode.WEAK_EVIDENCE, "the result is too weak for a detection and too unusual to dismiss"
)


def compute_verdict(
    ranking: Ranking,
    key: Key,
    modality: Modality,
    pool: PoolName = "main",
    inconclusive_threshold: float = INCONCLUSIVE_THRESHOLD,
    *,
    bonferroni_factor: int = 1,
) -> Verdict:
    """Test the live set of every possible copy against `ranking`.

    Every p-value is multiplied by `bonferroni_factor`, which accounts for the other models of a scan. Weak
    evidence is judged before that, so that a larger scan never clears a model.
    """
    live_sets = _derive_live_sets(key, modality, pool)
    uncorrected_p_values = [
        compute_copy_p_value(ranking.order, live_set, index) for index, live_set in enumerate(live_sets)
    ]
    p_values = [min(1.0, bonferroni_factor * p_value) for p_value in uncorrected_p_values]
    attributions = key.get_attributions()
    copies = tuple(
        Match(
            index=index,
            licensee=(attribution := attributions.get(index, Attribution(None))).licensee,
            conflict=attribution.conflict,
            p_value=p_values[index],
            ranks=tuple(sorted(ranking.order.index(trigger) + 1 for trigger in live_sets[index])),
        )
        for index in sorted(range(MAX_COPIES), key=p_values.__getitem__)
        if p_values[index] <= THRESHOLD
    )
    p_value, diagnostic = min(p_values), None
    if not copies:
        is_weak_evidence = min(uncorrected_p_values) <= inconclusive_threshold
        diagnostic = ranking.diagnostic or (_WEAK_EVIDENCE if is_weak_evidence else None)
    return Verdict(
        outcome="detected" if copies else "inconclusive" if diagnostic else "not detected",
        p_value=p_value,
        queries=ranking.queries,
        licensee=copies[0].licensee if copies else None,
        pool=pool,
        failures=ranking.failures,
        copies=copies,
        reason=diagnostic.message if diagnostic else None,
        reason_code=diagnostic.code if diagnostic else None,
    )


@lru_cache(maxsize=1)
def _derive_live_sets(key: Key, modality: Modality, pool: PoolName) -> list[list[int]]:
    """Cached, since this takes 17,000 HMACs and an audit reaches many verdicts with one key."""
    return [key.derive_live_set(modality, index, pool) for index in range(MAX_COPIES)]
