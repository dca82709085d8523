"""`sslwm keygen`."""

import os
import stat
from pathlib import Path
from typing import Annotated

import typer


def keygen(
    owner: Annotated[str, typer.Option(metavar="NAME", help="Who owns the encoder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the key.")],
) -> None:
    """Make a secret key, and beside it a ledger: the list of marked copies.

    Example: sslwm keygen --owner "Acme" --out acme.key
    """
    from sslwm.keys.key import Key

    key = Key.generate(owner)
    key.save(out)
    typer.echo(
        f"Wrote the key {out} and its ledger {key.ledger.path.name}, which will list its marked copies."
    )
    typer.echo("Keep the key private and back up both: without the key, no mark can be proved.")
    if os.name == "posix" and key.ledger.key_path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        typer.echo("This file system ignores mode 0600, so other users of this machine can read the key.")
    typer.echo(f"Commitment (a hash of the key), to publish before any dispute: {key.commitment}")
    typer.echo("`sslwm commit` writes it to a file, and can have it timestamped.")
