"""`sslwm audit`: attack a marked copy, and print the results."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sslwm.cli.options import JsonOption, KeyOption
from sslwm.reports.escaping import escape_control_characters

if TYPE_CHECKING:
    from sslwm.audit.results import Audit, Evidence


def _make_name_option(description: str) -> object:
    return typer.Option(metavar="NAME", help=f"{description} Repeat it for several.")


def _make_count_option(description: str) -> object:
    return typer.Option(metavar="COUNT", help=description)


def audit(
    copy: Annotated[Path, typer.Argument(metavar="DIR", help="A marked copy, as `embed` wrote it.")],
    key: KeyOption,
    task: Annotated[Path, typer.Option(metavar="DIR", help="Holds train.parquet and test.parquet.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A directory for the results and the report.")],
    suite: Annotated[
        Literal["default", "full"], typer.Option(help="full is every attack and every detector.")
    ] = "default",
    attack: Annotated[
        list[str] | None, _make_name_option("Run this attack, or family such as prune, and no suite.")
    ] = None,
    detector: Annotated[list[str] | None, _make_name_option("Run this detector, and no suite.")] = None,
    skip: Annotated[
        list[str] | None, _make_name_option("Leave out this attack or family, or `detectors`.")
    ] = None,
    original: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The unmarked original, to compare with and as a control."),
    ] = None,
    second_copy: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Another licensee's copy, to compare and average with.")
    ] = None,
    student: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The encoder to distil into. Default: the original.")
    ] = None,
    train_limit: Annotated[int | None, _make_count_option("Training rows. Default: 1,000.")] = None,
    test_limit: Annotated[int | None, _make_count_option("Test rows. Default: 500.")] = None,
    epochs: Annotated[int | None, _make_count_option("Epochs of each fine-tuning. Default: 2.")] = None,
    batch_size: Annotated[
        int | None, _make_count_option("Inputs per training step. Default: 32 texts or 16 images.")
    ] = None,
    learning_rate: Annotated[
        list[float] | None,
        typer.Option(
            metavar="RATE", help="A learning rate for AdamW. Repeat it. Default: three that suit the encoder."
        ),
    ] = None,
    input_size: Annotated[
        int | None,
        typer.Option(metavar="PIXELS", help="Train and serve at this size. Default: the encoder's."),
    ] = None,
    budget: Annotated[
        int | None,
        _make_count_option("Queries of each line-up, the test that `verify` runs. Default: 2,100."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds training, noise and probes. Default: 0.")] = None,
    architecture: Annotated[str | None, typer.Option(metavar="NAME", help="As for `embed`.")] = None,
    prefix: Annotated[str | None, typer.Option(metavar="NAME", help="As for `embed`.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="As for `embed`.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Attack your own marked copy, and measure how much accuracy a thief loses by removing the mark.

    Repeating the command continues the audit. The copy, the key and its ledger are only read.

    Example: sslwm audit marked/ --key acme.key --task sst2/ --out audit/
    """
    from sslwm.keys.key import Key

    # Before importing torch, which takes seconds.
    owner_key = Key.load(key)

    from sslwm.audit.inputs import AuditConfig
    from sslwm.audit.runner import run_audit
    from sslwm.audit.selection import Selection
    from sslwm.audit.settings import OptionOverrides
    from sslwm.audit.storage import REPORT_FILE
    from sslwm.encoders.loading import ModelOptions

    config = AuditConfig(
        copy_path=copy,
        task_directory=task,
        output_directory=out,
        selection=Selection(suite, attack or (), detector or (), skip or ()),
        original=original,
        second_copy=second_copy,
        student=student,
        model_options=ModelOptions(architecture, prefix, trust_remote_code=trust_remote_code),
        overrides=OptionOverrides(
            train_limit=train_limit,
            test_limit=test_limit,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            input_size=input_size,
            budget=budget,
            seed=seed,
        ),
    )
    # A model loader may print, and stdout is reserved for the result.
    with redirect_stdout(sys.stderr):
        result = run_audit(config, owner_key)
    lines = map(escape_control_characters, [*_format_results(result), f"Report: {out / REPORT_FILE}"])
    typer.echo(result.model_dump_json(ensure_ascii=True) if as_json else "\n".join(lines))


def _format_results(audit: Audit) -> Iterator[str]:
    baseline = audit.baseline
    assert baseline
    yield f"Baseline: {baseline.name}, accuracy {baseline.accuracy:.1%}, {_format_verdict(baseline)}"
    if audit.attacks:
        yield f"{'Attack':24}{'Points lost':>12}{'p':>10}  Verdict"
    for attack in audit.attacks:
        points_lost = 100 * attack.accuracy_drop
        yield f"{attack.name:24}{points_lost:12.1f}{attack.p_value:10.1e}  {_format_verdict(attack)}"
    yield from (f"{detector.title}: {detector.outcome}" for detector in audit.detectors)
    yield from (f"Skipped {step.name}. {step.reason}" for step in audit.skipped)
    yield f"Cheapest removal: {audit.cheapest_removal or 'none found'}"


def _format_verdict(evidence: Evidence) -> str:
    """Return the outcome, followed by the detected copies or the reason for an inconclusive verdict."""
    explanation = (
        ", ".join(copy.licensee or f"copy {copy.index}" for copy in evidence.copies) or evidence.reason
    )
    return f"{evidence.outcome}: {explanation}" if explanation else evidence.outcome
