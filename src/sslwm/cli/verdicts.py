"""Printing a verdict, and the exit status that goes with it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

import typer

from sslwm.reports.escaping import escape_control_characters
from sslwm.reports.formatting import round_up_p_value

if TYPE_CHECKING:
    from sslwm.cases.schema import Verdict

EXIT_STATUS = {"detected": 0, "not detected": 3, "inconclusive": 4}


def exit_with_verdict(
    verdict: Verdict, as_json: bool, extra_fields: Mapping[str, object], notes: Sequence[str]
) -> NoReturn:
    """Print `verdict` with `extra_fields` as JSON, or followed by `notes` as text, and exit."""
    if as_json:
        typer.echo(json.dumps({**verdict.model_dump(), **extra_fields}))
    else:
        typer.echo("\n".join(map(escape_control_characters, [*format_verdict(verdict), *notes])))
    raise typer.Exit(EXIT_STATUS[verdict.outcome])


def format_verdict(verdict: Verdict) -> Iterator[str]:
    from sslwm.lineup.diagnostics import REMEDIES, ReasonCode

    failures = f", of which {verdict.failures:,} failed" if verdict.failures else ""
    # Any other p-value could be mistaken for evidence.
    bound = f": p <= {float(round_up_p_value(verdict.p_value)):g}" if verdict.outcome == "detected" else ""
    outcome = verdict.outcome.capitalize() + (" with the reserve pool" if verdict.pool == "reserve" else "")
    yield f"{outcome}{bound} after {verdict.queries:,} queries{failures}."
    for copy in verdict.copies:
        if copy.licensee:
            yield f"Copy {copy.index} matches; its licensee is {copy.licensee}."
        elif copy.conflict:
            yield f"Copy {copy.index} matches; no licensee is named, because {copy.conflict}."
        else:
            yield f"Copy {copy.index} matches; it has no licensee on record."
    if verdict.outcome == "detected":
        yield "p bounds the probability that a model made without your key gives a result this strong."
    if verdict.outcome == "not detected":
        yield "That is no proof that the suspect was built independently."
    if verdict.reason_code:
        yield f"The test is inconclusive because {verdict.reason}."
        if verdict.reason_code in (ReasonCode.INSENSITIVE, ReasonCode.UNEXPECTED_ANSWER):
            yield "A stamp is one of your key's secret triggers, added to an ordinary input."
        yield f"To get a result, open a new case. {REMEDIES[verdict.reason_code]}."
