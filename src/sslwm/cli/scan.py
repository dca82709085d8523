"""`sslwm scan`."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sslwm.cli.options import ColumnOption, EncodingOption, JsonOption, KeyOption
from sslwm.cli.tables import format_table
from sslwm.cli.verdicts import EXIT_STATUS
from sslwm.lineup.plan import DEFAULT_BUDGET, MAX_BUDGET
from sslwm.reports.escaping import escape_control_characters
from sslwm.reports.formatting import round_up_p_value

if TYPE_CHECKING:
    from sslwm.scanning.results import ModelResult, ScanResult

# The order of the table's rows.
_OUTCOMES = ("detected", "inconclusive", "failed", "not detected")
_FAILURE_STATUS = 1


def scan(
    key_file: KeyOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the cases and the results.")],
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...", help="Model directories, LoRA adapters, ONNX files, or Hub ids[@REVISION]."
        ),
    ] = None,
    list_file: Annotated[
        Path | None,
        typer.Option(
            "--list", metavar="FILE", help="More models: one on each line, or a table's 'model' column."
        ),
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Inputs to use in place of generated ones.")
    ] = None,
    budget: Annotated[
        int, typer.Option(metavar="QUERIES", min=1, max=MAX_BUDGET, help="The most queries for each model.")
    ] = DEFAULT_BUDGET,
    column: ColumnOption = None,
    encoding: EncodingOption = None,
    image_size: Annotated[
        int | None, typer.Option(metavar="PIXELS", help="The side of images, for an ONNX graph without one.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="QUERIES", help="Inputs per forward pass. Default: 32.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Test many uploaded models for your mark, and print one table.

    Each model gets a case of its own. Its code is never run. Repeating the command continues the scan, with
    any further models. Exit status: 0 some detected, 3 all not detected, 4 some inconclusive or failed,
    1 all failed, 2 usage.

    \b
    Example: sslwm scan uploads/tagger globex/search-model@v2 --key acme.key --out scan
    """
    if not models and list_file is None:
        raise typer.BadParameter("give at least one MODEL, or --list FILE")

    from sslwm.keys.key import Key
    from sslwm.scanning.model_list import read_model_list
    from sslwm.scanning.scan import scan as scan_models

    key = Key.load(key_file)
    listed_models = read_model_list(list_file.expanduser(), encoding) if list_file else []
    # Loaders may print, and stdout is reserved for the result.
    with redirect_stdout(sys.stderr):
        result = scan_models(
            [*(models or ()), *listed_models],
            key,
            out,
            samples=samples,
            budget=budget,
            column=column,
            encoding=encoding,
            image_size=image_size,
            batch_size=batch_size,
            progress=_print_progress,
        )
    typer.echo(result.model_dump_json(ensure_ascii=True) if as_json else "\n".join(_format_result(result)))
    raise typer.Exit(_get_exit_status(result))


def _print_progress(name: str, number: int, model_count: int) -> None:
    typer.echo(f"Testing {number:,} of {model_count:,}: {escape_control_characters(name)}", err=True)


def _get_exit_status(result: ScanResult) -> int:
    outcomes = {model.outcome for model in result.models}
    if outcomes == {"failed"}:
        return _FAILURE_STATUS
    if outcomes == {"not detected"}:
        return EXIT_STATUS["not detected"]
    return EXIT_STATUS["detected" if "detected" in outcomes else "inconclusive"]


def _format_result(result: ScanResult) -> Iterator[str]:
    models = sorted(result.models, key=lambda model: _OUTCOMES.index(model.outcome))
    yield from format_table([("Outcome", "p <=", "Licensee", "Model", "Case"), *map(_format_row, models)])
    yield ""
    for model in models:
        yield from (escape_control_characters(f"{model.model}: {note}") for note in _list_notes(model))
    counts = Counter(model.outcome for model in models)
    yield f"Models: {', '.join(f'{count:,} {outcome}' for outcome, count in counts.items())}."
    if result.detected:
        yield "p bounds the probability that any scanned model made without your key gives such a result."
    yield "Keep the cases confidential: they reveal the key's main pool of triggers (secret inputs)."


def _format_row(model: ModelResult) -> tuple[str, ...]:
    """Only a detection shows its p-value, since any other could be mistaken for evidence."""
    copies = model.verdict.copies if model.verdict else ()
    return (
        model.outcome,
        f"{float(round_up_p_value(copies[0].p_value)):g}" if copies else "-",
        ", ".join(copy.licensee or f"(copy {copy.index})" for copy in copies) or "-",
        model.model + (" (earlier files)" if model.is_outdated else ""),
        str(model.case or "-"),
    )


def _list_notes(model: ModelResult) -> Iterator[str]:
    if model.verdict is None:
        yield f"not tested. {model.error}"
        return
    if model.verdict.reason:
        yield f"inconclusive because {model.verdict.reason}."
    if model.verdict.copies and model.base:
        yield f"an adapter, tested on its base {model.base}. The mark may come from the base alone."
    for copy in model.verdict.copies:
        if copy.conflict:
            yield f"no licensee is named for copy {copy.index}, because {copy.conflict}."
