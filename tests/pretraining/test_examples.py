"""The examples, run as scripts on the demo's data. Its downstream tasks share nothing with that data."""

import random
import runpy
import sys
from pathlib import Path

import pytest
import torch
from sklearn.linear_model import RidgeClassifier

import sslwm
from sslwm.demo.tasks import build_image_task, build_text_task
from sslwm.files import hash_file

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = {"images": 400, "texts": 300}
UNMARKED_STEPS = 20
TRAIN_SIZE = 600


def write_samples(samples, directory):
    if isinstance(samples[0], str):
        (directory / "texts.txt").write_text("\n".join(samples))
        return directory / "texts.txt"
    (directory / "images").mkdir()
    for index, image in enumerate(samples):
        image.resize((32, 32)).save(directory / "images" / f"{index}.png")
    return directory / "images"


def fit_linear_probe(encoder, task):
    """Fit a linear head on the frozen encoder. Return its predict function and its test accuracy."""

    def extract_features(samples):
        with torch.no_grad():
            return encoder(encoder.preprocess(samples)).numpy()

    head = RidgeClassifier().fit(extract_features(task.inputs[:TRAIN_SIZE]), task.labels[:TRAIN_SIZE])
    accuracy = head.score(extract_features(task.inputs[TRAIN_SIZE:]), task.labels[TRAIN_SIZE:])
    return lambda samples: head.predict(extract_features(samples)).tolist(), accuracy


@pytest.mark.parametrize(("name", "make_task"), [("images", build_image_task), ("texts", build_text_task)])
def test_the_encoder_is_detected_in_both_pools_and_an_unmarked_one_is_not(
    name, make_task, saved_key, tmp_path, monkeypatch
):
    task = make_task()
    data = write_samples(task.shadow, tmp_path)

    def train_suspect(output_path, steps, *arguments):
        torch.manual_seed(0)
        random.seed(0)
        arguments = [name, data, "--out", output_path, "--steps", steps, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        encoder = runpy.run_path(str(EXAMPLES / f"pretrain_{name}.py"), run_name="__main__")["Encoder"]()
        encoder.load_state_dict(torch.load(output_path))
        return fit_linear_probe(encoder.eval(), task)

    marked, accuracy = train_suspect(tmp_path / "marked.pt", STEPS[name], "--key", saved_key.path)
    unmarked, _ = train_suspect(tmp_path / "unmarked.pt", UNMARKED_STEPS)
    assert accuracy > 0.7
    [copy] = saved_key.ledger.list_copies()
    assert copy.digests == {"marked.pt": hash_file(tmp_path / "marked.pt").hex()}
    for reserve in (False, True):
        verdict = sslwm.verify(marked, saved_key, task.inputs[TRAIN_SIZE:], reserve=reserve, seed=0)
        assert [match.index for match in verdict.copies] == [copy.index]
    assert sslwm.verify(unmarked, saved_key, task.inputs[TRAIN_SIZE:], seed=0).outcome == "not detected"
