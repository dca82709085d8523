"""The order in which the checks are applied to a finished line-up."""

import itertools
from collections.abc import Sequence

from sslwm.lineup.checks.answer_form import (
    check_answer_types,
    check_echo,
    check_numbers_in_labels,
    check_quantities,
    check_shared_names,
)
from sslwm.lineup.checks.outages import (
    check_drift,
    check_fallback_answer,
    check_placeholders,
    check_unexpected_answer,
)
from sslwm.lineup.checks.power import check_dominant_answer, check_probe_count, check_sensitivity
from sslwm.lineup.diagnostics import Diagnostic
from sslwm.lineup.plan import Plan
from sslwm.lineup.queries import Observation, TextLookup


def diagnose_lineup(
    observations: Sequence[Observation], plan: Plan, get_text: TextLookup
) -> Diagnostic | None:
    """Return the first check that the normalized answers of a finished line-up fail."""
    answered = sorted(
        (item for item in observations if item.answer is not None),
        key=lambda item: (item.round, item.position),
    )
    rounds = [list(items) for _, items in itertools.groupby(answered, key=lambda item: item.round)]
    stamped = [item for item in answered if item.query.trigger is not None]
    return (
        check_answer_types(observations)
        or check_echo(answered, get_text)
        or check_probe_count(stamped, plan)
        or check_drift(rounds)
        or check_quantities(answered)
        or check_shared_names(stamped, get_text)
        or check_numbers_in_labels(answered)
        or check_unexpected_answer(rounds)
        or (
            check_placeholders(stamped)
            if plan.fresh
            else check_fallback_answer(rounds[0], stamped) or check_sensitivity(answered, get_text)
        )
        or check_dominant_answer(stamped)
    )
