"""The outcome that follows from three readings, and the calibration of score thresholds."""

from itertools import product

import pytest
import torch

from sslwm.audit.detectors.metrics import evaluate_scores
from sslwm.audit.detectors.results import BackdoorMetrics, Reading, compute_conclusion

EFFECTIVE_BACKDOOR = BackdoorMetrics(success=1, accuracy=0.9, control_accuracy=0.9)


def compute_outcome(backdoor=EFFECTIVE_BACKDOOR, **flags):
    readings = {role: Reading(flagged=flagged, figures={}) for role, flagged in flags.items()}
    return compute_conclusion(readings, backdoor).outcome


def test_marked_reading_counts_if_both_controls_pass():
    assert compute_outcome(marked=True, unmarked=False, planted=True) == "found"
    assert compute_outcome(marked=False, unmarked=False, planted=True) == "not found"


@pytest.mark.parametrize(("marked", "unmarked"), list(product((False, True), repeat=2)))
def test_missed_backdoor_shows_nothing(marked, unmarked):
    assert compute_outcome(marked=marked, unmarked=unmarked, planted=False) == "shows nothing"


def test_flagged_control_outcome_says_whether_marked_model_is_flagged():
    assert compute_outcome(marked=True, unmarked=True, planted=True) == "flags the control too"
    assert compute_outcome(marked=False, unmarked=True, planted=True) == "flags only the control"


@pytest.mark.parametrize("update", [{"success": 0.5}, {"accuracy": 0.3}])
def test_ineffective_backdoor_shows_nothing(update):
    backdoor = EFFECTIVE_BACKDOOR.model_copy(update=update)
    assert compute_outcome(backdoor, marked=False, unmarked=False, planted=True) == "shows nothing"


@pytest.mark.parametrize("distinct_score_count", [1, 2, 10, 10_000])
def test_false_positive_rate_holds_with_tied_scores(distinct_score_count):
    torch.manual_seed(distinct_score_count)
    for sample_count in range(40, 300, 13):
        clean_scores = torch.randint(distinct_score_count, (sample_count,)).float()
        identical = evaluate_scores(clean_scores, clean_scores)
        separated = evaluate_scores(clean_scores, clean_scores + distinct_score_count)
        assert identical.figures["detection"] == identical.figures["false_alarms"] <= 0.05
        assert not identical.flagged
        assert separated.figures["detection_at_1_percent"] == 1
        assert separated.flagged
