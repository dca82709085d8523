import json
import subprocess
import sys
from pathlib import Path

import pytest

import sslwm
from tests.cases.server import serve_bytes
from tests.cases.simulated import BUDGET, KEY, TEXTS, predict_marked_text, respond_marked_text
from tests.cases.workspace import SUSPECTS, VERIFY, workspace_fixture  # noqa: F401


@pytest.mark.parametrize(
    ("suspect", "status", "outcome", "licensee"),
    [
        ("predict_marked_text", 0, "detected", "Globex"),
        ("predict_innocent", 3, "not detected", None),
        ("predict_constant", 4, "inconclusive", None),
    ],
)
def test_exit_status_and_json(workspace, suspect, status, outcome, licensee):
    code, out, err = workspace.run(f"verify {SUSPECTS}:{suspect} {VERIFY} --out case --json")
    result = json.loads(out)
    assert (code, result["outcome"], result["licensee"]) == (status, outcome, licensee)
    assert 0 < result["p_value"] <= 1
    assert err.splitlines()[-1] == f"Answered {result['queries']} of {result['queries']} queries"
    assert "\x1b" not in err


def test_the_reserve_pool_is_named_by_verify_recheck_and_the_report(workspace):
    for command in (
        f"verify {SUSPECTS}:predict_marked_text {VERIFY} --reserve --out case",
        "recheck case --key acme.key",
    ):
        code, out, _ = workspace.run(command)
        assert (code, out.partition(":")[0]) == (0, "Detected with the reserve pool")
        assert json.loads(workspace.run(f"{command} --json")[1])["pool"] == "reserve"
    assert "<b>reserve pool</b>" in Path("case/report.html").read_text()


def test_a_suspect_with_constant_answers_may_be_tried_with_fresh_samples(workspace):
    assert "--fresh" in workspace.run(f"verify {SUSPECTS}:predict_constant {VERIFY} --out case")[1]
    _, out, _ = workspace.run(f"verify {SUSPECTS}:predict_constant {VERIFY} --fresh --dry-run --json")
    assert json.loads(out)["queries"] == json.loads(out)["samples"] == len(TEXTS)


def test_what_a_suspect_prints_or_raises_stays_off_stdout_and_escaped(workspace, monkeypatch):
    Path("noisy_suspect.py").write_text('def f(texts):\n    print("hi")\n    raise ValueError("\\x1b[2J")')
    monkeypatch.syspath_prepend(Path.cwd())
    code, out, err = workspace.run(f"verify noisy_suspect:f {VERIFY} --out case --json")
    assert (code, out) == (1, "")
    assert "[2J" in err
    assert "\x1b" not in err


def test_sentence_pairs_in_another_encoding(workspace):
    Path("pairs.csv").write_text("a;b\n" + "\n".join(f"{text};café" for text in TEXTS), encoding="cp1252")
    options = "--samples pairs.csv --column a --pair-column b --encoding cp1252"
    code, out, _ = workspace.run(f"verify {SUSPECTS}:predict_marked_text {VERIFY} {options} --out case")
    assert (code, out.splitlines()[1]) == (0, "Copy 0 matches; its licensee is Globex.")
    assert json.loads(Path("case/samples.json").read_bytes())[0][1] == "café"


@pytest.mark.parametrize("options", ["", "--out case --price 1", "--out case --budget 0"])
def test_usage_errors(workspace, options):
    assert workspace.run(f"verify {SUSPECTS}:predict_innocent {VERIFY} {options}")[0] == 2
    assert not Path("case").exists()


def test_a_dry_run_sends_and_writes_nothing(workspace):
    received, before = [], set(Path().iterdir())
    options = f"{VERIFY} --cover 0.1 --rate 2 --out case --dry-run --price 0.01"
    with serve_bytes(received.append) as url:
        _, text, _ = workspace.run(f"verify {url} {options}")
        code, out, _ = workspace.run(f"verify {url} {options} --json")
    estimate = json.loads(out)
    assert (code, received, set(Path().iterdir())) == (0, [], before)
    assert estimate["queries"] == sslwm.verify(predict_marked_text, KEY, TEXTS, BUDGET, cover=0.1).queries
    assert estimate["seconds"] == pytest.approx(estimate["queries"] / 2, rel=0.05)
    assert estimate["cost"] == pytest.approx(estimate["queries"] / 100)
    assert text.startswith(f"Queries: {estimate['queries']}, of which")


def test_a_service_without_an_api_waits_for_answers(workspace):
    code, out, err = workspace.run(f"verify WebForm {VERIFY} --out case --by-hand queries")
    [sheet] = Path("queries").glob("*/answers.csv")
    assert (code, out) == (1, "")
    assert f"queries are waiting in {sheet.parent}" in err


def test_kill_9_repeats_only_what_was_in_flight_and_a_second_process_is_refused(workspace):
    received, second_process_errors, in_flight = [], [], 4

    def start():
        arguments = f"verify {url} {VERIFY} --out case --rate 5000 --concurrency {in_flight} --json"
        command = [sys.executable, "-m", "sslwm", *arguments.split()]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def answer(body):
        received.append(body)
        if len(received) == 20:
            second_process_errors.append(start().communicate()[1])
        if len(received) in (30, 350):
            process.kill()
        return respond_marked_text(body)

    with serve_bytes(answer) as url:
        for status in (-9, -9, 0):
            process = start()
            out, _ = process.communicate(timeout=100)
            assert process.returncode == status
    assert "Another process is working on the case" in second_process_errors[0]
    queries = json.loads(out)["queries"]
    assert queries <= len(received) <= queries + 2 * in_flight
    seed = bytes.fromhex(json.loads(Path("case/case.json").read_text())["choices"]["seed"])
    assert sslwm.recheck("case", KEY) == sslwm.verify(
        predict_marked_text, workspace.key, TEXTS, BUDGET, seed=seed
    )


def test_an_index_with_two_holders_names_nobody_in_verify_recheck_and_the_report(workspace):
    command = f"verify {SUSPECTS}:predict_marked_text {VERIFY} --out"
    assert "its licensee is Globex" in workspace.run(f"{command} before")[1]
    ledger = json.loads(workspace.key.ledger.path.read_bytes())
    ledger["copies"].append(ledger["copies"][0] | {"licensee": "Initech", "started": "2027-02-01T00:00:00Z"})
    workspace.key.ledger.path.write_text(json.dumps(ledger))
    for arguments in (f"{command} after", "recheck before --key acme.key --report fresh.html"):
        status, output, _ = workspace.run(arguments)
        assert (status, "no licensee is named, because" in output) == (0, True)
        assert "Globex" not in output and "Initech" not in output
    for report in (Path("after/report.html").read_text(), Path("fresh.html").read_text()):
        assert "no licensee is named" in report
        assert "Globex" not in report and "Initech" not in report
