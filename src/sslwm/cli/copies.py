"""`sslwm copies`."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import typer

from sslwm.cli.options import JsonOption, KeyOption
from sslwm.cli.tables import format_table
from sslwm.errors import SslwmError
from sslwm.reports.escaping import escape_control_characters

if TYPE_CHECKING:
    from sslwm.keys.ledger import Copy, Ledger


def copies(key: KeyOption, as_json: JsonOption = False) -> None:
    """List a key's marked copies, and any records of them that disagree.

    Example: sslwm copies --key acme.key
    """
    from sslwm.keys.key import Key

    ledger = Key.load(key).ledger
    recorded_copies = ledger.list_copies()
    if not ledger.path.exists():
        missing_message = f"The ledger {ledger.path} is missing, so some used indices may be unknown."
        if not recorded_copies:
            raise SslwmError(f"{missing_message} Restore it from a backup.")
        typer.echo(escape_control_characters(f"{missing_message} Other records list these copies."), err=True)
    if as_json:
        typer.echo(json.dumps({"copies": [copy.model_dump(mode="json") for copy in recorded_copies]}))
    elif recorded_copies:
        typer.echo("\n".join(_format_table(recorded_copies)))
    else:
        typer.echo("This key has marked no copies yet.")
    if len({copy.index for copy in recorded_copies}) < len(recorded_copies):
        for line in _format_conflicts(ledger):
            typer.echo(escape_control_characters(line), err=True)


def _format_table(recorded_copies: Sequence[Copy]) -> Iterator[str]:
    rows = [("Index", "Licensee", "Started", "State", "Model")]
    rows += [
        (
            str(copy.index),
            copy.licensee or "-",
            f"{copy.started:%Y-%m-%d}" if copy.started else "-",
            "finished" if copy.digests else "unfinished",
            copy.model,
        )
        for copy in recorded_copies
    ]
    return format_table(rows)


def _format_conflicts(ledger: Ledger) -> Iterator[str]:
    """Yield, for each index without a single licensee, the name in each file that records it."""
    records = ledger.read_records()
    for index, attribution in ledger.get_attributions().items():
        if attribution.conflict:
            yield f"Verdicts name no licensee for copy {index}: {attribution.conflict}."
            for record in records:
                if record.copy.index == index:
                    yield f"  {record.copy.licensee or '-'}: {record.path}"
            yield "If only one of these copies exists, correct the other name in each file that has it."
