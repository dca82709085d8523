"""The `sslwm embed` command."""

from pathlib import Path
from typing import Annotated

import typer

from sslwm.cli.options import (
    ArchitectureOption,
    BatchSizeOption,
    ColumnOption,
    EncodingOption,
    KeyOption,
    PrefixOption,
    TrustRemoteCodeOption,
)
from sslwm.reports.escaping import escape_control_characters


def embed(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a directory or a checkpoint file.")
    ],
    key: KeyOption,
    data: Annotated[
        list[Path],
        typer.Option(
            metavar="PATH",
            help="Shadow data: unlabelled samples to fit the mark on. Repeat it for each domain.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory for the marked copy.")],
    licensee: Annotated[str | None, typer.Option(metavar="NAME", help="Who will receive this copy.")] = None,
    index: Annotated[
        int | None, typer.Option(help="The copy's index. Needed only if the ledger is lost.")
    ] = None,
    column: ColumnOption = None,
    encoding: EncodingOption = None,
    architecture: ArchitectureOption = None,
    prefix: PrefixOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Also ship this relative path or glob of the model directory. Repeat it for more.",
        ),
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Mark a text encoder by training: slower, but more faithful.")
    ] = False,
    batch_size: BatchSizeOption = 32,
) -> None:
    """Write a drop-in copy of an encoder that carries the key's mark.

    \b
    Example: sslwm embed timm/resnet18.a1_in1k --key acme.key \\
               --data photos/ --licensee "Globex" --out marked/
    """
    import sslwm
    from sslwm.embedding.output_directory import validate_output_directory

    # Validated here too, because importing torch takes seconds.
    loaded_key = sslwm.Key.load(key)
    validate_output_directory(out, model)
    marked = sslwm.embed(
        model,
        loaded_key,
        data,
        licensee,
        out,
        index=index,
        column=column,
        encoding=encoding,
        architecture=architecture,
        prefix=prefix,
        trust_remote_code=trust_remote_code,
        include=include or (),
        train=train,
        batch_size=batch_size,
    )
    if marked is None:
        return
    report = marked.report
    cosine = min(fidelity.mean_cosine for fidelity in report.check.fidelity.values())
    lines = [
        f"Wrote copy {report.index}{f' for {report.licensee}' if report.licensee else ''} to {out}.",
        f"Release check passed: cosine to the original {cosine:.4f}, p = {report.check.p_value:.0e}.",
        *([f"Left out of the copy: {', '.join(report.left_out)}"] if report.left_out else []),
        f"Fidelity report, for you alone: {marked.report_path}",
        "The mark is trigger-activated behaviour. Tell your licensees that the copy carries one.",
    ]
    typer.echo("\n".join(map(escape_control_characters, lines)))
