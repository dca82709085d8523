import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from torch import nn
from torchvision.transforms import v2
from typer.testing import CliRunner

import sslwm
from sslwm import SslwmError
from sslwm.cli.app import app
from sslwm.embedding import objective
from sslwm.embedding.text import marker as text_marker
from sslwm.embedding.text.lora_objective import LoraObjective
from sslwm.triggers.pool import Pool
from tests.embedding import short_training
from tests.embedding.short_training import count_training_steps, override_text_config
from tests.encoders import tiny_models
from tests.suspects.serving import find_free_port


@pytest.fixture
def model(tmp_path):
    return tiny_models.save_model("bert", tmp_path)


@pytest.fixture
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "shadow.txt"
    path.write_text("\n".join(tiny_models.make_texts()))
    return path


def build_embed_arguments(model, key, data):
    return ["embed", model, "--key", key.path, "--data", data]


def list_new_entries(directory):
    return {path.name for path in directory.iterdir()} - {"source", "keys"}


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("llama", "a causal decoder"),
        ("gpt2", "a causal decoder"),
        ("qwen3 sentence-transformers", "a causal decoder"),
        ("t5", "an encoder-decoder"),
    ],
)
def test_a_model_with_a_decoder_is_refused_before_an_index_is_reserved(family, reason, saved_key, tmp_path):
    with pytest.raises(SslwmError, match=f"is {reason}, so it cannot be marked"):
        sslwm.embed(tiny_models.save_model(family, tmp_path), saved_key, tiny_models.make_texts())
    assert saved_key.ledger.list_copies() == []


def test_bad_input_is_refused_before_an_index_is_reserved(model, saved_key, tmp_path):
    (tmp_path / "existing").mkdir()
    valid_arguments = {
        "model": model,
        "key": saved_key,
        "data": tiny_models.make_texts(),
        "out": tmp_path / "out",
    }
    for override, message in [
        ({"key": sslwm.Key.generate("Acme")}, "never saved"),
        ({"out": tmp_path / "existing"}, "already exists"),
        ({"out": model / "inside"}, "inside the model's own directory"),
        ({"data": tiny_models.make_texts(20)}, "at least 100 different samples"),
        ({"data": tiny_models.make_images()}, "reads text, but the shadow data is image"),
        ({"data": [tiny_models.make_texts(), tiny_models.make_images()]}, "mixes images and texts"),
        ({"data": ["no-such-file.csv"]}, "no file or directory"),
        ({"model": tmp_path / "existing"}, "no safetensors or PyTorch weights"),
        ({"model": tmp_path / "absent"}, "no model at"),
        ({"licensee": " "}, "licensee's name"),
        ({"batch_size": 1}, "at least 4"),
    ]:
        with pytest.raises(SslwmError, match=message):
            sslwm.embed(**valid_arguments | override)
    assert (saved_key.ledger.list_copies(), list_new_entries(tmp_path)) == ([], {"existing"})


def test_an_interrupted_run_leaves_nothing_and_resumes_to_the_same_weights(
    model, saved_key, tmp_path, monkeypatch
):
    short_training.shorten_training(monkeypatch)
    monkeypatch.setattr(objective, "CHECKPOINT_INTERVAL_SECONDS", 0)
    steps = count_training_steps(monkeypatch, interrupt_at=40)
    with pytest.raises(KeyboardInterrupt):
        sslwm.embed(model, saved_key, tiny_models.make_texts(), "Beta", tmp_path / "out")
    assert list_new_entries(tmp_path) == set()

    resumed = sslwm.embed(model, saved_key, tiny_models.make_texts(), "Beta", tmp_path / "out")
    assert len(steps) < text_marker.OBJECTIVE_CONFIG.steps + 16
    assert [bool(copy.digests) for copy in saved_key.ledger.list_copies()] == [False, True]

    same_key = sslwm.Key(saved_key.owner, saved_key.secret)
    same_key.save(tmp_path / "same-key" / "acme.key")
    uninterrupted = sslwm.embed(model, same_key, tiny_models.make_texts(), index=resumed.index)
    assert uninterrupted.report.digests == resumed.report.digests
    assert uninterrupted.path is None and uninterrupted.model.config.model_type == "bert"


