"""The `sslwm paper` commands. They import torch only when they run, so that `--help` is fast."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sslwm.cli.options import JsonOption
from sslwm.errors import SslwmError
from sslwm.reports.escaping import escape_control_characters

FromScratchMethod = Literal["simclr", "moco", "byol", "bigan"]
_METHOD_OPTION_INFO = typer.Option(help="The self-supervised method of the encoder.")
MethodOption = Annotated[Literal[FromScratchMethod, "clip", "bert"], _METHOD_OPTION_INFO]
FromScratchMethodOption = Annotated[FromScratchMethod, _METHOD_OPTION_INFO]
ScaleOption = Annotated[
    Literal["cpu", "full"], typer.Option(help="`cpu` takes minutes. `full` is the paper's, and needs a GPU.")
]
DataDirectoryOption = Annotated[
    Path, typer.Option("--data", metavar="DIR", help="The directory with a subdirectory for each dataset.")
]
OutputDirectoryOption = Annotated[
    Path,
    typer.Option(
        "--out", metavar="DIR", help="For results and encoders. All commands share it, and resume from it."
    ),
]
_DEFAULT_OUTPUT_DIRECTORY = Path("paper-results")
_DEFAULT_OWNER_COUNT = 30
_MAX_OWNER_COUNT = 100_000

paper = typer.Typer(
    help="Run the experiments of the SSL-WM paper.", no_args_is_help=True, rich_markup_mode=None
)


@paper.command("download")
def download_datasets(
    data_directory: DataDirectoryOption, method: MethodOption = "simclr", scale: ScaleOption = "cpu"
) -> None:
    """Download the datasets that a method needs.

    Example: sslwm paper download --method bert --data datasets
    """
    from sslwm.paper.download import download_dataset
    from sslwm.paper.scales import EXPERIMENT_CONFIGS

    config = EXPERIMENT_CONFIGS[scale][method]
    for name in dict.fromkeys(config.tasks + config.shadow_domains):
        download_dataset(name, data_directory)
        typer.echo(escape_control_characters(f"{data_directory / name} is ready."))


def _register_command(
    command_name: str, module_name: str, summary: str, method_annotation: object = MethodOption
) -> None:
    """Add a command with the common options, which runs the experiment in `sslwm.paper.<module_name>`."""

    def run_command(
        data_directory: DataDirectoryOption,
        method: MethodOption = "simclr",
        scale: ScaleOption = "cpu",
        output_directory: OutputDirectoryOption = _DEFAULT_OUTPUT_DIRECTORY,
        json: JsonOption = False,
    ) -> None:
        _run_experiment(command_name, module_name, method, scale, data_directory, output_directory, json)

    run_command.__doc__ = f"{summary}\n\nExample: sslwm paper {command_name} --method moco --data datasets"
    run_command.__annotations__["method"] = method_annotation
    paper.command(command_name)(run_command)


_register_command(
    "effectiveness", "experiments.effectiveness", "Table III: accuracy and MAD index, clean and marked."
)
_register_command("tsne", "experiments.tsne", "Figures 2 and 6: t-SNE maps of clean and stamped inputs.")
_register_command(
    "shadow", "experiments.shadow_ablation", "Compare shadow data from one domain and from several."
)
_register_command("robustness", "experiments.robustness", "Figures 3 and 5: fine-tuning, pruning and noise.")
_register_command(
    "stealth",
    "experiments.stealth",
    "Figure 4 and Tables IV and V: backdoor detectors.",
    FromScratchMethodOption,
)
_register_command(
    "sslguard",
    "baselines.sslguard_comparison",
    "Section V-E: SSLGuard against SSL-WM, under the MAD test.",
    FromScratchMethodOption,
)
_register_command(
    "forgery",
    "baselines.forgery",
    "Section VI: forgery against Wu et al., MAD and the line-up.",
    FromScratchMethodOption,
)


@paper.command("accusations")
def count_false_positives(
    data_directory: DataDirectoryOption,
    method: MethodOption = "simclr",
    scale: ScaleOption = "cpu",
    owner_count: Annotated[
        int, typer.Option("--owners", min=1, max=_MAX_OWNER_COUNT, help="How many owners test each model.")
    ] = _DEFAULT_OWNER_COUNT,
    output_directory: OutputDirectoryOption = _DEFAULT_OUTPUT_DIRECTORY,
    json: JsonOption = False,
) -> None:
    """Count false accusations by the MAD test and the line-up.

    Example: sslwm paper accusations --owners 100 --data datasets
    """
    _run_experiment(
        "accusations",
        "experiments.false_positives",
        method,
        scale,
        data_directory,
        output_directory,
        json,
        owner_count=owner_count,
    )


def _run_experiment(
    command_name: str,
    module_name: str,
    method: str,
    scale: str,
    data_directory: Path,
    output_directory: Path,
    print_json: bool,
    **experiment_options: Any,
) -> None:
    # Checked before importing torch, which takes seconds.
    if not data_directory.is_dir():
        raise SslwmError(
            f"There is no directory at {data_directory}. Check --data, or run `sslwm paper download`."
        )
    from sslwm.paper.experiment import create_experiment

    experiment = create_experiment(method, scale, data_directory, output_directory)
    report = import_module(f"sslwm.paper.{module_name}").run_experiment(experiment, **experiment_options)
    if experiment.runtime.is_main:
        report.write_files(output_directory, command_name)
        typer.echo(report.model_dump_json() if print_json else report.format_markdown())
        experiment.progress.log_message(escape_control_characters(f"The results are in {output_directory}."))
