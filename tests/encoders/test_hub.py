"""Downloads from a mock Hub on 127.0.0.1, in a new process with an empty cache."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from fastapi import FastAPI, Request, Response

from sslwm import SslwmError
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.hub_timeouts import MAX_TIMEOUT_SECONDS, cap_hub_timeouts
from tests.suspects.serving import open_test_suspect, serve_app

REVISION = "a" * 40
TAGGED_REVISION = "b" * 40
COMMITS_BY_REVISION = {"main": REVISION, "v1.0": TAGGED_REVISION, "refs/pr/1": TAGGED_REVISION}
OVERFLOWING_TIMEOUT = "1500000000"
MODULES = [{"path": path, "type": "sentence_transformers.Module"} for path in ("", "1_Dense")]
REQUIRED_FILES = {
    "config.json": '{"model_type": "bert"}',
    "modules.json": json.dumps(MODULES),
    "model.safetensors.index.json": '{"weight_map": {"weight": "model-1.safetensors"}}',
    "model-1.safetensors": "weights",
    "vocab.txt": "word",
    "README.md": "card",
    "1_Dense/config.json": "{}",
    "1_Dense/pytorch_model.bin": "head",
    "docs/usage[1].md": "included",
}
OTHER_FILES = (
    "pytorch_model.bin",
    "model.fp16.safetensors",
    "onnx/model.onnx",
    "train.py",
    "1_Dense/log.txt",
)
REPOSITORY_FILES = REQUIRED_FILES | {name: name for name in OTHER_FILES}


def get_files(revision):
    return REPOSITORY_FILES | ({"model-1.safetensors": "tagged"} if revision == TAGGED_REVISION else {})


def create_hub_app(downloaded_names):
    app = FastAPI()

    @app.get("/api/models/acme/model/revision/{revision:path}")
    def get_revision(revision: str):
        commit = COMMITS_BY_REVISION.get(revision, revision)
        if commit not in COMMITS_BY_REVISION.values():
            return Response(status_code=404, headers={"X-Error-Code": "RevisionNotFound"})
        return {"id": "acme/model", "sha": commit}

    @app.get("/api/models/acme/model/tree/{revision}")
    def list_files(revision: str):
        return [
            {
                "type": "file",
                "path": name,
                "size": len(content),
                "oid": hashlib.sha1(content.encode()).hexdigest(),
            }
            for name, content in get_files(revision).items()
        ]

    @app.api_route("/acme/model/resolve/{revision}/{name:path}", methods=["GET", "HEAD"])
    def get_file(revision: str, name: str, request: Request):
        if request.method == "GET":
            downloaded_names.append(name)
        content = get_files(revision)[name].encode()
        commit = COMMITS_BY_REVISION.get(revision, revision)
        return Response(content, headers={"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit})

    return app


@pytest.fixture
def run_with_hub(tmp_path):
    """A function that runs Python code against the mock Hub, and returns its output and the downloads."""
    downloaded_names = []
    with serve_app(create_hub_app(downloaded_names)) as url:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": OVERFLOWING_TIMEOUT,
            "HF_HUB_DOWNLOAD_TIMEOUT": OVERFLOWING_TIMEOUT,
        }

        def run_code(code):
            result = subprocess.run(
                [sys.executable, "-c", code], env=environment, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stderr
            return result.stdout, downloaded_names

        yield run_code


@pytest.mark.parametrize(
    "modules", ["sslwm, huggingface_hub.file_download", "huggingface_hub.file_download, sslwm"]
)
def test_an_overflowing_timeout_is_capped_in_either_import_order(modules, run_with_hub):
    _, downloaded_names = run_with_hub(
        f"import {modules}; huggingface_hub.hf_hub_download('acme/model', 'vocab.txt')"
    )
    assert downloaded_names == ["vocab.txt"]


@pytest.mark.parametrize(
    ("value", "expected"), [("300", "300"), ("", ""), (OVERFLOWING_TIMEOUT, str(MAX_TIMEOUT_SECONDS))]
)
def test_only_an_excessive_timeout_is_changed(value, expected, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", value)
    cap_hub_timeouts()
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == expected


def test_only_required_files_are_downloaded_and_they_open_offline(run_with_hub):
    output, downloaded_names = run_with_hub(
        """
from huggingface_hub import constants
from sslwm.encoders.file_trees import open_hub_repository
from sslwm.encoders.model_files import select_model_files

for constants.HF_HUB_OFFLINE in (False, True):
    tree = open_hub_repository("acme/model")
    files = select_model_files(tree, ["docs"])
    tree.download_files([*files.loader_files, *files.extra_files])
    print(tree.root.name, *files.excluded)
"""
    )
    assert sorted(downloaded_names) == sorted(REQUIRED_FILES)
    expected = f"{REVISION} 1_Dense/log.txt model.fp16.safetensors onnx pytorch_model.bin train.py"
    assert output.splitlines() == [expected] * 2


def test_a_revision_selects_its_own_files_and_is_recorded_as_a_commit(run_with_hub):
    suffixes = ["@v1.0", "@refs/pr/1", f"@{TAGGED_REVISION}", ""]
    output, _ = run_with_hub(
        f"""
from sslwm import SslwmError
from sslwm.encoders.loading import ModelOptions, open_model

for suffix in [*{suffixes}, "@absent"]:
    try:
        source = open_model("acme/model" + suffix, ModelOptions())
        print(source.name, (source.directory / "model-1.safetensors").read_text())
    except SslwmError as error:
        print(error)
"""
    )
    *lines, error_message = output.splitlines()
    assert lines == [f"acme/model@{TAGGED_REVISION} tagged"] * 3 + [f"acme/model@{REVISION} weights"]
    assert error_message.startswith("'acme/model@absent' is neither")


def test_the_name_that_the_ledger_records_opens_as_a_suspect():
    name = open_model("sentence-transformers/all-MiniLM-L6-v2", ModelOptions()).name
    assert open_test_suspect(name).settings()["revision"] == name.partition("@")[2]


def test_an_empty_revision_is_refused():
    with pytest.raises(SslwmError, match="no revision"):
        open_model("acme/model@", ModelOptions())
