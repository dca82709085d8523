import csv
import json
import re
import shutil
from pathlib import Path

import transformers

import sslwm
from tests.cases.workspace import workspace_fixture  # noqa: F401
from tests.comparison.models import DAMAGED_TEXT, save_text_model, write_damaged_copy
from tests.encoders import tiny_models
from tests.encoders.helpers import update_json
from tests.test_package import run_without

TEXTS = tiny_models.make_texts(20)
REMOTE_CODE = """
from transformers import BertModel
class RemoteModel(BertModel):
    def forward(self, **inputs):
        return -super().forward(**inputs).last_hidden_state
"""


def test_the_report_has_the_figures_and_escapes_names_and_texts(workspace, original, damaged_copy):
    paths = [Path("first.txt"), Path("second\x1b.txt")]
    paths[0].write_text("\n".join([*TEXTS, "w1 " * 40_000]))
    paths[1].write_text(f"w1 w2\n\n{DAMAGED_TEXT}\x1b[2J")
    status, stdout, stderr = workspace.run(
        f"fidelity {original} {damaged_copy} --data {paths[0]} --data {paths[1]} --worst 1"
    )
    result = sslwm.fidelity(original, damaged_copy, paths, progress=False)
    cosines = [f"{embedding.min_cosine:.5f}" for embedding in result.embeddings.values()]
    lines = [re.sub(" +", " ", line) for line in stdout.split("\n")]
    assert (status, "Comparing" in stderr, all(map(str.isprintable, lines))) == (0, True, True)
    assert "Inputs: 22 (rows read: 23), truncated at 48 tokens" in lines
    assert "Skipped: 1 unreadable: 'first.txt line 21' (over 100,000 characters)" in lines
    assert f"Cosine, minimum {cosines[0]} {cosines[1]}" in lines
    assert any(line.startswith("Top-10 overlap among 22 0.") for line in lines)
    worst_input = rf"second\x1b.txt line 3: {DAMAGED_TEXT}\x1b[2J"
    assert lines[-6:] == [
        "Lowest cosines, mean:",
        f" {cosines[1]} {worst_input}",
        "",
        "Largest changes, pooler_output:",
        f" {result.heads['pooler_output'].max_change:.5f} {worst_input}",
        "",
    ]


def test_a_reranker_is_compared_on_the_named_columns(workspace, tmp_path):
    original = save_text_model(
        tmp_path / "original", transformers.BertForSequenceClassification, num_labels=1
    )
    copy = write_damaged_copy(original, tmp_path / "copy")
    pairs = [*zip(TEXTS, TEXTS[::-1], strict=True), ("café w1", DAMAGED_TEXT)]
    with Path("pairs.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *pairs])
    command = "fidelity original copy --data pairs.csv --column query --pair-column passage --encoding cp1252"

    status, stdout, _ = workspace.run(f"{command} --batch-size 3 --json")
    head = sslwm.FidelityResult.model_validate_json(stdout).heads["logits"]
    expected_head = sslwm.fidelity(original, copy, pairs, batch_size=3, progress=False).heads["logits"]
    assert (status, stdout.isascii(), head.max_change) == (0, True, expected_head.max_change)
    assert head.worst_inputs[0].name == "pairs.csv line 22"
    assert head.worst_inputs[0].excerpt == f"café w1 | {DAMAGED_TEXT}"

    _, stdout, _ = workspace.run(f"{command} --limit 5 --seed 3")
    assert "5 (rows read: a random 5 of 21)" in stdout
    assert re.search(r"among 5 +n/a +n/a\n\n +logits\nStandard deviation", stdout)
    assert "Largest changes, logits:" in stdout


def test_a_file_name_that_is_not_utf_8_is_escaped_in_json(workspace, original, damaged_copy):
    Path("corpus").mkdir()
    Path("corpus/caf\udce9.txt").write_text(f"{DAMAGED_TEXT}\n{'w1 ' * 40_000}")
    _, stdout, _ = workspace.run(f"fidelity {original} {damaged_copy} --data corpus --json")
    result = json.loads(stdout)
    assert result["embeddings"]["mean"]["worst_inputs"][0]["name"] == r"corpus/caf\udce9.txt line 1"
    assert list(result["unreadable"]) == [r"corpus/caf\udce9.txt line 2"]


def test_remote_code_runs_only_if_it_is_trusted(workspace, original, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    remote = shutil.copytree(original, tmp_path / "remote")
    (remote / "modeling_remote.py").write_text(REMOTE_CODE)
    update_json(remote / "config.json", auto_map={"AutoModel": "modeling_remote.RemoteModel"})
    command = f"fidelity {original} remote --data texts.txt --limit 3 --json"
    # The remote class negates the output of the native class, which is used in its place by default.
    for option, expected_cosine in (("", 1), ("--trust-remote-code", -1)):
        status, stdout, _ = workspace.run(f"{command} {option}")
        assert (status, json.loads(stdout)["embeddings"]["mean"]["mean_cosine"]) == (0, expected_cosine)


def test_empty_data_is_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    process = run_without(["torch"], f"fidelity original copy --data {tmp_path / 'empty.txt'}")
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "empty.txt: it is empty" in process.stderr
