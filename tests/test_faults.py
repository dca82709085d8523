"""Each command that writes, with a fault injected at each of its steps and then repeated."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import sslwm
from sslwm.keys.commitment import format_commitment
from tests.cases.workspace import VERIFY, workspace_fixture  # noqa: F401
from tests.processes import FAULTS, Fault, add_ledger_entry, run_in_subprocess

BATCH = 32
CASE = (
    f"verify tests.processes:predict_with_audit_event {VERIFY} --budget 50 --batch-size {BATCH} --json --out"
)
STATUS = {"kill -9": -9, "Ctrl-C": 130, "full disk": 1}

pytestmark = pytest.mark.parametrize("name", FAULTS)


def inject_faults(name, command):
    """Yields after each stopped run. Whatever a run wrote under `out` is gone before the next."""
    protected_files = {file: file.read_bytes() for file in map(Path, ("acme.key", "acme.key.ledger.json"))}
    for step in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        status, output = run_in_subprocess(command, fault := Fault(name, step))
        assert all(file.read_bytes() == content for file, content in protected_files.items())
        # A disk that fills after the last write does no harm.
        if not fault.was_injected or (name == "full disk" and "too large" not in output):
            assert step > 0
            return
        assert status == STATUS[name]
        yield fault


def test_a_case_keeps_every_recorded_answer(workspace, name):
    for fault in inject_faults(name, f"{CASE} out"):
        _, output = run_in_subprocess(f"{CASE} out --same-suspect", repeat := Fault(name, 1000))
        queries = json.loads(output.splitlines()[-1])["queries"]
        assert sslwm.recheck("out", workspace.key).queries == queries
        assert queries <= fault.query_count + repeat.query_count <= queries + BATCH * (name == "full disk")


def test_keygen_leaves_a_whole_key_with_its_ledger_or_no_key(workspace, name):
    for _ in inject_faults(name, "keygen --owner New --out out/new.key"):
        assert not Path("out/new.key").exists() or sslwm.Key.load("out/new.key").ledger.list_copies() == []


def test_a_ledger_keeps_its_entries_and_allocates_no_index_twice(workspace, name):
    ledger = workspace.key.ledger
    for step in range(3):
        before = ledger.list_copies()
        status, _ = run_in_subprocess("", fault := Fault(name, step), add_ledger_entry)
        # A disk that fills after the last write does no harm.
        assert fault.was_injected and (status != 0 or (name, step) == ("full disk", 2))
        after = ledger.list_copies()
        assert after[: len(before)] == before
        assert ledger.reserve_index(None, "model", "text").index == len(after)


def test_a_commitment_is_never_partial(workspace, name):
    for _ in inject_faults(name, "commit --key acme.key"):
        assert workspace.run("commit --key acme.key")[0] == 0
        assert Path("acme.key.commitment.txt").read_bytes() == format_commitment(workspace.key)
        Path("acme.key.commitment.txt").unlink()


def test_an_export_can_be_repeated(workspace, name):
    workspace.run(f"{CASE} case")
    for _ in inject_faults(name, "export case --out out/case.zip"):
        assert workspace.run("export case --out out/case.zip")[0] == 0
        assert sslwm.recheck("out/case.zip", workspace.key).queries == 50
