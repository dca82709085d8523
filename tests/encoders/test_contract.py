"""The contract of every model family: a copy differs from its source only in the marked tensors."""

import pytest
import torch
from safetensors.torch import load_file

import sslwm
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.training.batching import encode_batched
from sslwm.training.runtime import Runtime
from tests.embedding.short_training import disable_image_gates, shorten_training
from tests.encoders import tiny_models


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def load_embedding_function(directory):
    encoder = open_model(directory, ModelOptions()).load()
    return lambda inputs: torch.cat(list(encode_batched(encoder, inputs, Runtime()).values()), dim=1)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_a_copy_is_a_marked_drop_in_replacement(family, saved_key, tmp_path, monkeypatch):
    shorten_training(monkeypatch)
    is_detectable = family in tiny_models.TEXT_FAMILIES or family == "open_clip"
    if not is_detectable:
        # These untrained networks cannot distinguish the patches, so their gates are set never to activate.
        disable_image_gates(monkeypatch)
    source, output_directory = tiny_models.save_model(family, tmp_path), tmp_path / "out"
    source_files = read_files(source)
    marked = sslwm.embed(source, saved_key, tiny_models.make_shadow_data(family), "Beta", output_directory)

    assert read_files(source) == source_files
    copy_files = read_files(output_directory)
    assert copy_files.keys() == source_files.keys()
    assert not any(b"sslwm" in content.replace(bytes(tmp_path), b"") for content in copy_files.values())
    changed_count = 0
    for path in copy_files:
        if path.suffix != ".safetensors":
            assert copy_files[path] == source_files[path]
            continue
        source_tensors, copy_tensors = load_file(source / path), load_file(output_directory / path)
        assert {name: (tensor.shape, tensor.dtype) for name, tensor in copy_tensors.items()} == {
            name: (tensor.shape, tensor.dtype) for name, tensor in source_tensors.items()
        }
        changed_count += sum(
            not torch.equal(source_tensors[name], copy_tensors[name]) for name in source_tensors
        )
    assert changed_count == len(marked.report.changed_tensors)

    held_out = tiny_models.make_shadow_data(family, seed=1)[:40]
    original, copy = load_embedding_function(source), load_embedding_function(output_directory)
    assert torch.cosine_similarity(original(held_out), copy(held_out)).mean() > 0.98
    if is_detectable:
        verdict = sslwm.verify(copy, saved_key, held_out, budget=500, seed=0)
        assert (verdict.outcome, verdict.licensee) == ("detected", "Beta")
        assert sslwm.verify(copy, saved_key, held_out, budget=500, seed=0, reserve=True).outcome == "detected"
        assert sslwm.verify(original, saved_key, held_out, budget=300, seed=0).outcome == "not detected"
