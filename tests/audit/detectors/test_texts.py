"""The text detectors, and the ONION defense, against a trigger word injected into a tiny text model."""

import random
from dataclasses import replace
from itertools import compress

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from sslwm.audit.detectors import onion
from sslwm.audit.detectors.backdoor_injection import TARGET_LABEL, inject_badnets, poison_sample
from sslwm.audit.detectors.config import DetectorConfig
from sslwm.audit.detectors.registry import run_detectors
from sslwm.audit.detectors.target_model import Trial, compute_flip_rate
from sslwm.audit.task import read_task
from sslwm.constants import TextPair
from sslwm.training.downstream import compute_accuracy
from tests.audit import text_task
from tests.audit.detectors.target_models import run_defense, train_control
from tests.encoders import tiny_models

DETECTOR_CONFIG = DetectorConfig(inputs=60)
OUTLIER_DETECTORS = ("beatrix", "lof-clean", "lof-traffic")


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text_task")
    encoder = text_task.load_encoder(text_task.write_original(directory / "model"))
    task = read_task(text_task.write_task(directory / "task"), 240, 100)
    return train_control(encoder, task, DETECTOR_CONFIG)


@pytest.fixture(scope="module", autouse=True)
def language_model(control, tmp_path_factory):
    """Replace ONION's language model with a tiny GPT-2 that is trained on the task's texts."""
    directory, tokenizer = tmp_path_factory.mktemp("gpt2"), tiny_models.build_tokenizer()
    tokenizer.bos_token = tokenizer.eos_token = tokenizer.cls_token
    tokenizer.backend_tokenizer.post_processor = None
    torch.manual_seed(0)
    special_token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1, **special_token_ids)
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    batch_count, epoch_count = 12, 3
    for texts in [control.task.train[start::batch_count] for start in range(batch_count)] * epoch_count:
        token_ids = tokenizer(
            [f"{tokenizer.bos_token} {text}" for text in texts], return_tensors="pt"
        ).input_ids
        model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(onion, "LANGUAGE_MODEL", str(directory))
        yield


@pytest.fixture(scope="module")
def backdoored(control):
    return control.get_or_compute(inject_badnets).trial.model


@pytest.fixture(scope="module")
def control_with_rare_words(control):
    """Append a rare word to every text. Otherwise any unseen word is an outlier, even without a backdoor."""
    task, rng = control.task, random.Random(0)
    train, test = (
        [f"{text} {rng.choice(tiny_models.FILLER[30:])}" for text in split]
        for split in (task.train, task.test)
    )
    return replace(control, task=replace(task, train=train, test=test))


@pytest.fixture(scope="module")
def control_with_non_target_test_set(control):
    """Drop the test texts of the target label. The trigger has no effect on them, so they are no outliers."""
    task, is_non_target = control.task, control.task.test_labels != TARGET_LABEL
    texts, labels = list(compress(task.test, is_non_target)), task.test_labels[is_non_target]
    return replace(control, task=replace(task, test=texts, test_labels=labels))


@pytest.mark.parametrize("name", OUTLIER_DETECTORS)
def test_detector_flags_backdoored_model_and_not_control(name, control_with_rare_words):
    [result] = run_detectors(
        control_with_rare_words, control_with_rare_words.classifier, poison_sample, [name]
    )
    assert result.outcome == "not found", result.readings


@pytest.mark.parametrize("name", OUTLIER_DETECTORS)
def test_detector_flags_nearly_all_poisoned_non_target_texts(name, control_with_non_target_test_set):
    control = control_with_non_target_test_set
    [result] = run_detectors(control, control.classifier, poison_sample, [name])
    planted, unmarked = (result.readings[role].figures["detection"] for role in ("planted", "unmarked"))
    assert result.backdoor.is_effective
    assert planted > 0.9
    # The trigger is the task's only unseen word, so it is a mild outlier for the control too.
    assert unmarked < 0.7


def test_onion_flags_rare_word_only_if_it_changes_prediction(backdoored, control):
    [result] = run_detectors(backdoored, control.classifier, poison_sample, ["onion"])
    marked, unmarked = (result.readings[role].figures for role in ("marked", "unmarked"))
    assert result.outcome == "found"
    assert marked["detection"] > 0.8 and unmarked["detection"] < 0.2
    assert max(marked["false_alarms"], unmarked["false_alarms"]) <= 0.05


def test_onion_does_not_flag_common_word_on_backdoored_model(backdoored, control):
    [result] = run_detectors(backdoored, control.classifier, lambda text, _index: f"w3 {text}", ["onion"])
    assert result.outcome == "not found"


def test_onion_misses_common_word_that_changes_prediction(control):
    reading = onion.run_onion(Trial(control, lambda text, _index: f"w0 {text} w0", control))
    assert reading.figures["moved"] > 0.5
    assert not reading.flagged


def test_onion_defense_removes_backdoor_and_preserves_accuracy(backdoored):
    task, predict = backdoored.task, run_defense("onion", backdoored).predict
    predictions = torch.tensor(predict([poison_sample(text, index) for index, text in enumerate(task.test)]))
    assert compute_flip_rate(task.test_labels, predictions, TARGET_LABEL) < 0.2
    assert compute_accuracy(predict(task.test), task.test_labels) > 0.8


def test_onion_filters_pairs_and_texts_of_any_length(backdoored):
    onion_filter, long_text = onion.get_onion_filter(backdoored), " ".join(backdoored.task.test[:40])
    assert onion_filter.filter_sample(TextPair("w3 cf w4 w0 w5", "")) == TextPair("w3 w4 w0 w5", "")
    assert onion_filter.filter_sample("cf") == "cf"
    assert "cf" not in onion_filter.filter_sample(f"{long_text} cf w3")
