"""The package as it is installed."""

import subprocess
import sys
from importlib.metadata import version
from importlib.resources import files

import pytest

from tests.cases.server import serve_bytes
from tests.cases.simulated import respond_marked_text
from tests.cases.workspace import VERIFY, workspace_fixture  # noqa: F401

WITHOUT = "import sys; sys.modules |= dict.fromkeys({!r}); from sslwm.cli.app import main; main()"


def run_without(modules, arguments):
    command = [sys.executable, "-c", WITHOUT.format(modules), *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_type_checkers_are_told_that_it_is_typed():
    assert (files("sslwm") / "py.typed").is_file()


def test_the_version_is_the_installed_one(workspace):
    assert workspace.run("--version") == (0, f"sslwm {version('sslwm')}\n", "")


def test_help_imports_nothing_slow():
    result = run_without(["torch", "numpy", "PIL", "pydantic", "httpx"], "--help")
    assert (result.returncode, result.stderr) == (0, "")


def test_verifying_a_url_needs_no_torch_and_is_plain_when_piped(workspace):
    with serve_bytes(respond_marked_text) as url:
        result = run_without(["torch"], f"verify {url} {VERIFY} --rate 1e6 --out case")
    assert result.returncode == 0
    assert all(line.isprintable() for line in (result.stdout + result.stderr).split("\n"))


def test_a_name_that_stdout_cannot_encode_is_escaped(workspace, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    workspace.key.ledger.reserve_index("写真", "model", "text")
    result = run_without([], "copies --key acme.key")
    assert (result.returncode, r"\u5199\u771f" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("module", "arguments", "install"),
    [
        ("onnxruntime", "probe model.onnx --samples texts.txt", "pip install 'onnx>=1.24' 'onnxruntime>="),
        ("asn1crypto", "commit --key acme.key --authority nowhere", "pip install 'asn1crypto>="),
    ],
)
def test_a_missing_extra_names_a_command_that_needs_no_clone(
    workspace, monkeypatch, module, arguments, install
):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, error = workspace.run(arguments)
    assert (status, install in error, error.count("\n")) == (1, True, 1)
