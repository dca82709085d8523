"""How weight files are rewritten: their layout is kept, and unmarked or private entries are removed."""

import argparse
import json
import os

import pytest
import timm
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sslwm import SslwmError
from tests.encoders import tiny_models
from tests.encoders.helpers import SECRET, list_files, write_copy


def test_shards_keep_their_index(tmp_path):
    source = tiny_models.save_model("bert", tmp_path, max_shard_size="300KB")
    assert write_copy(source, tmp_path / "out") == set()
    assert list_files(tmp_path / "out") == list_files(source) > {"model.safetensors.index.json"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtypes_and_legacy_names_are_kept(dtype, tmp_path):
    source = tiny_models.save_model("bert", tmp_path)
    stored = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor.to(dtype)
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    write_copy(source, tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert {name: tensor.dtype for name, tensor in written.items()} == dict.fromkeys(stored, dtype)


def test_pickled_weights_stay_pickled(tmp_path):
    source = tiny_models.save_model("bert", tmp_path)
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    expected = list_files(source)
    torch.save(range(3), source / "training_args.bin")
    assert write_copy(source, tmp_path / "out") == {"training_args.bin"}
    assert list_files(tmp_path / "out") == expected


def test_pickled_shards_keep_a_tied_head_tied(tmp_path):
    source = tiny_models.save_model("bert with a tied head", tmp_path)
    weights = transformers.BertForMaskedLM.from_pretrained(source).state_dict()
    weight_map = {name: f"pytorch_model-{name.partition('.')[0]}.bin" for name in weights}
    for shard in set(weight_map.values()):
        torch.save({name: weights[name] for name in weights if weight_map[name] == shard}, source / shard)
    (source / "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    (source / "model.safetensors").unlink()
    assert write_copy(source, tmp_path / "out") == set()
    assert torch.equal(
        torch.load(tmp_path / "out" / "pytorch_model-bert.bin")["bert.embeddings.word_embeddings.weight"],
        torch.load(tmp_path / "out" / "pytorch_model-cls.bin")["cls.predictions.decoder.weight"],
    )


def test_symlinks_become_regular_files(tmp_path):
    source = tiny_models.save_model("bert", tmp_path)
    (source / "config.json").rename(tmp_path / "blob")
    (source / "config.json").symlink_to(tmp_path / "blob")
    write_copy(source, tmp_path / "out")
    assert not (tmp_path / "out" / "config.json").is_symlink()
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


def test_only_the_metadata_that_loaders_use_is_kept(tmp_path, saved_key):
    path = tiny_models.save_model("bert", tmp_path) / "model.safetensors"
    expected = {"format": "pt", "decoder.weight": "embeddings.word_embeddings.weight"}
    save_file(load_file(path), path, expected | {"notes": saved_key.path.read_text()})
    assert write_copy(path.parent, tmp_path / "out") == {"model.safetensors:__metadata__.notes"}
    with safe_open(tmp_path / "out" / path.name, "pt") as written:
        assert written.metadata() == expected


def make_state_dict(prefix=""):
    return {prefix + name: tensor for name, tensor in timm.create_model("test_resnet").state_dict().items()}


def rewrite_checkpoint(checkpoint, directory):
    """Return the checkpoint as a licensee receives it, and the entries that were reported as excluded."""
    torch.save(checkpoint, directory / "last.ckpt")
    excluded = write_copy(directory / "last.ckpt", directory / "out", architecture="test_resnet")
    return torch.load(directory / "out" / "last.ckpt", weights_only=False), excluded


@pytest.mark.parametrize(
    ("make_checkpoint", "expected_key", "prefix"),
    [
        (make_state_dict, None, ""),
        (
            lambda: {
                "state_dict": make_state_dict("module.encoder_q.") | make_state_dict("module.encoder_k.")
            },
            "state_dict",
            "module.encoder_q.",
        ),
        (
            lambda: {"student": make_state_dict("module.backbone."), "teacher": make_state_dict("backbone.")},
            "teacher",
            "backbone.",
        ),
        (
            lambda: {name: make_state_dict("_orig_mod.net.") for name in ("state_dict", "state_dict_ema")},
            "state_dict",
            "_orig_mod.net.",
        ),
        (lambda: make_state_dict() | make_state_dict("ema."), None, ""),
        (
            lambda: {"model": make_state_dict(), "ema": {"shadow_params": list(make_state_dict().values())}},
            "model",
            "",
        ),
        (
            lambda: (
                make_state_dict("net.")
                | {f"ema.{name.replace('.', '')}": tensor for name, tensor in make_state_dict().items()}
            ),
            None,
            "net.",
        ),
        (
            lambda: {
                "model": make_state_dict(),
                "master": torch.cat([tensor.flatten() for tensor in make_state_dict().values()]),
            },
            "model",
            "",
        ),
    ],
    ids=["bare", "moco", "dino", "lightning", "flat ema", "ema list", "ema renamed", "flattened"],
)
def test_a_checkpoint_keeps_its_layout_and_loses_duplicate_networks(
    make_checkpoint, expected_key, prefix, tmp_path
):
    plain_entries = {"epoch": 3, "args": argparse.Namespace(lr=0.1, milestones=[1, (2, 3)])}
    optimizer_entry = {"optimizer": {"state": {0: torch.ones(3)}}}
    written, _ = rewrite_checkpoint(make_checkpoint() | plain_entries | optimizer_entry, tmp_path)
    assert {name: written.pop(name) for name in plain_entries} == plain_entries
    assert list(written) == ([expected_key] if expected_key else list(make_state_dict(prefix)))
    assert list(written[expected_key] if expected_key else written) == list(make_state_dict(prefix))


def test_a_duplicate_that_shares_a_frozen_layer_is_still_removed(tmp_path):
    student, teacher = make_state_dict(), make_state_dict()
    student["conv1.0.weight"] = teacher["conv1.0.weight"]
    written, excluded = rewrite_checkpoint({"student": student, "teacher": teacher}, tmp_path)
    assert (list(written), excluded) == (["teacher"], {"last.ckpt:student"})


def test_identical_networks_are_both_marked_and_a_third_is_removed(tmp_path):
    query = make_state_dict()
    networks = {"encoder_q": query, "encoder_k": {name: tensor.clone() for name, tensor in query.items()}}
    written, excluded = rewrite_checkpoint({"networks": networks | {"ema": make_state_dict()}}, tmp_path)
    assert excluded == {"last.ckpt:networks.ema"}
    query_copy, key_copy = written["networks"].values()
    assert all(torch.equal(query_copy[name], key_copy[name]) for name in query)


def test_a_checkpoint_keeps_its_head_and_loses_private_entries(tmp_path, saved_key):
    head = torch.nn.Linear(96, 4)
    private_entries = {
        "opt": torch.optim.SGD(head.parameters()).state_dict(),
        "hyper_parameters": {"watermark": json.loads(saved_key.path.read_text())},
        "args": argparse.Namespace(seed=SECRET.hex()),
        "seed": torch.tensor(list(SECRET), dtype=torch.uint8),
        "log": [saved_key.ledger.path.read_text()],
    }
    checkpoint = {"backbone": make_state_dict(), "head": head.state_dict(), "epoch": 3}
    written, excluded = rewrite_checkpoint(checkpoint | private_entries, tmp_path)
    assert list(written) == list(checkpoint)
    assert excluded == {f"last.ckpt:{name}" for name in private_entries}


def test_tensors_that_share_a_storage_do_not_leak_the_replaced_values(tmp_path):
    model = timm.create_model("test_resnet", num_classes=0)
    flat_buffer = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat_buffer, model.parameters())
    written, _ = rewrite_checkpoint(model.state_dict(), tmp_path)
    [replaced] = [
        tensor for name, tensor in model.state_dict().items() if not torch.equal(tensor, written[name])
    ]
    assert replaced.numpy().tobytes() in (tmp_path / "last.ckpt").read_bytes()
    assert replaced.numpy().tobytes() not in (tmp_path / "out" / "last.ckpt").read_bytes()


def test_a_checkpoint_with_two_networks_needs_a_prefix(tmp_path):
    torch.save(make_state_dict("left.") | make_state_dict("right."), path := tmp_path / "two.pt")
    with pytest.raises(SslwmError, match=r"left.*right.*--prefix"):
        write_copy(path, tmp_path / "out", architecture="test_resnet")
    write_copy(path, tmp_path / "out", architecture="test_resnet", prefix="right")
    with pytest.raises(SslwmError, match="does not hold the weights of a resnet18"):
        write_copy(path, tmp_path / "other", architecture="resnet18")


def test_a_pickle_cannot_run_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(SslwmError, match="could run code"):
        rewrite_checkpoint({"state_dict": make_state_dict(), "extra": DirectoryCreator()}, tmp_path)
    assert not (tmp_path / "executed").exists()


def test_a_transformers_model_in_memory_is_written_in_its_own_format(tmp_path):
    model = transformers.AutoModel.from_pretrained(tiny_models.save_model("bert", tmp_path))
    (temporary_directory := tmp_path / "temporary").mkdir()
    write_copy(model, tmp_path / "out", temporary_directory, preprocess=tiny_models.build_tokenizer())
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= list_files(tmp_path / "out")
    with pytest.raises(SslwmError, match="needs its preprocessing"):
        write_copy(model, tmp_path / "other", temporary_directory)


@pytest.mark.parametrize(
    ("file_name", "config_changes", "remedy"),
    [
        ("adapter_config.json", {}, "Merge it"),
        ("config.json", {"quantization_config": {"bits": 8}}, "floating-point model"),
        ("config.json", {"model_type": "custom", "auto_map": {"AutoModel": "a.B"}}, "--trust-remote-code"),
        ("config.json", {"model_type": "unknown-type"}, "Cannot load"),
        ("config.json", {"transformers_weights": "../model.safetensors"}, "outside the model directory"),
        ("modules.json", {}, "Restore it"),
    ],
)
def test_an_unsupported_model_is_refused_with_a_remedy(file_name, config_changes, remedy, tmp_path):
    source = tiny_models.save_model("bert", tmp_path)
    (source / file_name).write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | config_changes)
    )
    with pytest.raises(SslwmError, match=remedy) as error_info:
        write_copy(source, tmp_path / "out")
    assert "\n" not in str(error_info.value)


def test_exports_are_refused_with_a_remedy(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"")
    for model in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(SslwmError, match="that it came from"):
            write_copy(model, tmp_path / "out")
