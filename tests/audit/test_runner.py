"""End-to-end audits of tiny models."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import timm
import torch
from filelock import FileLock
from typer.testing import CliRunner

import sslwm
from sslwm.audit import baselines, runner
from sslwm.audit.attacks.registry import ATTACKS
from sslwm.audit.detectors.results import Inapplicable
from sslwm.audit.evaluation import AttackEvaluator
from sslwm.audit.inputs import AuditConfig
from sslwm.audit.selection import Selection
from sslwm.cli.app import app
from sslwm.encoders.loading import ModelOptions
from sslwm.lineup.pvalue import THRESHOLD
from tests.audit import image_task, text_task
from tests.embedding.short_training import shorten_training
from tests.encoders import tiny_models

MARKUP_NAME = "<script>alert(1)</script>"
WORD_ATTACKS = ["words-strip", "words-unseen", "words-dense", "words-rare", "words-reset"]
# ONION needs a language model, and is tested with the detectors.
TEXT_ATTACKS = [attack.name for attack in ATTACKS if attack.modality != "image" and attack.name != "onion"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    directory = tmp_path_factory.mktemp("owner")
    key = sslwm.Key("Acme", bytes(range(32)))
    key.save(directory / "acme.key")
    original = text_task.write_original(directory / "original")
    return SimpleNamespace(
        directory=directory,
        key=key,
        original=original,
        copy=text_task.write_copy(original, key, MARKUP_NAME, directory / "a"),
        second_copy=text_task.write_copy(original, key, "Bob", directory / "b"),
        task=text_task.write_task(directory / "task"),
    )


def run_audit(owner, output_directory, *attacks, key=None, **fields):
    defaults = {
        "copy_path": owner.copy,
        "task_directory": owner.task,
        "selection": Selection(attacks=attacks),
        "overrides": text_task.AUDIT_OPTIONS,
    }
    return runner.run_audit(
        AuditConfig(output_directory=output_directory, **(defaults | fields)), key or owner.key
    )


@pytest.fixture(scope="module")
def full_audit(owner, tmp_path_factory):
    directory, owner_files = tmp_path_factory.mktemp("full"), read_files(owner.directory)
    with pytest.MonkeyPatch.context() as patch:
        # Another test runs the real `embed_unchecked`.
        patch.setattr(
            runner,
            "embed_unchecked",
            lambda path, options, data, key: text_task.make_marked_encoder(path, key),
        )
        result = run_audit(
            owner,
            directory,
            "frozen",
            "adamw",
            *TEXT_ATTACKS,
            original=owner.original,
            second_copy=owner.second_copy,
        )
    attacks = {attack.name: attack for attack in result.attacks}
    return SimpleNamespace(directory=directory, result=result, attacks=attacks, owner_files=owner_files)


def test_every_text_attack_runs_and_the_owner_s_files_are_unchanged(full_audit, owner):
    assert not full_audit.result.skipped
    assert full_audit.attacks.keys() >= set(TEXT_ATTACKS)
    assert read_files(owner.directory) == full_audit.owner_files
    secret = owner.key.secret.hex().encode()
    assert all(secret not in content for content in read_files(full_audit.directory).values())


@pytest.mark.parametrize("name", ["adamw-3e-3", "sgd-1e-5", "prune-10", "int8", "int8-static", "fp16"])
def test_the_mark_survives_mild_attacks(full_audit, name):
    attack = full_audit.attacks[name]
    assert attack.p_value <= THRESHOLD and attack.accuracy > 0.9
    assert [copy.licensee for copy in attack.copies] == [MARKUP_NAME]


@pytest.mark.parametrize("name", [*WORD_ATTACKS, "compare-original", "compare-copy", "distil"])
def test_targeted_attacks_remove_the_mark_and_keep_accuracy(full_audit, name):
    assert full_audit.attacks[name].outcome != "detected" and full_audit.attacks[name].accuracy > 0.9


@pytest.mark.parametrize("name", ["outliers-refuse", "outliers-random"])
def test_a_suspect_that_filters_outliers_is_detected(full_audit, name):
    assert [copy.licensee for copy in full_audit.attacks[name].copies] == [MARKUP_NAME]


def test_drops_are_relative_to_the_most_accurate_baseline(full_audit):
    attacks = full_audit.attacks
    best_accuracy = max(attacks[name].accuracy for name in ("frozen", "adamw-3e-3"))
    assert full_audit.result.baseline.accuracy == best_accuracy
    for attack in attacks.values():
        assert attack.accuracy_drop == pytest.approx(best_accuracy - attack.accuracy)
    removal_drops = [attack.accuracy_drop for attack in attacks.values() if attack.p_value > THRESHOLD]
    assert attacks[full_audit.result.cheapest_removal].accuracy_drop == min(removal_drops)


def test_averaging_names_both_licensees(full_audit):
    assert {copy.licensee for copy in full_audit.attacks["average"].copies} == {MARKUP_NAME, "Bob"}


def test_a_caching_suspect_is_detected_with_fresh_samples(owner, tmp_path):
    task = text_task.write_task(tmp_path / "task", train_count=1000, filler_count=200)
    overrides = text_task.AUDIT_OPTIONS | {"batch_size": 64}
    [attack] = run_audit(owner, tmp_path / "out", "cache", task_directory=task, overrides=overrides).attacks
    assert attack.outcome == "detected"


def test_an_inconclusive_verdict_is_kept_if_the_training_split_is_too_small_for_a_retry(owner, tmp_path):
    overrides = text_task.AUDIT_OPTIONS | {"train_limit": 6}
    [attack] = run_audit(owner, tmp_path, "words-strip", overrides=overrides).attacks
    assert attack.outcome == "inconclusive" and attack.reason


def test_after_overwriting_only_the_thief_s_model_has_both_marks(full_audit):
    attack, baseline = full_audit.attacks["overwrite"], full_audit.result.baseline
    verdicts = (attack, attack.dispute.on_thief_model, baseline, attack.dispute.on_owner_model)
    assert [verdict.outcome == "detected" for verdict in verdicts] == [True, True, True, False]
    assert "carries both marks" in (full_audit.directory / "report.html").read_text()


def test_embedding_a_second_mark_changes_the_weights_and_writes_no_file(tmp_path, monkeypatch):
    shorten_training(monkeypatch)
    directory, key = tiny_models.save_model("bert", tmp_path), sslwm.Key("Thief", bytes(32))
    paths = sorted(tmp_path.rglob("*"))
    marked = runner.embed_unchecked(directory, ModelOptions(), tiny_models.make_texts(), key)
    original = text_task.load_encoder(directory)
    assert not all(map(torch.equal, marked.parameters(), original.parameters(), strict=True))
    assert sorted(tmp_path.rglob("*")) == paths and not (key.path and key.path.exists())


def test_the_report_plots_every_attack_and_escapes_licensee_names(full_audit):
    html = (full_audit.directory / "report.html").read_text()
    assert html.count("<circle") == len(full_audit.attacks)
    assert f"cheapest removal found is <code>{full_audit.result.cheapest_removal}</code>" in html
    assert "<script>" not in html and "&lt;script&gt;" in html


def test_an_interrupted_audit_repeats_no_step_and_gets_the_same_results(
    full_audit, owner, tmp_path, monkeypatch
):
    names, evaluated_names, evaluate = ("int8", "weight-noise", "top-reset"), [], AttackEvaluator.evaluate

    def interrupt_once(evaluator, attack):
        evaluated_names.append(attack.name)
        if evaluated_names.count("top-reset") == 1 and attack.name == "top-reset":
            raise KeyboardInterrupt
        return evaluate(evaluator, attack)

    monkeypatch.setattr(AttackEvaluator, "evaluate", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_audit(owner, tmp_path, *names)
    monkeypatch.delattr(baselines, "train_downstream")
    result = run_audit(owner, tmp_path, *names)
    assert evaluated_names == [result.baseline.name, "int8", "top-reset", "top-reset", "weight-noise"]
    for attack in result.attacks:
        expected = full_audit.attacks[attack.name]
        assert (attack.accuracy, attack.p_value) == (expected.accuracy, expected.p_value)


def test_corrupt_and_foreign_checkpoints_are_retrained(full_audit, owner, tmp_path):
    run_audit(owner, tmp_path, "frozen", copy_path=owner.second_copy)
    shutil.rmtree(tmp_path / "models")
    shutil.copytree(full_audit.directory / "models", tmp_path / "models")
    run_audit(owner, tmp_path, "int8", copy_path=owner.second_copy)
    for path in (tmp_path / "models").iterdir():
        path.write_bytes(b"corrupt")
    attacks = run_audit(owner, tmp_path, "fp16", copy_path=owner.second_copy).attacks
    assert [[copy.licensee for copy in attack.copies] for attack in attacks] == [["Bob"]] * 3


def test_skipped_attacks_run_once_their_model_is_given(owner, tmp_path):
    selection = Selection(attacks=["compare"], detectors=["lof-clean"])
    result = run_audit(owner, tmp_path, selection=selection)
    assert not result.attacks
    assert [step.name for step in result.skipped] == ["compare-original", "compare-copy", "detectors"]
    assert "--second-copy" in (tmp_path / "report.html").read_text()
    result = run_audit(owner, tmp_path, selection=selection, original=owner.original)
    assert [attack.name for attack in result.attacks] == ["compare-original"]
    assert [step.name for step in result.skipped] == ["compare-copy"]
    assert [(detector.name, len(detector.readings)) for detector in result.detectors] == [("lof-clean", 3)]
    assert run_audit(owner, tmp_path, selection=selection).detectors == result.detectors


def test_attacks_that_need_the_audit_extra_are_skipped_until_it_is_installed(owner, tmp_path, monkeypatch):
    names = ("lora", "int8", "int8-static", "fp16")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torchao.quantization.pt2e", None)
        result = run_audit(owner, tmp_path, *names)
    assert [attack.name for attack in result.attacks] == ["lora", "fp16"]
    assert [step.name for step in result.skipped if '".[audit]"' in step.reason] == ["int8", "int8-static"]
    result = run_audit(owner, tmp_path, *names)
    assert {attack.name for attack in result.attacks} == set(names) and not result.skipped


def test_a_skipped_detector_is_retried(owner, tmp_path, monkeypatch):
    def raise_offline(*_):
        raise Inapplicable("No network.")

    fields = {"selection": Selection(detectors=["lof-clean"]), "original": owner.original}
    with monkeypatch.context() as patch:
        patch.setattr("sslwm.audit.detectors.registry._run_detector", raise_offline)
        assert [result.outcome for result in run_audit(owner, tmp_path, **fields).detectors] == ["skipped"]
    assert [len(result.readings) for result in run_audit(owner, tmp_path, **fields).detectors] == [3]


def test_a_detector_for_the_other_modality_is_not_retried(owner, tmp_path, monkeypatch):
    fields = {"selection": Selection(detectors=["abs"]), "original": owner.original}
    first_results = run_audit(owner, tmp_path, **fields).detectors
    monkeypatch.delattr(runner, "run_detectors")
    assert run_audit(owner, tmp_path, **fields).detectors == first_results != []


def test_different_inputs_or_options_are_rejected_and_the_results_are_kept(full_audit, owner, tmp_path):
    stored_results = (full_audit.directory / "audit.json").read_bytes()
    for fields, message in [
        ({"copy_path": owner.second_copy}, "the copy is a different one"),
        ({"key": sslwm.Key("Acme", bytes(32))}, "the key is a different one"),
        ({"task_directory": text_task.write_task(tmp_path / "task", 241)}, "the task is a different one"),
        ({"original": text_task.write_original(tmp_path / "model", 1)}, "the original is a different one"),
        ({"overrides": text_task.AUDIT_OPTIONS | {"epochs": 1}}, "--epochs was 3 and is now 1"),
    ]:
        with pytest.raises(sslwm.SslwmError, match=message):
            run_audit(owner, full_audit.directory, "int8", **fields)
    assert (full_audit.directory / "audit.json").read_bytes() == stored_results


def test_two_networks_in_one_checkpoint_are_different_copies(owner, tmp_path):
    networks = {prefix: timm.create_model("test_resnet", num_classes=0) for prefix in ("student", "teacher")}
    torch.save(torch.nn.ModuleDict(networks).state_dict(), tmp_path / "checkpoint.pt")
    fields = {
        "copy_path": tmp_path / "checkpoint.pt",
        "task_directory": image_task.write_task(tmp_path / "task", 10),
        "overrides": {"input_size": 32, "learning_rate": [1e-3], "epochs": 1, "budget": 20},
    }
    run_audit(owner, tmp_path / "out", "flip", model_options=ModelOptions("test_resnet", "student"), **fields)
    with pytest.raises(sslwm.SslwmError, match="the copy is a different one"):
        run_audit(
            owner, tmp_path / "out", "flip", model_options=ModelOptions("test_resnet", "teacher"), **fields
        )


@pytest.mark.parametrize(("format_version", "release"), [(1, "0.3.0"), (2, "9.0.0")])
def test_another_release_s_audit_is_rejected_by_name_and_unchanged(
    full_audit, owner, tmp_path, format_version, release
):
    stored = json.loads((full_audit.directory / "audit.json").read_bytes())
    stored["version"], stored["settings"]["release"] = format_version, release
    (tmp_path / "audit.json").write_text(json.dumps(stored))
    with pytest.raises(sslwm.SslwmError, match=f"started by sslwm {release} .* a new directory"):
        run_audit(owner, tmp_path, "int8")
    assert json.loads((tmp_path / "audit.json").read_bytes()) == stored


def test_invalid_arguments_are_rejected_before_anything_is_written(owner, tmp_path):
    output_directory = tmp_path / "out"
    for fields, message in [
        ({"copy_path": tmp_path / "absent"}, "no model at"),
        ({"selection": Selection(attacks=["jpeg"])}, "no attack on text encoders named 'jpeg'"),
        ({"selection": Selection(detectors=["magic"])}, "no detector named 'magic'"),
        ({"overrides": {"epochs": 0}}, "--epochs cannot be 0"),
        ({"overrides": {"learning_rate": [float("nan")]}}, "--learning-rate cannot be nan"),
        ({"overrides": {"test_limit": 5}}, "at least 8 different test inputs"),
        ({"overrides": {"input_size": 64}}, "does not read images. Leave out --input-size"),
        ({"second_copy": owner.copy}, "the audited copy itself"),
        ({"original": owner.second_copy}, "is marked: the ledger records it as copy 1"),
        ({"original": tiny_models.save_model("bert", tmp_path / "text")}, "same architecture"),
        ({"student": tiny_models.save_model("timm resnet", tmp_path / "image")}, "reads image"),
    ]:
        with pytest.raises(sslwm.SslwmError, match=message):
            run_audit(owner, output_directory, **fields)
    assert not output_directory.exists()


def test_an_occupied_or_locked_output_directory_is_rejected(full_audit, owner):
    for directory, message in [
        (owner.copy / "audit", "inside a model's directory"),
        (owner.task, "is not an audit"),
    ]:
        with pytest.raises(sslwm.SslwmError, match=message):
            run_audit(owner, directory)
    with (
        FileLock(full_audit.directory / ".sslwm.lock"),
        pytest.raises(sslwm.SslwmError, match="Another audit"),
    ):
        run_audit(owner, full_audit.directory)


def test_the_command_prints_json_or_a_table(full_audit, owner, tmp_path):
    directory = shutil.copytree(full_audit.directory, tmp_path / "out")
    command = f"audit {owner.copy} --key {owner.key.path} --task {owner.task} --out {directory}".split()
    command += ["--learning-rate", "3e-3", "--epochs", "3", "--batch-size", "16", "--budget", "1000"]
    printed = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    assert printed == json.loads((directory / "audit.json").read_text())
    assert [
        (attack["name"], attack["accuracy_drop"], attack["p_value"]) for attack in printed["attacks"]
    ] == [(attack.name, attack.accuracy_drop, attack.p_value) for attack in full_audit.result.attacks]
    table = CliRunner().invoke(app, command).stdout
    assert f"Cheapest removal: {full_audit.result.cheapest_removal}" in table
    assert f"inconclusive: {full_audit.attacks['words-strip'].reason}" in table


def test_an_unmarked_model_is_not_reported_as_robust(owner, tmp_path, capsys):
    result = run_audit(owner, tmp_path, "int8", copy_path=owner.original)
    assert "ledger has no copy" in capsys.readouterr().err
    assert result.attacks[0].outcome != "detected"
    assert "No mark on the baseline" in (tmp_path / "report.html").read_text()


def test_learning_rates_are_added_until_accuracy_stops_rising(owner, tmp_path):
    overrides = text_task.AUDIT_OPTIONS | {"learning_rate": [3e-4, 1e-3], "epochs": 1, "budget": 100}
    attacks = run_audit(owner, tmp_path, "adamw", overrides=overrides).attacks
    assert [attack.name for attack in attacks[:3]] == ["adamw-3e-4", "adamw-1e-3", "adamw-3e-3"]
    *rising, last = (attack.accuracy for attack in attacks)
    assert rising == sorted(set(rising)) and last <= rising[-1]
    assert run_audit(owner, tmp_path, "adamw", overrides=overrides).attacks == attacks


def test_images_are_audited_at_the_requested_size(owner, tmp_path):
    result = run_audit(
        owner,
        tmp_path / "out",
        "size-50",
        copy_path=tiny_models.save_model("timm resnet", tmp_path),
        task_directory=image_task.write_task(tmp_path / "task", 10),
        overrides={"input_size": 80, "learning_rate": [1e-3], "epochs": 1, "budget": 20},
    )
    assert result.attacks[0].detail == "40 pixels"
    assert "at 80 pixels" in (tmp_path / "out" / "report.html").read_text()
