from dataclasses import replace

from sslwm.cases.verdict import INCONCLUSIVE_THRESHOLD, compute_verdict
from sslwm.constants import POOL_SIZE
from sslwm.keys.key import Key
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.pvalue import THRESHOLD
from tests.keys.helpers import create_key, create_saved_key
from tests.lineup.simulated import make_classifier, make_embedder, rank_suspect

KEY = create_key()


def test_the_marked_copy_and_its_licensee_are_named(tmp_path):
    key = create_saved_key(tmp_path)
    for licensee in ("Alpha", "Beta"):
        key.ledger.reserve_index(licensee, "model", "text")
    ranking = rank_suspect(make_embedder(key.derive_live_set("text", 1)))
    verdict = compute_verdict(ranking, key, "text")
    assert (verdict.outcome, verdict.licensee, verdict.queries) == ("detected", "Beta", ranking.queries)
    best = verdict.copies[0]
    assert (best.index, best.ranks, best.p_value) == (1, tuple(range(1, 17)), verdict.p_value)

    nameless = compute_verdict(ranking, KEY, "text")
    assert (nameless.p_value, nameless.licensee) == (verdict.p_value, None)


def test_the_last_index_is_found_without_a_ledger():
    verdict = compute_verdict(
        rank_suspect(make_classifier(KEY.derive_live_set("image", 1023), 10)), KEY, "image"
    )
    assert verdict.copies[0].index == 1023


def test_every_copy_that_passes_is_listed_strongest_first():
    verdict = compute_verdict(
        rank_suspect(make_embedder(KEY.derive_live_set("text", 0) + KEY.derive_live_set("text", 3))),
        KEY,
        "text",
    )
    assert {match.index for match in verdict.copies} == {0, 3}
    assert verdict.p_value == verdict.copies[0].p_value <= verdict.copies[1].p_value


def test_a_mark_counts_only_for_its_own_key_modality_and_pool():
    ranking = rank_suspect(make_classifier(KEY.derive_live_set("text", 0, "reserve"), 10))
    assert compute_verdict(ranking, KEY, "text", "reserve").outcome == "detected"
    other = Key(KEY.owner, bytes(32))
    for arguments in ((KEY, "text", "main"), (KEY, "image", "reserve"), (other, "text", "reserve")):
        verdict = compute_verdict(ranking, *arguments)
        assert (verdict.outcome, verdict.copies, verdict.reason) == ("not detected", (), None)


def test_a_diagnostic_makes_a_miss_inconclusive_but_does_not_undo_a_detection():
    unmarked, marked = (
        compute_verdict(
            replace(
                rank_suspect(make_classifier(live_set, 10)), diagnostic=Diagnostic(ReasonCode.BUDGET, "why")
            ),
            KEY,
            "text",
        )
        for live_set in ([], KEY.derive_live_set("text", 0))
    )
    assert (unmarked.outcome, unmarked.reason) == ("inconclusive", "why")
    assert (marked.outcome, marked.reason) == ("detected", None)


def test_evidence_just_short_of_a_detection_is_inconclusive_and_names_nobody():
    live_set = KEY.derive_live_set("text", 0)
    decoys = [trigger for trigger in range(POOL_SIZE) if trigger not in live_set]
    ranking = replace(rank_suspect(make_classifier([], 10)), order=(*live_set[:6], *decoys, *live_set[6:]))
    verdict = compute_verdict(ranking, KEY, "text")
    assert THRESHOLD < verdict.p_value < INCONCLUSIVE_THRESHOLD
    assert (verdict.outcome, verdict.reason_code, verdict.copies) == (
        "inconclusive",
        ReasonCode.WEAK_EVIDENCE,
        (),
    )
