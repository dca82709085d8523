"""`sslwm recheck`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sslwm.cli.options import CaseArgument, JsonOption, KeyOption
from sslwm.cli.verdicts import exit_with_verdict
from sslwm.reports.formatting import format_timestamp

if TYPE_CHECKING:
    from sslwm.cases.recheck import RecheckResult

_MAX_QUOTED_LENGTH = 500


def recheck(
    case: CaseArgument,
    key_file: KeyOption,
    root: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The timestamp authority's root (PEM), from a source you trust."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a fresh report from the checked evidence.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Derive a case's queries and verdict again, offline.

    Exit status: 0 detected, 3 not detected, 4 inconclusive, 1 altered or unreadable.

    Example: sslwm recheck case.zip --key acme.key
    """
    from sslwm.cases.recheck import validate_case
    from sslwm.files import ensure_absent, write_atomically
    from sslwm.keys.key import Key

    if report:
        ensure_absent(report)
    result = validate_case(case, Key.load(key_file), root)
    if report:
        write_atomically(report, result.report)
    timestamp = result.settings.timestamp
    fields = {
        "suspect": result.settings.choices.suspect_name,
        "case_digest": result.case_digest,
        "commitment": result.settings.choices.commitment,
        "timestamp": timestamp and {"time": timestamp.time.isoformat(), "checked": result.timestamp_checked},
        "report_confirmed": result.report_confirmed,
        "stray_files": result.stray_files,
    }
    exit_with_verdict(result.verdict, as_json, fields, list(_format_notes(result)))


def _format_notes(result: RecheckResult) -> Iterator[str]:
    yield "The case is intact: its queries and its verdict follow from its samples, its replies and the key."
    options = result.settings.choices
    started = format_timestamp(result.settings.started)
    yield f"Suspect: {options.suspect_name[:_MAX_QUOTED_LENGTH]}, in a case opened {started}"
    yield f"Case digest: {result.case_digest}"
    yield f"Commitment (the key's public hash): {options.commitment}, by {options.owner}"
    if (timestamp := result.settings.timestamp) is None:
        yield "Timestamp: none, so nothing here shows how old the key is."
    else:
        time = format_timestamp(timestamp.time)
        if result.timestamp_checked:
            yield f"Timestamp: the key existed by {time}, signed under the root that you gave."
        else:
            yield f"Timestamp: claims {time}, NOT CHECKED. Give the authority's root with --root."
    if not result.report_confirmed:
        yield (
            "Report: NOT CONFIRMED. It is as sealed, but this release or the ledger gives another text. "
            "Read a fresh one instead: --report FILE."
        )
    if stray_files := result.stray_files:
        yield f"Not part of the case, and not checked: {', '.join(stray_files)[:_MAX_QUOTED_LENGTH]}"
    yield "A recheck cannot show:"
    yield "- that the replies came from the suspect, or at the recorded times;"
    yield "- that the samples were picked fairly, or that no other key or attempt was tried;"
    yield "- who holds a copy: licensees' names are the owner's record;"
    yield "- that the whole case was not made anew: compare its digest with one quoted earlier."
