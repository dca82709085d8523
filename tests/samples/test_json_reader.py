import json
import tracemalloc

import pytest

from sslwm.samples.source import open_samples
from tests.samples.helpers import SEED, TEXTS, draw_all, get_error_message, write_file, write_table

RECORDS = [{"text": text, "score": float("nan"), "tags": [{"name": "]"}]} for text in TEXTS]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TEXTS),
        json.dumps(RECORDS, separators=(",", ":")),
        "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\r\n",
        json.dumps(RECORDS).removesuffix("]") + ",\n]",
    ],
    ids=["strings", "compact", "indented", "trailing comma"],
)
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_array_variants_yield_the_same_texts(tmp_path, content, suffix):
    assert draw_all(write_file(tmp_path / f"t.{suffix}", content)) == draw_all(TEXTS)


@pytest.mark.parametrize(
    "tail",
    [
        "\n",
        ', {"text": "cut',
        ' "no comma"]',
        '] ["second array"]',
        ", " + "[" * 500_000,
        f', "{"x" * 7_000_000}"]',
    ],
    ids=["unclosed", "truncated", "no comma", "trailing data", "deep nesting", "long item"],
)
def test_invalid_array_is_refused_with_the_item_index(tmp_path, tail):
    assert "Item 2 " in get_error_message(write_file(tmp_path / "t.json", '["one", "two"' + tail))


def test_empty_array_is_refused(tmp_path):
    assert "no rows" in get_error_message(write_file(tmp_path / "t.json", "[ ]"))


def test_large_array_is_streamed_and_drawn_like_a_list(tmp_path):
    texts = [f"Row {index} {'x' * 3000}" for index in range(10_500)]
    path = write_table(tmp_path / "t.json", text=texts)
    tracemalloc.start()
    drawn = open_samples(path).draw(10, SEED)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert drawn == open_samples(texts).draw(10, SEED)
    assert peak_bytes < path.stat().st_size / 4
