"""A directory with a key and samples, and the command line run in it."""

import shlex
import sys

import pytest

from sslwm.cli.app import main
from tests.cases.simulated import BUDGET, TEXTS, save_key

VERIFY = f"--key acme.key --samples texts.txt --budget {BUDGET}"
SUSPECTS = "tests.cases.simulated"


class Workspace:
    def __init__(self, directory, monkeypatch, capsys):
        self.monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.chdir(directory)
        self.key = save_key(directory)
        self.key.ledger.reserve_index("Globex", "model", "text")
        (directory / "texts.txt").write_text("\n".join(TEXTS))

    def run(self, arguments):
        """The exit status, stdout and stderr."""
        self.monkeypatch.setattr(sys, "argv", ["sslwm", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *self._capsys.readouterr()


@pytest.fixture(name="workspace")
def workspace_fixture(tmp_path, monkeypatch, capsys):
    return Workspace(tmp_path, monkeypatch, capsys)
