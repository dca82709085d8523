import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from sslwm.cli.app import app
from sslwm.paper.experiment import create_experiment
from sslwm.paper.scales import EXPERIMENT_CONFIGS
from tests.paper import synthetic_datasets
from tests.paper.short_training import make_short_config


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    synthetic_datasets.write_datasets(directory)
    synthetic_datasets.write_tiny_bert(directory / "bert")
    return directory


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The `--out` of a test module's commands, which therefore share their cached encoders."""
    return tmp_path_factory.mktemp("results")


@pytest.fixture
def make_experiment(data_directory, tmp_path, monkeypatch):
    """Return a factory of short experiments. It also installs their config for the command line."""

    def make(method, scale="cpu", output_name="results", **options):
        config = make_short_config(method, scale, **options)
        if method == "bert":
            config = replace(config, method=replace(config.method, backbone=str(data_directory / "bert")))
        monkeypatch.setitem(EXPERIMENT_CONFIGS[scale], method, config)
        return create_experiment(method, scale, data_directory, tmp_path / output_name, show_progress=False)

    return make


@pytest.fixture
def invoke_command(data_directory, output_directory):
    """Return a function that runs a command, checks its result files and returns its JSON report."""

    def invoke(command, *options, method="simclr"):
        directories = ["--data", str(data_directory), "--out", str(output_directory)]
        arguments = ["paper", command, "--method", method, *directories, "--json", *options]
        report = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
        assert json.loads((output_directory / f"{command}-{method}-cpu.json").read_text()) == report
        assert "| --" in (output_directory / f"{command}-{method}-cpu.md").read_text()
        return report

    return invoke
