"""The `sslwm demo` command."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from sslwm.cli.verdicts import format_verdict
from sslwm.errors import SslwmError


def demo(
    modality: Annotated[Literal["text", "image"], typer.Option(help="The kind of encoder to mark.")] = "text",
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="A new directory for the results. Default: a temporary one."
        ),
    ] = None,
) -> None:
    """Mark a small pretrained encoder, then verify classifiers built on the copy and on the original.

    Example: sslwm demo --modality image
    """
    from sslwm.demo.run import run_demo
    from sslwm.embedding.output_directory import validate_output_directory

    if output_directory:
        validate_output_directory(output_directory)
    else:
        output_directory = Path(tempfile.mkdtemp(prefix="sslwm-demo-"))
    outcomes = []
    for verdict in run_demo(modality, output_directory, typer.echo):
        typer.echo("\n".join(format_verdict(verdict)))
        outcomes.append(verdict.outcome)
    thief_outcome, innocent_outcome = outcomes
    if thief_outcome != "detected" or innocent_outcome == "detected":
        raise SslwmError(
            f"Unexpected outcomes: {thief_outcome!r} for the thief and {innocent_outcome!r} for the innocent "
            "party; only the thief should be detected. Please report this as a bug."
        )