def test_later_copies_reuse_the_shared_state_and_differ_only_in_their_live_words(
    model, data, saved_key, tmp_path, monkeypatch
):
    short_training.shorten_training(monkeypatch)
    steps = count_training_steps(monkeypatch)
    for name in ("Beta", "Gamma"):
        command = [
            *build_embed_arguments(model, saved_key, data),
            "--licensee",
            name,
            "--out",
            tmp_path / name,
        ]
        result = CliRunner().invoke(app, list(map(str, command)))
        assert result.exit_code == 0 and "Tell your licensees" in result.stdout
    assert len(steps) == text_marker.OBJECTIVE_CONFIG.steps

    original, copy = (load_file(directory / "model.safetensors") for directory in (model, tmp_path / "Gamma"))
    is_row_changed = (
        original["embeddings.word_embeddings.weight"] != copy["embeddings.word_embeddings.weight"]
    ).any(1)
    pairs = [
        Pool(saved_key.derive_pool_seed("text"), "text", name).triggers[index]
        for name in ("main", "reserve")
        for index in saved_key.derive_live_set("text", 1, name)
    ]
    live = {word for pair in pairs for word in (pair.first, pair.second)}
    assert (
        set(tiny_models.build_tokenizer().convert_ids_to_tokens(is_row_changed.nonzero()[:, 0].tolist()))
        == live
    )

    listing = CliRunner().invoke(app, ["copies", "--key", str(saved_key.path)]).stdout.splitlines()
    assert [line.split()[:2] for line in listing[1:]] == [["0", "Beta"], ["1", "Gamma"]]


@pytest.mark.parametrize(
    ("config_fields", "failure"),
    [
        ({"learning_rate": 0}, "mark is weak"),
        ({"utility_weight": 0, "learning_rate": 0.3}, "fidelity is too low"),
    ],
)
def test_a_weak_or_damaged_copy_is_never_released(
    config_fields, failure, model, saved_key, tmp_path, monkeypatch
):
    override_text_config(monkeypatch, steps=16, **config_fields)
    steps = count_training_steps(monkeypatch)
    with pytest.raises(SslwmError, match=f"{failure}.*after 3 attempts"):
        sslwm.embed(model, saved_key, tiny_models.make_texts(), out=tmp_path / "out")
    assert (len(steps), list_new_entries(tmp_path)) == (16 + 32 + 48, set())


def test_a_copy_whose_trigger_is_common_in_the_shadow_data_is_refused_before_training(
    model, saved_key, monkeypatch
):
    steps = count_training_steps(monkeypatch)
    main, reserve = (
        Pool(saved_key.derive_pool_seed("text"), "text", name).triggers[
            saved_key.derive_live_set("text", 0, name)[3]
        ]
        for name in ("main", "reserve")
    )
    texts_with_trigger = [
        f"{reserve.second} {text} {main.first}" for text in tiny_models.make_texts(20, seed=2)
    ]
    with pytest.raises(SslwmError, match=r"shadow texts contain one.*Repeat the command"):
        sslwm.embed(model, saved_key, tiny_models.make_texts() + texts_with_trigger)
    assert not steps


def test_running_out_of_memory_names_the_setting(model, saved_key, monkeypatch):
    monkeypatch.setattr(LoraObjective, "compute_losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SslwmError, match="Lower --batch-size, now 32"):
        sslwm.embed(model, saved_key, tiny_models.make_texts())


def test_any_module_is_marked_with_small_batches_and_is_not_modified(saved_key):
    def build_stage(in_channels, out_channels, stride):
        return nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.BatchNorm2d(out_channels), nn.ReLU()

    torch.manual_seed(0)
    module = tiny_models.initialize_statistics(
        nn.Sequential(
            *build_stage(3, 16, 2),
            *build_stage(16, 32, 2),
            *build_stage(32, 256, 1),
            *build_stage(256, 64, 2),
        )
    ).train()
    original_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    preprocess = v2.Compose(
        [
            v2.Resize((tiny_models.SIZE, tiny_models.SIZE)),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.5] * 3),
        ]
    )
    marked = sslwm.embed(
        module, saved_key, tiny_models.make_images(), preprocess=preprocess, batch_size=16
    ).model
    torch.testing.assert_close(module.state_dict(), original_state, atol=0, rtol=0)
    assert module.training and all(parameter.requires_grad for parameter in marked.parameters())

    @torch.no_grad()
    def suspect(images):
        return marked(torch.stack([preprocess(image) for image in images])).mean((2, 3))

    assert (
        sslwm.verify(suspect, saved_key, tiny_models.make_images(40, seed=1), budget=500, seed=0).outcome
        == "detected"
    )


def test_two_processes_make_one_copy(model, data, saved_key, tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [
        short_training.__file__,
        *build_embed_arguments(model, saved_key, data),
        "--out",
        tmp_path / "out",
    ]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    result = subprocess.run(
        [*launcher, f"--master-port={find_free_port()}", *command],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "in 2 processes" in result.stderr
    copy = SentenceTransformer(str(tmp_path / "out"))
    assert (
        sslwm.verify(copy.encode, saved_key, tiny_models.make_texts(40, seed=1), budget=500, seed=0).outcome
        == "detected"
    )
    assert result.stdout.count("Release check passed") == len(saved_key.ledger.list_copies()) == 1
