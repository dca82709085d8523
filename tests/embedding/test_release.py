"""What `embed` refuses to mark, what it ships, and what it leaves on disk."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

import sslwm
from sslwm import SslwmError
from sslwm.cli.app import app
from sslwm.embedding import pipeline
from sslwm.embedding.embed import embed_unchecked
from sslwm.embedding.output_directory import open_staging_directory
from sslwm.encoders.loading import ModelOptions
from sslwm.training.batching import encode_batched
from sslwm.training.runtime import Runtime
from tests.embedding.short_training import override_text_config, shorten_training
from tests.encoders import tiny_models

TEXTS = tiny_models.make_texts()
KILLED_WRITER = """
import os, pathlib, signal, sys
from sslwm.embedding.output_directory import open_staging_directory

with open_staging_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "model.safetensors").write_bytes(b"partial")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """These tests do not need a strong mark."""
    shorten_training(monkeypatch)
    override_text_config(monkeypatch, steps=2)
    return tiny_models.save_model("bert with a tied head", tmp_path)


def call_before(monkeypatch, owner, name, callback):
    function = getattr(owner, name)

    def wrapper(*arguments):
        callback()
        return function(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def test_a_recorded_copy_is_refused_in_any_form_before_an_index_is_reserved(model, saved_key, tmp_path):
    sslwm.embed(model, saved_key, TEXTS, "Beta")
    marked = sslwm.embed(model, saved_key, TEXTS, "Gamma", tmp_path / "copy")
    tokenizer = tiny_models.build_tokenizer()
    without_head = hf.BertModel.from_pretrained(marked.path)
    without_head.save_pretrained(tmp_path / "sharded", max_shard_size="1MB")
    tokenizer.save_pretrained(tmp_path / "sharded")
    for source, options in [
        (marked.path, {}),
        (tmp_path / "sharded", {}),
        (marked.model, {"preprocess": tokenizer}),
        *(
            (hf.BertModel.from_pretrained(marked.path, dtype=dtype), {"preprocess": tokenizer})
            for dtype in (torch.float16, torch.bfloat16)
        ),
    ]:
        with pytest.raises(SslwmError, match=r"already marked.*copy 1 \(licensee 'Gamma'\)"):
            sslwm.embed(source, saved_key, TEXTS, "Delta", **options)
    shutil.rmtree(saved_key.ledger.work_directory)
    with pytest.raises(SslwmError, match=r"already marked.*copy 1 "):
        sslwm.embed(marked.path, saved_key, TEXTS, "Delta")
    assert sslwm.embed(model, saved_key, TEXTS, "Delta").index == 2


def test_a_fidelity_report_is_never_overwritten(model, saved_key, monkeypatch):
    existing_report = saved_key.ledger.work_directory / "copy-0.json"
    call_before(monkeypatch, pipeline, "run_release_check", lambda: existing_report.write_text("synced"))
    marked = sslwm.embed(model, saved_key, TEXTS, "Beta")
    assert existing_report.read_text() == "synced"
    assert type(marked.report).model_validate_json(marked.report_path.read_text()) == marked.report


def test_an_output_directory_created_during_the_run_is_not_replaced(model, saved_key, tmp_path, monkeypatch):
    call_before(monkeypatch, pipeline, "run_release_check", (tmp_path / "out").mkdir)
    with pytest.raises(SslwmError, match="already exists"):
        sslwm.embed(model, saved_key, TEXTS, out=tmp_path / "out")
    assert not any((tmp_path / "out").iterdir()) and not any(tmp_path.glob(".*"))


def test_no_staging_directory_exists_during_training(model, saved_key, tmp_path, monkeypatch):
    listings = []
    call_before(
        monkeypatch, pipeline.SharedStateFitter, "train", lambda: listings.append(list(tmp_path.glob(".*")))
    )
    sslwm.embed(model, saved_key, TEXTS, out=tmp_path / "out")
    assert listings == [[]]


def test_the_next_run_deletes_only_the_staging_directory_of_a_killed_run(model, saved_key, tmp_path):
    result = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "killed"], timeout=120)
    assert result.returncode == -signal.SIGKILL
    [abandoned] = tmp_path.glob(".unfinished-*")
    (unrelated := tmp_path / ".unfinished-notes").mkdir()
    with open_staging_directory(tmp_path / "concurrent") as active:
        sslwm.embed(model, saved_key, TEXTS, out=tmp_path / "out")
        assert active.exists() and not abandoned.exists()
    assert list(tmp_path.glob(".*")) == [unrelated]


def test_include_ships_further_files(model, saved_key, tmp_path):
    for name in ("labels.csv", "notes.md", "private.csv"):
        (model / name).write_text("content")
    marked = sslwm.embed(model, saved_key, TEXTS, out=tmp_path / "api", include="labels.csv")
    assert marked.report.left_out == ["notes.md", "private.csv"]
    (data := tmp_path / "shadow.txt").write_text("\n".join(TEXTS))
    command = ["embed", model, "--key", saved_key.path, "--data", data, "--out", tmp_path / "cli"]
    result = CliRunner().invoke(app, [*map(str, command), "--include", "labels.csv", "--include", "*.md"])
    assert result.exit_code == 0, result.output
    assert {path.name for path in model.iterdir()} - {path.name for path in (tmp_path / "cli").iterdir()} == {
        "private.csv"
    }


@torch.no_grad()
def test_embed_unchecked_marks_a_model_with_an_unsaved_key(tmp_path):
    key = sslwm.Key("Thief", bytes(32))
    encoder = embed_unchecked(tiny_models.save_model("wide bert", tmp_path), ModelOptions(), TEXTS, key)

    def suspect(texts):
        return encode_batched(encoder, texts, Runtime())["mean"]

    samples = tiny_models.make_texts(40, seed=1)
    assert sslwm.verify(suspect, key, samples, budget=400, seed=0).outcome == "detected"
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
