"""`sslwm commit`."""

from typing import Annotated

import typer

from sslwm.cli.options import KeyOption
from sslwm.reports.formatting import format_timestamp


def commit(
    key_file: KeyOption,
    authority: Annotated[
        str | None, typer.Option(metavar="URL", help="An RFC 3161 timestamp authority. There is no default.")
    ] = None,
) -> None:
    """Write the key's commitment, a hash that is safe to publish, and have it timestamped.

    Publish it before any dispute. It goes beside the key, where `sslwm verify` finds it.

    Example: sslwm commit --key acme.key --authority https://tsa.example.com
    """
    from sslwm.keys.commitment import (
        get_commitment_path,
        get_timestamp_path,
        read_timestamp,
        write_commitment,
    )
    from sslwm.keys.key import Key

    key = Key.load(key_file)
    write_commitment(key, authority)
    timestamp = read_timestamp(key)
    typer.echo(f"Commitment: {key.commitment}")
    typer.echo(f"Publish {get_commitment_path(key)}, and quote the commitment in licence contracts.")
    if timestamp:
        date = format_timestamp(timestamp.time)
        typer.echo(f"Its timestamp, dated {date}, is {get_timestamp_path(key)}. Back it up.")
    else:
        typer.echo("It has no timestamp. To get one, name an authority with --authority URL.")
