"""Which files a copy ships: all that the model's loaders use, and nothing private or unmarked."""

import gzip
import io
import json
import random
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import sslwm
from sslwm import SslwmError
from sslwm.encoders import private_content
from sslwm.encoders.model_files import VOCABULARY_FILE_NAMES
from tests.encoders import tiny_models
from tests.encoders.helpers import SECRET, list_files, update_json, write_copy, write_files

RELEASE = Path(__file__).parents[1] / "fixtures" / "0.3.0"


@pytest.fixture
def source(tmp_path):
    return tiny_models.save_model("bert", tmp_path)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_case_file(name):
    with zipfile.ZipFile(RELEASE / "cases" / "labels.zip") as case:
        return case.read(name)


def create_tar(path, mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        archive.add(path, path.name)
    return buffer.getvalue()


def test_everything_that_no_loader_uses_is_excluded_and_listed(source, output_directory, saved_key):
    write_files(source, {"LICENSE": "terms", "NOTICE.txt": "notice", "README.md": "Marked with sslwm."})
    expected, weights = list_files(source), load_file(source / "model.safetensors")
    torch.save(weights, source / "pytorch_model.bin")
    save_file({name: tensor.half() for name, tensor in weights.items()}, source / "model.fp16.safetensors")
    save_file(weights, source / "model_backup.safetensors")
    other_files = (
        *(
            "onnx/model.onnx",
            "openvino/model.xml",
            ".git/objects/ab",
            "checkpoint-5/config.json",
            "tf_model.h5",
        ),
        *(".env", "weights.unknown", "backup.json.work/notes.txt", "train.py", "trainer_state.json"),
        *("licensees.txt", "LICENSE-globex.pdf", "license.key", "README_private.md"),
        *("queries/b0123abc/b0123abc-00001.txt", "queries/b0123abc/answers.csv"),
    )
    write_files(source, dict.fromkeys(other_files, "private"))
    write_files(
        source,
        {
            "backup.tgz": create_tar(saved_key.path, "w:gz"),
            "notes.txt": saved_key.path.read_text().encode("utf-16"),
            "report.html": read_case_file("report.html"),
        },
    )
    saved_key.save(source / "backup.json")
    (source / "linked").symlink_to(saved_key.path.parent)

    excluded = write_copy(source, output_directory)
    assert list_files(output_directory) == expected
    assert excluded == {path.name for path in source.iterdir()} - expected


def test_tokenizer_files_and_heads_ship_at_any_size(source, output_directory):
    write_files(source, {"bpe.codes": "a b 1\n" * 50_000, "sentencepiece.bpe.model": bytes(200_000)})
    torch.save(torch.nn.Linear(128, 1).state_dict(), source / "sparse_linear.pt")
    torch.save(torch.nn.Linear(128, 1024).state_dict(), source / "colbert_linear.pt")
    assert write_copy(source, output_directory) == set()
    for name in list_files(source) - {"model.safetensors"}:
        assert (output_directory / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize(
    ("model_class", "file_name"),
    [
        ("XLMRobertaModel", "sentencepiece.bpe.model"),
        ("DebertaV2Model", "spm.model"),
        ("AlbertModel", "spiece.model"),
    ],
)
def test_a_sentencepiece_model_without_tokenizer_json_ships(
    model_class, file_name, tmp_path, output_directory
):
    model, texts = tmp_path / "source", tiny_models.make_texts()
    tiny_models.make_text_model_writer(getattr(transformers, model_class), **tiny_models.TEXT_CONFIG)(model)
    for path in model.glob("tokenizer*"):
        path.unlink()
    with (model / file_name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            vocab_size=50,
            control_symbols=["[CLS]", "[SEP]", "<pad>"],
            minloglevel=2,
        )
    assert write_copy(model, output_directory) == set()
    tokenizer = transformers.AutoTokenizer.from_pretrained(output_directory)
    assert tokenizer.decode(tokenizer.encode(texts[0]), skip_special_tokens=True) == texts[0]


def test_every_vocabulary_file_name_of_transformers_is_known():
    library_names = {
        name
        for path in Path(transformers.__file__).parent.rglob("tokenization*.py")
        for mapping in re.findall(
            r"(?i:vocab_files_names) = \{.*?\}", path.read_text(encoding="utf-8"), re.DOTALL
        )
        for name in re.findall(r': "([^"]+)"', mapping)
    }
    assert {"bpe.codes", "vocab.txt"} <= library_names <= VOCABULARY_FILE_NAMES


def test_remote_code_ships_with_its_imports_and_data(source, output_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    write_files(
        source,
        {
            "modeling_custom.py": "from .layers import BertModel\nclass Custom(BertModel): pass\n",
            "layers.py": (
                "from transformers import BertModel\n"
                "FILES = ('scales.json', 'pytorch_model.bin')\n"
                "def load_kernel():\n    from . import kernels\n"
                'if __name__ == "__main__":\n'
                "    import train\n    from .demo import run\n    run('customers.csv')\n"
            ),
            "kernels/__init__.py": "from .fused import run\n",
            "kernels/fused.py": "from ..activations import run\n",
            "activations.py": "run = None\n",
            "demo.py": "run = None\n",
            "scales.json": "[]",
            "pipeline_custom.py": "",
        },
    )
    update_json(
        source / "config.json",
        auto_map={
            "AutoModel": "modeling_custom.Custom",
            "AutoModelForMaskedLM": "owner/other--modeling.Head",
        },
        custom_pipelines={"custom": {"impl": "pipeline_custom.Pipeline"}},
    )
    expected = list_files(source)
    private_names = {"train.py", "customers.csv", "kernels/notes.txt", "pytorch_model.bin"}
    write_files(source, dict.fromkeys(private_names, "TOKEN = 1"))
    assert write_copy(source, output_directory, trust_remote_code=True) == private_names
    assert list_files(output_directory) == expected


def save_router_model(backbone, directory, has_two_towers):
    def create_tower():
        return [modules.Transformer(str(backbone)), modules.Pooling(128, "mean")]

    routes = [[*(create_tower() if has_two_towers else ()), modules.Dense(128, 16)] for _ in range(2)]
    router = modules.Router.for_query_document(*routes)
    SentenceTransformer(modules=[*(() if has_two_towers else create_tower()), router]).save(str(directory))
    return directory


@pytest.mark.parametrize("has_two_towers", [False, True])
def test_every_route_of_a_router_ships_and_is_marked(has_two_towers, source, output_directory, tmp_path):
    model = save_router_model(source, tmp_path / "router", has_two_towers)
    expected = list_files(model)
    module_directory = next(model.rglob("query_*_Dense")).relative_to(model)
    write_files(model / module_directory, {"notes.txt": "private"})
    assert write_copy(model, output_directory) == {f"{module_directory}/notes.txt"}
    assert list_files(output_directory) == expected

    original, copy = (SentenceTransformer(str(path)).state_dict() for path in (model, output_directory))
    changed_names = [name for name in original if not torch.equal(original[name], copy[name])]
    assert len(changed_names) == (2 if has_two_towers else 1)


def test_a_route_ships_unmarked_only_if_it_is_an_unrelated_network(source, output_directory, tmp_path):
    model = save_router_model(source, tmp_path / "router", has_two_towers=True)
    path = model / "query_0_Transformer" / "model.safetensors"
    weights = load_file(path)
    save_file({name: tensor + 1e-3 * torch.randn_like(tensor) for name, tensor in weights.items()}, path)
    with pytest.raises(SslwmError, match=r"query_0_Transformer .* variants of one network"):
        write_copy(model, output_directory)
    save_file({name: torch.randn_like(tensor) for name, tensor in weights.items()}, path)
    assert write_copy(model, output_directory) == set()
    assert list_files(output_directory) == list_files(model)


def test_a_sentence_transformers_module_with_its_own_code_ships(tmp_path, output_directory, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = tiny_models.save_model("sentence-transformers", tmp_path)
    (model / "custom_pooling.py").write_text(
        "from sentence_transformers.sentence_transformer import modules\n"
        "class Pooling(modules.Pooling): pass\n"
    )
    module_list = json.loads((model / "modules.json").read_text())
    module_list[1]["type"] = "custom_pooling.Pooling"
    (model / "modules.json").write_text(json.dumps(module_list))
    with pytest.raises(SslwmError, match=r"'custom_pooling\.Pooling'.*--trust-remote-code"):
        write_copy(model, output_directory)
    assert write_copy(model, output_directory, trust_remote_code=True) == set()
    assert list_files(output_directory) == list_files(model)


def test_timm_weights_under_another_name_ship(tmp_path, output_directory):
    model = tiny_models.save_model("timm resnet", tmp_path)
    (model / "model.safetensors").rename(model / "epoch_9.safetensors")
    assert write_copy(model, output_directory) == set()


def test_include_names_files_directories_and_patterns(source, output_directory):
    expected = {"serve.py", "docs/usage.md", "docs/images/plot.png", "a.yaml", "b.yaml", "labels[en].txt"}
    write_files(source, dict.fromkeys([*expected, "docs/.env", "notes.txt"], "content"))
    torch.save(torch.nn.Linear(128, 3).state_dict(), source / "probe.pt")
    include = ("serve.py", "docs/", "*.yaml", "labels[en].txt", "probe.pt", "model.safetensors")
    assert write_copy(source, output_directory, include=include) == {"docs/.env", "notes.txt"}
    assert list_files(output_directory) >= expected | {"probe.pt"}


def test_include_applies_beside_a_checkpoint(tmp_path, output_directory):
    model = tiny_models.save_model("timm efficientnet", tmp_path)
    (model / "LICENSE").write_text("terms")
    write_copy(
        model / "model.safetensors", output_directory, architecture="efficientnet_b0", include=("LICENSE",)
    )
    assert list_files(output_directory) == {"model.safetensors", "LICENSE"}


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("absent.txt", "matches no file"), ("../keys/acme.key", "outside"), ("/keys/acme.key", "outside")],
)
def test_an_invalid_include_is_refused(pattern, cause, source, output_directory):
    with pytest.raises(SslwmError, match=f"--include.*{cause}"):
        write_copy(source, output_directory, include=(pattern,))


PRIVATE_CONTENTS = {
    "key": lambda key: key.path.read_bytes(),
    "key in UTF-16": lambda key: key.path.read_text().encode("utf-16"),
    "another key in UTF-32": lambda key: (RELEASE / "acme.key").read_text().encode("utf-32-be"),
    "key after a long text": lambda key: b"word\n" * 100_000 + key.path.read_bytes(),
    "secret alone": lambda key: f"backup: {SECRET.hex().upper()}",
    "compressed key": lambda key: gzip.compress(key.path.read_bytes()),
    "tar of the key": lambda key: create_tar(key.path, "w:xz"),
    "ledger": lambda key: (RELEASE / "acme.key.ledger.json").read_bytes(),
    "attempts": lambda key: (RELEASE / "acme.key.attempts.txt").read_bytes(),
    "fidelity report": lambda key: (RELEASE / "acme.key.work" / "copy-0.json").read_bytes(),
    "exported case": lambda key: (RELEASE / "cases" / "labels.zip").read_bytes(),
    "case settings": lambda key: read_case_file("case.json"),
    "transcript": lambda key: read_case_file("transcript.jsonl"),
    "case report": lambda key: read_case_file("report.html"),
}


@pytest.mark.parametrize("kind", PRIVATE_CONTENTS)
def test_a_private_record_is_refused_under_any_shipped_name(kind, source, output_directory, saved_key):
    for name, include in (("README.md", ()), ("vocab.txt", ()), ("notes.dat", ("notes.dat",))):
        write_files(source, {name: PRIVATE_CONTENTS[kind](saved_key)})
        with pytest.raises(SslwmError, match=f"{name} is or contains .* cannot ship") as error_info:
            write_copy(source, output_directory, include=include)
        assert SECRET.hex() not in str(error_info.value).lower()
        (source / name).unlink()
    assert not output_directory.exists()


@pytest.mark.parametrize(
    "target", ["round/b0123abc-00001.txt", "case/samples.json", "acme.key.work/shared.pt"]
)
def test_a_link_to_a_private_file_is_refused(target, source, output_directory, tmp_path):
    write_files(tmp_path, {target: "plain words", "case/transcript.jsonl": ""})
    (source / "README.md").symlink_to(tmp_path / target)
    with pytest.raises(SslwmError, match=r"README\.md is or contains"):
        write_copy(source, output_directory)


def test_a_current_case_and_its_queries_cannot_be_included(source, output_directory, saved_key):
    texts = tiny_models.make_texts(40)
    sslwm.verify(lambda batch: [len(text) % 2 for text in batch], saved_key, texts, 200, source / "case")
    write_files(
        source, {"queries/renamed/1.txt": "plain words", "queries/renamed/answers.csv": "query,answer"}
    )
    shutil.copy(source / "case" / "report.html", source)
    shutil.copy(source / "case" / "transcript.jsonl", source / "log.txt")
    for pattern in ("case", "queries/*/1.txt", "report.html", "log.txt"):
        with pytest.raises(SslwmError, match="cannot ship"):
            write_copy(source, output_directory, include=(pattern,))


def test_a_secret_is_found_at_any_offset_and_in_any_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(private_content, "_CHUNK_BYTES", 5000)
    rng, path = random.Random(0), tmp_path / "file"
    for _ in range(200):
        secret, padding = rng.randbytes(32), b"." * rng.randrange(4700, 5100)
        encoded = secret.hex().encode(rng.choice(["ascii", "utf-16", "utf-16-be", "utf-32"]))
        path.write_bytes(padding + rng.choice([secret, encoded]) + padding)
        assert private_content.classify_private_file(path, tmp_path, secret) == "the key's secret"
        assert private_content.classify_private_file(path, tmp_path, rng.randbytes(32)) is None


def save_flat_array(weights, path):
    np.concatenate([tensor.half().flatten().numpy() for tensor in weights.values()]).tofile(path)


UNMARKED_WEIGHT_WRITERS = {
    "pytorch_model.bin": torch.save,
    "epoch_1.safetensors": lambda weights, path: save_file(
        {name: 2 * tensor for name, tensor in weights.items()}, path
    ),
    "weights.raw": save_flat_array,
    "weights.npz": lambda weights, path: np.savez_compressed(path, **weights),
    "model.onnx": lambda weights, path: path.write_bytes(b"graph"),
}


@pytest.mark.parametrize("name", UNMARKED_WEIGHT_WRITERS)
def test_unmarked_weights_cannot_be_included(name, source, output_directory):
    UNMARKED_WEIGHT_WRITERS[name](load_file(source / "model.safetensors"), source / name)
    with pytest.raises(SslwmError, match=f"{name} is or contains (an unmarked|an exported|an archive)"):
        write_copy(source, output_directory, include=(name,))


def test_unmarked_weights_do_not_ship_under_the_name_of_a_head(source, output_directory):
    (source / "colbert_linear.safetensors").symlink_to(source / "model.safetensors")
    with pytest.raises(SslwmError, match="an unmarked copy of the weights"):
        write_copy(source, output_directory)
