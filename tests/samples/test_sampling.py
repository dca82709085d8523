import hashlib
import tracemalloc
from collections import Counter
from collections.abc import Sequence

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from sslwm.samples.source import open_samples
from tests.samples.helpers import SEED, TEXTS, draw_all, encode_as, make_noise_image, write_file, write_table

IMAGES = [make_noise_image(index, (4, 3)) for index in range(12)]


class LazySequence(Sequence):
    """A billion generated items. `access_count` is the number that were requested."""

    def __init__(self, make_item):
        self.make_item, self.access_count = make_item, 0

    def __len__(self):
        return 10**9

    def __getitem__(self, position):
        self.access_count += 1
        return self.make_item(position)


@pytest.mark.parametrize("items", [TEXTS, IMAGES], ids=["text", "image"])
def test_draw_is_uniform_at_each_position(items):
    samples = open_samples(items)
    draws = [samples.draw(2, b"%d" % seed) for seed in range(600)]
    for position in (0, 1):
        counts = Counter(items.index(drawn[position]) for drawn in draws)
        assert len(counts) == len(items)
        assert chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("items", [TEXTS * 3, [*IMAGES, None, b"junk", *IMAGES * 3]], ids=["text", "image"])
def test_smaller_draw_is_a_prefix_of_a_larger_draw(items):
    full_draw = draw_all(items)
    assert len(full_draw) == 12
    for count in range(14):
        assert open_samples(items).draw(count, SEED) == full_draw[:count]


# A CSV line with NUL between its characters is refused as UTF-16; test_texts.py covers NUL.
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=12), st.randoms())
def test_text_draw_is_independent_of_format_and_order(tmp_path_factory, texts, rng):
    directory = tmp_path_factory.mktemp("tables")
    texts = ["one", "two", *texts]
    expected = draw_all(texts)
    texts = rng.sample(texts * 2, 2 * len(texts))
    for suffix in ("parquet", "arrow", "json", "jsonl", "csv", "tsv"):
        table = write_table(directory / f"t.{suffix}", id=list(range(len(texts))), text=texts)
        assert draw_all(table) == expected


def test_image_draw_is_independent_of_the_format(tmp_path):
    files = [encode_as(image) for image in IMAGES]
    names = [f"pictures/{index:02}.png" for index in range(len(files))]
    paths = [write_file(tmp_path / name, file) for name, file in zip(names, files, strict=True)]
    write_table(tmp_path / "shards/a.parquet", image=files[:7])
    write_table(tmp_path / "shards/b.parquet", image=files[7:])
    sources = [
        tmp_path / "pictures",
        tmp_path / "shards",
        paths,
        iter(IMAGES),
        write_table(tmp_path / "hub.parquet", image=[{"bytes": file, "path": None} for file in files]),
        write_table(tmp_path / "linked.parquet", image=[{"bytes": None, "path": name} for name in names]),
        write_table(tmp_path / "binary.parquet", jpg=files, stars=[1] * len(files)),
        write_table(tmp_path / "names.csv", file_name=names, label=["cat"] * len(files)),
        write_table(tmp_path / "names.jsonl", photo=[str(path) for path in paths]),
    ]
    expected = open_samples(IMAGES).draw(7, SEED)
    for source in sources:
        samples = open_samples(source)
        assert (samples.modality, samples.draw(7, SEED)) == ("image", expected)


def test_only_drawn_images_are_accessed():
    images = LazySequence(make_noise_image)
    assert len(open_samples(images).draw(20, SEED)) == 20
    assert images.access_count < 40


def test_attempts_are_bounded_for_a_source_of_duplicate_images():
    images = LazySequence(lambda _: IMAGES[0])
    assert open_samples(images).draw(20, SEED) == IMAGES[:1]
    assert images.access_count < 2100


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "arrow"])
def test_a_large_table_is_not_held_in_memory(tmp_path, suffix):
    table = write_table(tmp_path / f"t.{suffix}", text=[f"{index} {'x' * 4000}" for index in range(2000)])
    tracemalloc.start()
    drawn = open_samples(table).draw(10, SEED)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(drawn) == 10
    assert peak < 4_000_000


LARGE_TEXTS = [f"Row {index}, café {'x' * (index % 2 * 100)}".strip() for index in range(12_000)]


def test_large_text_sequence_is_read_at_random_indices():
    texts = LazySequence(lambda position: f"Row {position}")
    assert len(open_samples(texts).draw(50, SEED)) == 50
    assert texts.access_count < 11_000


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt"])
def test_large_file_yields_complete_uniformly_distributed_rows(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    if suffix == "txt":
        write_file(path, "\r\n".join(LARGE_TEXTS))
    else:
        write_table(path, id=range(len(LARGE_TEXTS)), text=LARGE_TEXTS)
    drawn = open_samples(path).draw(200, SEED)
    assert drawn != open_samples(path).draw(200, b"another")
    assert len(set(drawn) & set(LARGE_TEXTS)) == 200
    quarters = Counter(int(text.split()[1].strip(",")) * 4 // len(LARGE_TEXTS) for text in drawn)
    assert chisquare([quarters[quarter] for quarter in range(4)]).pvalue > 0.001


@pytest.mark.parametrize("kind", ["line breaks", "utf-16", "duplicates"])
def test_large_file_is_scanned_if_byte_offsets_are_unusable(tmp_path, kind):
    texts = {
        "line breaks": [f"{text}\nmore" for text in LARGE_TEXTS],
        "duplicates": ["same"] * 12_000 + TEXTS,
    }.get(kind, LARGE_TEXTS)
    table, encoding = write_table(tmp_path / "t.csv", text=texts), "utf-16" if kind == "utf-16" else "utf-8"
    table.write_bytes(table.read_bytes().decode().encode(encoding))
    assert len(set(open_samples(table, encoding=encoding).draw(13, SEED)) & set(texts)) == 13


def write_release_source(directory, suffix):
    """Write rows of varied length, so that byte offsets often share a line or fall on adjacent ones."""
    if suffix == "images":
        for index in range(40):
            write_file(directory / f"{index % 3}/{index}.png", encode_as(make_noise_image(index)))
        return directory
    texts = [f"Row {index}, café {'x' * (index % 7 * 9)}" if index % 11 else "" for index in range(12_000)]
    if suffix == "txt":
        return write_file(directory / "t.txt", "\r\n".join(texts))
    return write_table(directory / f"t.{suffix}", id=range(len(texts)), text=texts)


# Computed with release 0.3.0. An unfinished case can be continued only if its draw is reproduced.
RELEASE_DRAW_DIGESTS = {
    "txt": "e7c28467edbfe8e2",
    "csv": "219673782c951273",
    "tsv": "02d33f0b9c4b1a2a",
    "jsonl": "28251a9aa5796be6",
    "parquet": "63edae8260200570",
    "images": "cb6b3da73bf00248",
}


@pytest.mark.parametrize("suffix", RELEASE_DRAW_DIGESTS)
def test_draw_matches_release_0_3_0(tmp_path, suffix):
    drawn = open_samples(write_release_source(tmp_path, suffix)).draw(3000, SEED)
    content = b"\0".join(sample.encode() if isinstance(sample, str) else sample.tobytes() for sample in drawn)
    assert hashlib.sha256(content).hexdigest()[:16] == RELEASE_DRAW_DIGESTS[suffix]
