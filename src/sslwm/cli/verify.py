"""`sslwm verify`."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sslwm.cli.options import (
    ColumnOption,
    EncodingOption,
    JsonOption,
    KeyOption,
    PairColumnOption,
)
from sslwm.cli.query_progress import show_query_progress
from sslwm.cli.suspect_options import SuspectArgument, add_suspect_options
from sslwm.cli.verdicts import exit_with_verdict
from sslwm.lineup.plan import DEFAULT_BUDGET, MAX_BUDGET
from sslwm.reports.escaping import escape_control_characters
from sslwm.reports.formatting import format_timestamp
from sslwm.suspects.options import SuspectOptions

if TYPE_CHECKING:
    from sslwm.cases.dry_run import CostEstimate


@add_suspect_options
def verify(
    suspect: SuspectArgument,
    key_file: KeyOption,
    options: SuspectOptions,
    samples: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Inputs of the suspect's domain: a directory, table or text file. A local model needs none.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="CASE", help="The directory for the case (the evidence). Required unless --dry-run."
        ),
    ] = None,
    budget: Annotated[
        int, typer.Option(metavar="QUERIES", min=1, max=MAX_BUDGET, help="The most queries to send.")
    ] = DEFAULT_BUDGET,
    reserve: Annotated[
        bool,
        typer.Option(
            "--reserve", help="Use the key's second set of triggers, which is kept for an arbiter's repeat."
        ),
    ] = False,
    cover: Annotated[
        float,
        typer.Option(metavar="FRACTION", help="Mix in this fraction, up to 0.9, of unmodified queries."),
    ] = 0.0,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Give each query a sample of its own, for a suspect with a cache.")
    ] = False,
    picked_by: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who picked the samples, for the report.")
    ] = None,
    same_suspect: Annotated[
        bool,
        typer.Option(
            "--same-suspect", help="Continue a case without replaying queries to confirm the suspect."
        ),
    ] = False,
    column: ColumnOption = None,
    pair_column: PairColumnOption = None,
    encoding: EncodingOption = None,
    by_hand: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="SUSPECT is a service with no API: exchange files in this directory."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the queries, time and cost. Send and write nothing.")
    ] = False,
    price: Annotated[
        float | None, typer.Option(metavar="AMOUNT", min=0, help="What one query costs, for --dry-run.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Test whether a suspect is built on your marked encoder.

    Adds your key's secret triggers (words or image patches) to the samples, and measures how the suspect
    responds. Repeating the command continues its case. Exit status: 0 detected, 3 not detected,
    4 inconclusive, 1 failure, 2 usage.

    \b
    Example: sslwm verify https://api.example.com/predict --api hf \\
               --key acme.key --samples reviews.csv --out case
    """
    # Ignoring --price would send the very queries whose cost was being asked.
    if not dry_run and (out is None or price is not None):
        raise typer.BadParameter("give --out CASE" if price is None else "--price goes with --dry-run")

    from sslwm.cases.dry_run import estimate_cost
    from sslwm.cases.reader import open_case_directory
    from sslwm.cases.schedule import BudgetConfig
    from sslwm.cases.schema import REPORT_FILE
    from sslwm.cases.verify import VerifyConfig, open_without_samples, run_verification
    from sslwm.keys.key import Key
    from sslwm.samples.source import open_samples
    from sslwm.suspects.loading import Target, open_suspect
    from sslwm.suspects.manual import ManualSuspect, PendingAnswersError

    key = Key.load(key_file)
    target: Target = ManualSuspect(suspect, by_hand) if by_hand else suspect
    budget_config = BudgetConfig(budget, cover, fresh)
    # A local suspect may print, and stdout is reserved for the result.
    with redirect_stdout(sys.stderr):
        if samples is None:
            target, source = open_without_samples(target, key, options)
        else:
            source = open_samples(samples, column=column, pair_column=pair_column, encoding=encoding)
    if dry_run or out is None:
        with redirect_stdout(sys.stderr):
            estimate = estimate_cost(
                open_suspect(target, source.modality, options), source, budget_config, price
            )
        typer.echo(json.dumps(estimate._asdict()) if as_json else "\n".join(_format_estimate(estimate)))
        return
    config = VerifyConfig(
        budget=budget_config,
        suspect=options,
        case_directory=out.expanduser(),
        reserve=reserve,
        picked_by=picked_by,
        same_suspect=same_suspect,
    )
    try:
        with redirect_stdout(sys.stderr), show_query_progress() as progress:
            verdict = run_verification(target, key, source, config, progress)
    except PendingAnswersError as error:
        typer.echo(escape_control_characters(error), err=True)
        raise typer.Exit(1) from None
    reader = open_case_directory(out.expanduser())
    digest, report = reader.compute_case_digest(), out / REPORT_FILE
    notes = [
        f"Report: {report}, of a case opened {format_timestamp(reader.read_settings().started)}",
        f"Case digest, to quote elsewhere: {digest}",
        f"Keep the case confidential: it reveals the key's {verdict.pool} pool of triggers (secret inputs).",
    ]
    exit_with_verdict(verdict, as_json, {"case_digest": digest, "report": str(report)}, notes)


def _format_estimate(estimate: CostEstimate) -> Iterator[str]:
    cover = f", of which {estimate.cover_queries:,} are cover" if estimate.cover_queries else ""
    yield f"Queries: {estimate.queries:,}{cover}, on {estimate.samples:,} samples"
    if estimate.seconds is None:
        yield "Time: as long as the suspect takes; no rate limits it"
    else:
        yield f"Time: at least {timedelta(seconds=round(estimate.seconds))}"
    yield "Cost: give --price" if estimate.cost is None else f"Cost: {estimate.cost:,.4f}, without retries"
    if not estimate.tries_every_trigger:
        yield "This is too small to try every trigger. Raise --budget, lower --cover or give more samples."
    yield "Nothing was sent or written."
