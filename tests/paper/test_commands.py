from dataclasses import replace

import pytest
from PIL import Image

from sslwm.audit.detectors.config import DetectorConfig
from sslwm.paper.experiment import Experiment
from sslwm.paper.experiments.effectiveness import is_significantly_higher
from sslwm.paper.scales import DETECTOR_CONFIGS, EXPERIMENT_CONFIGS
from tests.paper.short_training import make_short_config


@pytest.fixture
def run_command(make_experiment, invoke_command, monkeypatch):
    """Return a function that runs a command with a short config and returns its JSON report."""

    def run(command, *options, method="simclr"):
        config = make_experiment(method, batch_size=16).config
        if method == "simclr":
            # MoCo's backbone at a high learning rate collapses the labels in few steps.
            moco_config = make_short_config("moco", steps=60, batch_size=8)
            watermarking = replace(
                moco_config.watermarking, steps=120, learning_rate=6e-3, watermark_weight=30
            )
            config = replace(config, method=moco_config.method, watermarking=watermarking)
            monkeypatch.setitem(EXPERIMENT_CONFIGS["cpu"], method, config)
        return invoke_command(command, *options, method=method)

    return run


def test_effectiveness_detects_watermark_on_held_out_tasks_and_caches_results(run_command, monkeypatch):
    report = run_command("effectiveness")
    for row in report["rows"]:
        assert row["task"] not in row["shadow_domains"]
        assert row["marked"]["mad_index"] > 3
        assert row["marked"]["collapse"] >= 0.9 > row["clean"]["collapse"]
        assert row["succeeds"]
        assert row["marked"]["accuracy"] > 0.85
    assert len(report["rows"]) == len(report["all_layers"]) == 2
    monkeypatch.delattr(Experiment, "train_classifier")
    assert run_command("effectiveness") == report


def test_effectiveness_supports_text_pairs_and_fails_an_undertrained_watermark(run_command):
    rows = run_command("effectiveness", method="bert")["rows"]
    assert [(row["task"], row["succeeds"]) for row in rows] == [("snli", False), ("sst2", False)]


def test_accuracy_significance_depends_on_sample_count():
    assert is_significantly_higher(0.72, 0.68, sample_count=2000)
    assert not is_significantly_higher(0.72, 0.68, sample_count=200)


def test_tsne_separates_stamped_inputs(run_command, output_directory):
    for row in run_command("tsne")["rows"]:
        assert row["marked"]["apart"] > 0.9
    assert Image.open(output_directory / "tsne-simclr-cpu.png").width > 500


def test_shadow_ablation_excludes_the_task_under_test(run_command):
    rows = [(row["task"], row["shadow_domains"]) for row in run_command("shadow")["rows"]]
    assert [row for row in rows if len(row[1]) == 1] == [("cifar10", ["gtsrb"]), ("gtsrb", ["cifar10"])]


def test_lineup_has_no_false_positive_on_unmarked_models(run_command):
    for row in run_command("accusations", "--owners", "1")["rows"]:
        assert (row["lineup_accusations"], len(row["mad_indices"]), len(row["p_values"])) == (0, 1, 1)


def test_robustness_reports_every_attack(run_command):
    row = run_command("robustness")["rows"][0]
    assert [len(curve) for curve in row["fine_tuning"].values()] == [2, 2]
    assert len(row["pruning"]) == 9
    assert row["pruning"][-1]["marked"]["accuracy"] < row["baseline"]["marked"]["accuracy"]


def test_stealth_runs_every_image_detector_with_controls(run_command, monkeypatch):
    config = DetectorConfig(steps=4, batch=2, neurons=2, starts=1, inputs=60, shadow_models=6)
    monkeypatch.setitem(DETECTOR_CONFIGS, "cpu", config)
    report = run_command("stealth")
    readings = {result["name"]: result["readings"] for result in report["detectors"]}
    assert readings["neural-cleanse"].keys() == {"marked", "unmarked", "planted"}
    assert {"abs", "mntd", "beatrix", "februus", "lof-traffic", "decree"} <= readings.keys()
    assert report["removals"][0]["marked"]["collapse"] >= 0.9
