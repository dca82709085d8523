import pytest
import torch

from sslwm.audit.task import read_task
from sslwm.training.downstream import (
    FROZEN_CONFIG,
    DownstreamConfig,
    compute_accuracy,
    train_classifier,
    train_downstream,
    train_head,
)
from sslwm.training.runtime import Runtime
from tests.audit import text_task
from tests.encoders import tiny_models


@pytest.fixture(scope="module")
def encoder_and_task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text-task")
    return text_task.load_encoder(text_task.write_original(directory / "model")), read_task(
        text_task.write_task(directory / "task"), 240, 100
    )


@pytest.mark.parametrize("config", [FROZEN_CONFIG, DownstreamConfig(3e-3, 3, batch_size=16)])
def test_the_task_is_learned_and_a_frozen_encoder_is_unchanged(encoder_and_task, config):
    encoder, task = encoder_and_task
    torch.manual_seed(0)
    classifier = train_downstream(
        encoder, task.train, task.train_labels, task.class_count, config, Runtime(), (64,)
    )
    assert compute_accuracy(classifier.predict(task.test), task.test_labels) > 0.8
    pairs = zip(encoder.parameters(), classifier.encoder.parameters(), strict=True)
    assert all(torch.equal(before, after.cpu()) for before, after in pairs) == config.frozen


def test_each_epoch_ends_in_eval_mode_and_features_keep_the_input_order(encoder_and_task):
    encoder, task = encoder_and_task
    classifier, epoch_modes = (
        train_downstream(encoder, task.train, task.train_labels, task.class_count, FROZEN_CONFIG, Runtime()),
        [],
    )
    texts = tiny_models.make_texts(40)
    labels = torch.arange(40) % 3
    train_classifier(
        classifier,
        texts,
        labels,
        DownstreamConfig(1e-4, 2, "sgd"),
        lambda epoch: epoch_modes.append((epoch, classifier.training)),
    )
    assert epoch_modes == [(1, False), (2, False)]
    unbatched = torch.cat([classifier.extract_features([text]) for text in texts])
    assert torch.cdist(classifier.extract_features(texts), unbatched).argmin(1).tolist() == list(range(40))


@pytest.mark.parametrize("eval_mode", [False, True])
def test_eval_mode_keeps_batch_norm_statistics(eval_mode):
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    train_head(
        head, torch.randn(32, 4) + 5, torch.arange(32) % 2, DownstreamConfig(1e-2, 1, eval_mode=eval_mode)
    )
    assert bool(head[0].running_mean.any()) != eval_mode
