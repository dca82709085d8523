"""The `sslwm` command. Commands import their dependencies when they run, to keep `--help` fast."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from sslwm.cli.audit import audit
from sslwm.cli.commit import commit
from sslwm.cli.copies import copies
from sslwm.cli.demo import demo
from sslwm.cli.embed import embed
from sslwm.cli.export import export
from sslwm.cli.fidelity import fidelity
from sslwm.cli.keygen import keygen
from sslwm.cli.paper import paper
from sslwm.cli.probe import probe
from sslwm.cli.recheck import recheck
from sslwm.cli.scan import scan
from sslwm.cli.verify import verify
from sslwm.errors import SslwmError
from sslwm.reports.escaping import escape_control_characters

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables could show the secret.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, keygen, commit, embed, fidelity, copies, probe, verify, scan, recheck, export, audit):
    app.command()(command)
app.add_typer(paper, name="paper")


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"sslwm {version('sslwm')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Watermark a pre-trained encoder, and prove through labels alone that a model is built on it.

    An owner runs keygen, embed and later verify. An arbiter runs recheck. Each has its own --help.

    Example: sslwm demo
    """


def main() -> None:
    # Loaders would otherwise print bars and advice that have nothing to do with the command.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    # Where torchao is installed, transformers imports it, and torch logs deprecations that are not ours.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: record.levelno >= logging.ERROR)
    # Piped on Windows, stdout is not UTF-8. A name that it cannot encode must not cost the verdict.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (SslwmError, OSError) as error:
        remedy = ". Fix that, and repeat the command." if isinstance(error, OSError) else ""
        typer.echo(f"Error: {escape_control_characters(error)}{remedy}", err=True)
        sys.exit(1)
