"""Suspects that are named as `FILE.py:function` or `module:function` never share their code."""

import hashlib
import importlib
import json
import os
import sys

import pytest

from sslwm import SslwmError
from tests.encoders.helpers import write_files
from tests.suspects.serving import collect_replies, open_test_suspect

PREDICT = "\ndef predict(batch): return [LABEL] * len(batch)\n"
# Each layout maps file names to their source. "{label}" stands for the answer of that directory's suspect.
LAYOUTS = {
    "one file": {"serve.py": "LABEL = '{label}'" + PREDICT},
    "sibling": {"serve.py": "from labels import LABEL" + PREDICT, "labels.py": "LABEL = '{label}'"},
    "lazy sibling": {
        "serve.py": "def predict(batch):\n    import labels\n    yield labels.LABEL",
        "labels.py": "LABEL = '{label}'",
    },
    "package": {
        "serve.py": "from network.labels import LABEL" + PREDICT,
        "network/__init__.py": "",
        "network/labels.py": "LABEL = '{label}'",
    },
    "namespace package": {
        "serve.py": "from network.labels import LABEL" + PREDICT,
        "network/labels.py": "LABEL = '{label}'",
    },
    "extended search path": {
        "serve.py": "import sys\nsys.path.append(__file__[:-8] + 'src')\nfrom labels import LABEL" + PREDICT,
        "src/labels.py": "LABEL = '{label}'",
    },
    "sibling named like a loaded module": {
        "serve.py": "from hashlib import LABEL" + PREDICT,
        "hashlib.py": "LABEL = '{label}'",
    },
    "pickled class": {
        "serve.py": "import pickle\nLABEL = pickle.loads(b'clabels\\nModel\\n.').label" + PREDICT,
        "labels.py": "class Model: label = '{label}'",
    },
}


def write_suspect(directory, layout, label):
    write_files(directory, {name: source.format(label=label) for name, source in LAYOUTS[layout].items()})
    return f"{directory}/serve.py:predict"


def get_label(suspect):
    return collect_replies(suspect, ["text"])[0].answers[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_suspects_with_equal_module_names_stay_separate(layout, tmp_path):
    search_path = list(sys.path)
    suspects = [open_test_suspect(write_suspect(tmp_path / label, layout, label)) for label in "ab"]
    assert [get_label(suspect) for suspect in suspects * 2] == ["a", "b", "a", "b"]
    assert sys.path == search_path
    assert sys.modules["hashlib"] is hashlib
    assert not {"serve", "labels", "network"} & sys.modules.keys()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_is_loaded_even_with_equal_size_and_time(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for label in "ab":
        target = write_suspect(tmp_path, layout, label)
        for path in tmp_path.rglob("*.py"):
            os.utime(path, (1e9, 1e9))
        assert get_label(open_test_suspect(target)) == label


@pytest.mark.parametrize(("layout", "module"), [("sibling", "serve"), ("package", "network.serve")])
def test_a_module_name_follows_the_current_directory(layout, module, tmp_path, monkeypatch):
    for label in "ab":
        write_suspect(tmp_path / label, layout, label)
        write_files(tmp_path / label, {"network/serve.py": "from .labels import LABEL" + PREDICT})
        monkeypatch.chdir(tmp_path / label)
        assert get_label(open_test_suspect(f"{module}:predict")) == label


@pytest.mark.parametrize("layout", ["sibling", "package", "namespace package"])
def test_modules_that_the_process_imported_are_neither_used_nor_replaced(layout, tmp_path, monkeypatch):
    write_suspect(tmp_path / "a", layout, "a")
    monkeypatch.syspath_prepend(tmp_path / "a")
    try:
        process_module = importlib.import_module("serve")
        assert get_label(open_test_suspect(write_suspect(tmp_path / "b", layout, "b"))) == "b"
        assert sys.modules["serve"] is process_module
    finally:
        for name in ("serve", "labels", "network", "network.labels"):
            sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("name", "attribute"), [("json", "loads"), ("colorsys", "rgb_to_hsv"), ("numpy", "array")]
)
def test_a_file_named_like_an_installed_module_can_import_that_module(name, attribute, tmp_path):
    write_files(tmp_path, {f"{name}.py": f"import {name}\nLABEL = {name}.{attribute}.__name__" + PREDICT})
    assert get_label(open_test_suspect(f"{tmp_path}/{name}.py:predict")) == attribute
    assert hasattr(importlib.import_module(name), attribute)
    assert sys.modules["json"] is json


def test_a_missing_file_is_not_replaced_by_an_installed_module(tmp_path):
    with pytest.raises(SslwmError, match=r"Cannot import .*FileNotFoundError"):
        open_test_suspect(f"{tmp_path}/json.py:loads")


def test_a_script_that_exits_on_import_is_an_error(tmp_path):
    write_files(tmp_path, {"serve.py": "raise SystemExit(0)"})
    with pytest.raises(SslwmError, match=r"Cannot import .*SystemExit"):
        open_test_suspect(f"{tmp_path}/serve.py:predict")


def test_a_suspect_keeps_its_module_state_between_calls(tmp_path):
    source = "def predict(batch):\n    import state\n    state.CALL_COUNT += 1\n    return [state.CALL_COUNT]"
    write_files(tmp_path, {"serve.py": source, "state.py": "CALL_COUNT = 0"})
    suspect = open_test_suspect(f"{tmp_path}/serve.py:predict")
    assert [get_label(suspect), get_label(suspect)] == ["1", "2"]


@pytest.mark.parametrize("target", ["a/serve.py:predict", "a.serve:predict"])
def test_settings_hold_the_target_as_given_and_the_digest_of_its_file(target, tmp_path, monkeypatch):
    write_suspect(tmp_path / "a", "one file", "a")
    monkeypatch.chdir(tmp_path)
    digest = hashlib.sha256((tmp_path / "a" / "serve.py").read_bytes()).hexdigest()
    expected = {"kind": "function", "name": target, "sha256": digest, "answer": "auto"}
    assert open_test_suspect(target).settings() == expected
