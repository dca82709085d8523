import json
from pathlib import Path

import openpyxl
import pytest

from sslwm import SslwmError
from sslwm.scanning.index import MAX_MODELS
from sslwm.scanning.model_list import read_model_list

EXPECTED = ["globex/tagger", "initech/search@v2", "uploads/model #2"]
ROWS = [("globex/tagger", ""), ("initech/search", "v2"), ("uploads/model #2", "")]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_content(name, content, encoding=None):
    Path(name).write_bytes(content.encode(encoding or "utf-8"))
    return read_model_list(Path(name), encoding)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("models.txt", "\n".join(EXPECTED)),
        (
            "models",
            '\ufeff# Monday\r\n\r\n globex/tagger  # new\r\ninitech/search@v2\r\n"uploads/model #2"\r\n',
        ),
        ("models.md", "- `globex/tagger`\n* initech/search@v2\n3. uploads/model #2\n"),
        ("models.csv", "globex/tagger\ninitech/search@v2\nuploads/model #2\n"),
        ("models.csv", "globex/tagger,,\ninitech/search@v2,,\nuploads/model #2,,\n"),
        ("models.csv", "Model\nglobex/tagger\ninitech/search@v2\nuploads/model #2\n"),
        (
            "models.csv",
            "Suspects;;\n\nid;Model;Revision\n1;globex/tagger;\n2;initech/search;v2\n3;uploads/model #2;\n",
        ),
        ("models.txt", "repo_id\tlikes\nglobex/tagger\t1\ninitech/search@v2\t2\nuploads/model #2\t3\n"),
        ("models.json", json.dumps(EXPECTED)),
        (
            "models.json",
            json.dumps([{"id": model, "sha": sha or None, "tags": ["a"]} for model, sha in ROWS]),
        ),
        (
            "models.jsonl",
            "\n".join(json.dumps({"model": name} | ({"revision": tag} if tag else {})) for name, tag in ROWS),
        ),
    ],
)
def test_a_list_is_read_however_it_was_saved(name, content):
    assert read_content(name, content) == EXPECTED


@pytest.mark.parametrize("rows", [[("model", "revision"), *ROWS], [(name,) for name in EXPECTED]])
def test_a_worksheet_is_read_with_or_without_a_header(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("models.xlsx")
    assert read_model_list(Path("models.xlsx")) == EXPECTED


def test_another_encoding_must_be_named():
    assert read_content("models.txt", "café\n", "utf-16") == ["café"]
    with pytest.raises(SslwmError, match="--encoding"):
        read_model_list(Path("models.txt"))


def test_a_relative_path_may_start_at_the_list():
    Path("uploads/tagger").mkdir(parents=True)
    assert read_content("uploads/models.txt", "tagger\nuploads/tagger") == [
        str(Path("uploads/tagger")),
        "uploads/tagger",
    ]
    Path("tagger").mkdir()
    with pytest.raises(SslwmError, match="exists both"):
        read_model_list(Path("uploads/models.txt"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("models.csv", "model,revision\n", "lists no models"),
        ("models.json", '{"models": ["a/b"]}', "not a JSON list of models"),
        ("models.txt", "# nothing\n", "lists no models"),
        ("models.txt", "a\n" * (MAX_MODELS + 1), "lists over 10,000 models"),
        ("models.csv", "globex/tagger,main\ninitech/search,v2\n", "none is named 'model'"),
        ("models.csv", "model,revision\nglobex/tagger@v1,v2\n", "line 2 gives .* the second revision"),
        ("models.json", '[{"model": "a/b"}, {"model": 7}]', "item 1 does not name a model"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unclear_list_is_refused(name, content, message):
    with pytest.raises(SslwmError, match=message):
        read_content(name, content)
