"""Input past each documented limit, given to a process that may take only 300 MB more than it starts with."""

import gzip
import os
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from fastapi import Response
from PIL import Image

from sslwm.suspects.services.responses import MAX_VALUES
from tests.cases.workspace import SUSPECTS, VERIFY, workspace_fixture  # noqa: F401
from tests.processes import limit_memory, run_in_subprocess
from tests.suspects.serving import serve_handler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")
MEGABYTE = 2**20


def test_an_image_with_too_many_pixels(workspace):
    Path("photos").mkdir()
    Image.new("1", (9000, 9000)).save("photos/large.png")
    status, output = run_in_subprocess("probe builtins:list --samples photos", limit_memory)
    assert (status, "large.png' (over 64,000,000 pixels)" in output) == (1, True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("t.txt", "2,000,000"), ("t.csv", "2,000,000"), ("t.jsonl", "2,000,000"), ("acme.key", "too large")],
)
def test_a_file_of_four_gigabytes(workspace, name, message):
    with Path(name).open("ab") as sparse:
        sparse.truncate(2**32)
    status, output = run_in_subprocess(
        f"verify builtins:list --key acme.key --samples {name} --out case", limit_memory
    )
    assert (status, message in output) == (1, True)


@pytest.mark.parametrize(
    ("megabytes", "message"), [(350, "over the limit of 250 times"), (250, "does not fit in memory")]
)
def test_a_parquet_text_that_decompresses_past_the_limit(workspace, megabytes, message):
    table = pa.table({"text": pc.binary_repeat(pa.array([" "]), megabytes * MEGABYTE)})
    pq.write_table(table, "t.parquet", compression="zstd", use_dictionary=False, write_statistics=False)
    status, output = run_in_subprocess("probe builtins:list --samples t.parquet", limit_memory)
    assert (status, message in output) == (1, True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        pytest.param(lambda: b" " * 400 * MEGABYTE, "over the limit of 16,777,216 bytes", id="size"),
        pytest.param(lambda: b"[" * MEGABYTE, "recursion limit", id="nesting"),
        pytest.param(lambda: b"[" + b"{}," * 5 * MEGABYTE + b"{}]", "over 2,000,000 values", id="values"),
        pytest.param(lambda: b"[" + b"{}," * (MAX_VALUES // 2 - 2) + b"{}]", "no field", id="just below"),
    ],
)
def test_a_service_whose_every_reply_is_oversized(workspace, body, message):
    packed = gzip.compress(body(), 1)

    async def respond(request):
        return Response(packed, headers={"Content-Encoding": "gzip"})

    with serve_handler(respond) as url:
        status, output = run_in_subprocess(
            f"verify {url} {VERIFY} --budget 8 --retries 0 --out case", limit_memory
        )
    assert (status, message in output) == (1, True)


@pytest.mark.parametrize(
    ("name", "chunk", "megabytes", "message"),
    [
        ("transcript.jsonl", b"    ", 400, "over the limit of 33,554,432 bytes"),
        ("transcript.jsonl", b"[{},", 30, "not a record"),
        ("samples.json", b"[{},", 30, "not a list of texts"),
        ("case.json", b"    ", 2, "over the limit of 1,048,576 bytes"),
        ("report.html", b"    ", 9, "over the limit of 8,388,608 bytes"),
    ],
)
def test_a_zip_that_decompresses_past_the_limit(workspace, name, chunk, megabytes, message):
    workspace.run(f"verify {SUSPECTS}:predict_innocent {VERIFY} --budget 8 --out case")
    with zipfile.ZipFile("case.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in set(Path("case").iterdir()) - {Path("case", name)}:
            archive.write(file, file.name)
        with archive.open(name, "w") as member:
            member.writelines([chunk * (MEGABYTE // 4)] * megabytes)
    status, output = run_in_subprocess("recheck case.zip --key acme.key", limit_memory)
    assert (status, message in output) == (1, True)


def test_a_zip_with_too_many_names(workspace):
    with zipfile.ZipFile("case.zip", "w") as archive:
        for number in range(3000):
            archive.writestr(f"{number:01000}", "")
    status, output = run_in_subprocess("recheck case.zip --key acme.key", limit_memory)
    assert (status, "list of files is over the limit" in output) == (1, True)


def test_a_case_of_over_eight_gigabytes(workspace):
    workspace.run(f"verify {SUSPECTS}:predict_innocent {VERIFY} --budget 8 --out case")
    os.truncate("case/transcript.jsonl", 2**33)
    status, output = run_in_subprocess("recheck case --key acme.key", limit_memory)
    assert (status, "too much for a case" in output) == (1, True)
