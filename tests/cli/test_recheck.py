import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cases.workspace import SUSPECTS, VERIFY, workspace_fixture  # noqa: F401

OFFLINE_WITHOUT_TORCH = """
import sys
def forbid(event, arguments):
    if event.startswith("socket.") or event == "import" and arguments[0] in ("torch", "tests"):
        raise RuntimeError(event)
sys.addaudithook(forbid)
from sslwm.cli.app import main
main()
"""


@pytest.mark.parametrize(
    ("suspect", "status"), [("predict_marked_text", 0), ("predict_innocent", 3), ("predict_constant", 4)]
)
def test_an_exported_case_rechecks_with_the_same_status_and_digest(workspace, suspect, status):
    verified = json.loads(workspace.run(f"verify {SUSPECTS}:{suspect} {VERIFY} --out case --json")[1])
    assert verified["case_digest"] in workspace.run("export case --out case.zip")[1]
    code, out, _ = workspace.run("recheck case.zip --key acme.key --report fresh.html --json")
    del verified["report"]
    assert code == status
    assert verified.items() <= json.loads(out).items()
    assert Path("fresh.html").read_bytes() == Path("case/report.html").read_bytes()


def test_recheck_needs_no_network_torch_ledger_or_suspect_and_states_its_limits(workspace):
    workspace.run(f"verify {SUSPECTS}:predict_marked_text {VERIFY} --out case")
    workspace.key.ledger.path.unlink()
    Path("case/\x1b[2J").touch()
    command = [sys.executable, "-c", OFFLINE_WITHOUT_TORCH, "recheck", "case", "--key", "acme.key"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "its licensee is Globex" in out
    assert f"Suspect: {SUSPECTS}:predict_marked_text" in out
    assert "cannot show:\n- that the replies came from the suspect" in out
    assert r"not checked: \x1b[2J" in out


@pytest.mark.parametrize("case", ["case", "texts.txt", "nowhere", "."])
def test_an_altered_or_absent_case_is_a_one_line_failure(workspace, case):
    workspace.run(f"verify {SUSPECTS}:predict_marked_text {VERIFY} --budget 20 --out case")
    Path("case/transcript.jsonl").write_text("")
    code, out, err = workspace.run(f"recheck {case} --key acme.key --json")
    assert (code, out, err.count("\n")) == (1, "", 1)
