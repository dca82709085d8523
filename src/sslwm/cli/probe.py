"""`sslwm probe`."""

import os
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from sslwm.cli.options import ColumnOption, EncodingOption, PairColumnOption, SamplesOption
from sslwm.cli.suspect_options import SuspectArgument, add_suspect_options
from sslwm.cli.verdicts import EXIT_STATUS
from sslwm.reports.escaping import escape_control_characters
from sslwm.suspects.options import SuspectOptions

if TYPE_CHECKING:
    from sslwm.constants import Sample
    from sslwm.lineup.queries import Answer
    from sslwm.suspects.path_proposals import PathProposal
    from sslwm.suspects.protocol import Suspect
    from sslwm.suspects.services.service import Exchange

_MAX_LINE_LENGTH = 600
_MAX_REPLY_LINES = 20
_SHOWN_ENTRIES = 5


@add_suspect_options
def probe(
    suspect: SuspectArgument,
    samples: SamplesOption,
    options: SuspectOptions,
    column: ColumnOption = None,
    pair_column: PairColumnOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Check with 16 ordinary queries that a suspect can be verified.

    Shows the first request, its reply and how it was read. If it cannot be read, proposes a --reply-path.
    Exit status: 0 usable, 4 a verification would be inconclusive, 1 failure.

    \b
    Example: sslwm probe https://api.example.com/classify --api hf \\
               --samples reviews.csv
    """
    from sslwm.cases.probe import PROBE_SAMPLE_COUNT, diagnose_probes
    from sslwm.lineup.diagnostics import REMEDIES
    from sslwm.lineup.queries import ItemList
    from sslwm.samples.source import open_samples
    from sslwm.suspects.loading import open_suspect
    from sslwm.suspects.path_proposals import SupportsPathProposals, UnparsableOutputError

    source = open_samples(samples, column=column, pair_column=pair_column, encoding=encoding)
    probes = source.draw(PROBE_SAMPLE_COUNT, os.urandom(32))
    opened_suspect = open_suspect(suspect, source.modality, replace(options, retries=0), probes)
    try:
        answers = _run_probes(opened_suspect, probes)
    except UnparsableOutputError:
        if isinstance(opened_suspect, SupportsPathProposals):
            _print_proposals(opened_suspect.propose_reply_paths(probes), len(probes))
        raise

    if diagnostic := diagnose_probes(probes, answers):
        _print_section("Doubt", f"{diagnostic.message}.", f"{REMEDIES[diagnostic.code]}.")
        raise typer.Exit(EXIT_STATUS["inconclusive"])
    notes = [f"{len(answers)} queries got answers of one form."]
    if len(probes) > 1 and all(
        isinstance(answer, str | ItemList) and answer == answers[0] for answer in answers
    ):
        notes.append(
            "All got the same label or list. If the samples differ in class, check --reply-path and --answer."
        )
    _print_section("Checked", *notes)


def _run_probes(suspect: Suspect, probes: list[Sample]) -> list[Answer]:
    """Return the answers of `send_probes`, and print the first exchange and any that fails."""
    from sslwm.cases.probe import send_probes
    from sslwm.suspects.services.service import Exchange

    answers: list[Answer] = []
    for result in send_probes(suspect, probes):
        if isinstance(result, Exchange):
            if not answers or result.error:
                _print_exchange(result)
            if result.error:
                raise result.error
        elif not answers:
            first = probes[0]
            _print_section(
                "Input", repr(first) if isinstance(first, str | tuple) else f"an image of size {first.size}"
            )
        answers.append(result.answer if isinstance(result, Exchange) else result)
        if len(answers) == 1:
            _print_answer(answers[0])
    return answers


def _print_proposals(proposals: list[PathProposal], sample_count: int) -> None:
    if proposals:
        _print_section(
            "Proposed",
            *(
                f"--reply-path {shlex.quote(path)}  (distinct answers: {distinct_count} of {sample_count})"
                for path, distinct_count in proposals
            ),
        )


def _print_exchange(exchange: Exchange) -> None:
    _print_section("Request", *exchange.request_head, "", exchange.request_body)
    if exchange.reply is not None:
        _print_section("Reply", *exchange.reply.strip().split("\n", _MAX_REPLY_LINES))


def _print_answer(answer: Answer) -> None:
    from sslwm.lineup.queries import ItemList

    if answer is None:
        _print_section("Read as", "a failed query")
    elif isinstance(answer, str):
        _print_section("Read as", f"the label {answer!r}")
    elif isinstance(answer, ItemList):
        description = f"a list of {len(answer.names)} items" + (" with scores" if answer.scores else "")
        _print_section("Read as", description, *map(repr, answer.names[:_SHOWN_ENTRIES]))
    else:
        entries = ", ".join(f"{value:.4g}" for value in answer[:_SHOWN_ENTRIES])
        _print_section(
            "Read as",
            f"a vector of {len(answer)} numbers, starting {entries}",
            "If these are class scores, --answer scores takes the top one as the label.",
        )


def _print_section(title: str, *lines: str) -> None:
    typer.echo(f"{title}:")
    for line in lines:
        typer.echo(f"  {escape_control_characters(line, _MAX_LINE_LENGTH)}".rstrip())
