"""`sslwm export`."""

from pathlib import Path
from typing import Annotated

import typer

from sslwm.cli.options import CaseArgument


def export(
    case: CaseArgument, out: Annotated[Path, typer.Option(metavar="FILE", help="The zip file to write.")]
) -> None:
    """Pack a finished case into one file for an arbiter.

    Example: sslwm export case --out case.zip
    """
    from sslwm.cases.writer import export_case

    digest = export_case(case, out)
    typer.echo(f"Wrote {out}, which `sslwm recheck` reads as it is.")
    typer.echo(f"Case digest: {digest}")
    typer.echo("It holds no key, but reveals the triggers (secret inputs) that were sent. Keep it private.")
