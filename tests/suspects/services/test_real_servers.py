"""Test the presets against the real servers. docs/services.md says how to install them."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.suspects.serving import (
    IMAGE_LABELS,
    IMAGES,
    PAIR_LABELS,
    PAIRS,
    TEXT_LABELS,
    TEXTS,
    find_free_port,
    query_suspect,
)

pytestmark = pytest.mark.servers
NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}


@contextmanager
def run_server(name, directory):
    variable = f"SSLWM_{name.upper()}_PYTHON"
    python = os.environ.get(variable) or pytest.skip(f"{variable} names no interpreter that has {name}")
    script, port = Path(__file__).parent / "real_servers" / f"serve_{name}.py", find_free_port()
    command = [Path(python).absolute(), script, str(port)]
    with subprocess.Popen(command, cwd=directory, env=os.environ | NO_TELEMETRY) as server:
        try:
            for _ in range(900):
                with socket.socket() as client:
                    if server.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_gradio(tmp_path):
    with run_server("gradio", tmp_path) as url:
        assert query_suspect(url, [*TEXTS, "fail"], api="gradio", retries=5) == [*TEXT_LABELS, None]
        assert query_suspect(f"{url}/gradio_api/call/pair", PAIRS) == PAIR_LABELS
        assert query_suspect(f"{url}/gradio_api/call/image", IMAGES) == IMAGE_LABELS


def test_mlflow(tmp_path):
    with run_server("mlflow", tmp_path) as url:
        assert query_suspect(f"{url}/text/invocations", TEXTS) == TEXT_LABELS
        assert query_suspect(f"{url}/pair/invocations", PAIRS) == PAIR_LABELS
        assert query_suspect(f"{url}/image/invocations", IMAGES) == IMAGE_LABELS


def test_kserve(tmp_path):
    with run_server("kserve", tmp_path) as url:
        url += "/v2/models/m/infer"
        assert query_suspect(url, TEXTS) == TEXT_LABELS
        assert query_suspect(url, PAIRS) == PAIR_LABELS
        assert query_suspect(url, IMAGES) == IMAGE_LABELS
        assert query_suspect(url, IMAGES, image_size=8, answer="scores") == ["0", "2", "0"]
