import shutil
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from sslwm.errors import SslwmError
from sslwm.paper.experiment import create_experiment
from sslwm.paper.objectives.registry import OBJECTIVES
from sslwm.paper.training import train_objective
from sslwm.training.downstream import DownstreamConfig
from tests.paper.synthetic_datasets import make_image_rows


@pytest.mark.parametrize("method", ["moco", "bert"])
def test_resumed_run_equals_uninterrupted_run(method, make_experiment, monkeypatch):
    uninterrupted = make_experiment(method, output_name="uninterrupted", steps=4)
    domains = uninterrupted.config.shadow_domains[:2]
    expected = uninterrupted.load_marked_objective(domains).objective.state_dict()

    experiment = replace(make_experiment(method, steps=4), checkpoint_interval_seconds=0)
    experiment.load_clean_objective()
    objective_class, forward_count = OBJECTIVES[method], 0
    original_forward = objective_class.forward

    def interrupt_third_forward(*arguments):
        nonlocal forward_count
        forward_count += 1
        output = original_forward(*arguments)
        if forward_count == 3:
            raise KeyboardInterrupt
        return output

    monkeypatch.setattr(objective_class, "forward", interrupt_third_forward)
    with pytest.raises(KeyboardInterrupt):
        experiment.load_marked_objective(domains)
    resumed = experiment.load_marked_objective(domains).objective
    torch.testing.assert_close(resumed.state_dict(), expected, rtol=0, atol=0)
    # Only the interrupted step is repeated.
    assert forward_count == 5


def test_cache_is_reused_only_for_equal_config_and_data(
    make_experiment, data_directory, tmp_path, monkeypatch
):
    experiment, train_spy = make_experiment("simclr"), Mock(wraps=train_objective)
    monkeypatch.setattr("sslwm.paper.experiment.train_objective", train_spy)

    def count_training_runs(experiment):
        train_spy.reset_mock()
        experiment.load_marked_encoder("cifar10")
        return train_spy.call_count

    assert [count_training_runs(experiment), count_training_runs(experiment)] == [2, 0]
    next((tmp_path / "results/work").glob("simclr-marked*")).write_bytes(b"corrupt")
    assert count_training_runs(experiment) == 1
    config = experiment.config
    changed_config = replace(config, watermarking=replace(config.watermarking, watermark_weight=0.1))
    assert count_training_runs(replace(experiment, config=changed_config)) == 1
    changed_data = shutil.copytree(data_directory, tmp_path / "changed")
    pq.write_table(pa.Table.from_pylist(make_image_rows(50, 99)), changed_data / "cifar10/train.parquet")
    assert count_training_runs(create_experiment("simclr", "cpu", changed_data, tmp_path / "results")) == 2


def test_shadow_data_is_split_among_the_other_domains(make_experiment):
    experiment = make_experiment("clip")
    examples = experiment.datasets.sample_shadow_data(experiment.get_shadow_domains("gtsrb"))
    # A synthetic caption ends with its dataset's name and its label.
    counts = Counter(example.caption.split()[-2] for example in examples)
    assert counts == {"imagenet_sample": 20, "cifar10": 35, "tiny_imagenet": 35}


@pytest.mark.parametrize(("method", "class_count"), [("simclr", 2), ("moco", 20)])
def test_tiny_imagenet_class_stride_selects_classes(method, class_count, make_experiment):
    task = make_experiment(method).datasets.load_task("tiny_imagenet")
    assert task.test_labels.bincount().tolist() == [4] * class_count


def test_auxiliary_rate_multiplier_does_not_apply_to_the_encoder(make_experiment):
    experiment = make_experiment("byol", steps=1)
    phase = experiment.config.method.pretraining
    initial, trained = experiment.build_objective(), experiment.load_clean_objective().objective
    expected_rates = {
        "encoder": phase.learning_rate,
        "predictor": phase.learning_rate * phase.auxiliary_rate_multiplier,
    }
    # The magnitude of Adam's first update equals the learning rate.
    for name, expected_rate in expected_rates.items():
        before, after = (next(objective.get_submodule(name).parameters()) for objective in (initial, trained))
        assert (after - before).abs().max().item() == pytest.approx(expected_rate, rel=0.01)


def test_linear_probe_first_keeps_the_fitted_head_and_batch_norm_statistics(make_experiment):
    experiment = make_experiment("simclr")
    experiment = replace(experiment, config=replace(experiment.config, linear_probe_first=True))
    frozen, fine_tuned = (
        experiment.train_classifier(experiment.load_clean_encoder(), "gtsrb", downstream)
        for downstream in (None, DownstreamConfig(learning_rate=1e-5, epochs=1))
    )
    torch.testing.assert_close(list(fine_tuned.buffers()), list(frozen.buffers()))
    torch.testing.assert_close(fine_tuned.head.state_dict(), frozen.head.state_dict(), rtol=0, atol=1e-3)
    assert not torch.equal(next(fine_tuned.encoder.parameters()), next(frozen.encoder.parameters()))


def test_missing_data_is_rejected_before_any_output_is_written(tmp_path):
    with pytest.raises(SslwmError, match=r"lacks wikitext/train\.parquet.*paper download"):
        create_experiment("bert", "cpu", tmp_path, tmp_path / "results")
    assert not (tmp_path / "results").exists()
