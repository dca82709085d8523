import json

import pytest

from sslwm.samples import sampling, tar_reader
from sslwm.samples.source import open_samples
from tests.samples.helpers import (
    SEED,
    TEXTS,
    draw_all,
    encode_as,
    get_error_message,
    make_noise_image,
    write_file,
    write_table,
    write_tar,
)

IMAGES = [make_noise_image(index) for index in range(len(TEXTS))]


def build_members(indices):
    """Return WebDataset members: an image in one of two formats, a caption, a class and metadata."""
    members = {}
    for index in indices:
        extension = "png" if index % 2 else "bmp"
        members[f"./{index:04}.{extension}"] = encode_as(IMAGES[index], extension)
        members[f"./._{index:04}.{extension}"] = b"resource fork"
        members[f"./{index:04}.txt"] = TEXTS[index]
        members[f"./{index:04}.cls"] = "1"
        members[f"./{index:04}.json"] = json.dumps({"caption": TEXTS[index], "source": "web"})
    return members


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tgz"])
def test_shards_yield_images_by_default_and_captions_on_request(tmp_path, caplog, suffix):
    write_tar(tmp_path / f"train-000.{suffix}", build_members(range(7)))
    write_tar(tmp_path / f"train-001.{suffix}", build_members(range(7, 12)))
    assert draw_all(tmp_path) == draw_all(tmp_path / "train-*") == draw_all(IMAGES)
    assert draw_all(tmp_path, column="txt") == draw_all(tmp_path, column="caption") == draw_all(TEXTS)
    assert draw_all(tmp_path, column="caption", pair_column="source") == draw_all(
        [(text, "web") for text in TEXTS]
    )
    assert "--pair-column" in get_error_message(tmp_path, column="txt", pair_column="cls")
    assert not caplog.records


@pytest.mark.parametrize("extension", ["txt", "json"])
def test_text_shard_yields_its_texts(tmp_path, extension):
    contents = TEXTS if extension == "txt" else [json.dumps({"text": text, "id": 1}) for text in TEXTS]
    members = {f"{index}.{extension}": content for index, content in enumerate(contents)}
    assert draw_all(write_tar(tmp_path / "t.tar", members | {"README.txt": "Not a sample"})) == draw_all(
        TEXTS
    )


def test_metadata_tables_of_shards_are_not_read(tmp_path):
    write_tar(tmp_path / "00000.tar", build_members(range(12)))
    write_table(tmp_path / "00000.parquet", caption=TEXTS)
    write_file(tmp_path / "00000_stats.json", json.dumps({"count": 12}, indent=1))
    assert draw_all(tmp_path) == draw_all(IMAGES)


def test_several_images_per_sample_require_the_column_option(tmp_path):
    members = {}
    for index, image in enumerate(IMAGES):
        members |= {f"{index}.png": encode_as(image), f"{index}.mask.png": encode_as(IMAGES[0])}
    path = write_tar(tmp_path / "t.tar", members)
    assert all(part in get_error_message(path) for part in ("'mask.png'", "--column"))
    assert draw_all(path, column="png") == draw_all(IMAGES)


@pytest.mark.parametrize("name", ["train.csv", "inner.tar"])
def test_tables_and_archives_inside_an_archive_are_refused(tmp_path, name):
    path = write_tar(tmp_path / "t.tar", {name: "content", "about.txt": "A description"})
    assert all(part in get_error_message(path) for part in (name, "Extract it"))


def test_truncated_or_corrupt_archive_is_refused(tmp_path):
    path = write_tar(tmp_path / "t.tar", build_members(range(12)))
    content = path.read_bytes()
    header_offset = content.index(b"./0005.txt")
    assert "damaged" in get_error_message(write_file(path, content[: header_offset + 520]))
    assert "damaged" in get_error_message(write_file(path, content.replace(b"./0005.txt", b"./0005.txX")))


def test_oversized_member_is_skipped_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_reader, "MAX_MEMBER_BYTES", 10)
    samples = open_samples(write_tar(tmp_path / "t.tar", {"1.txt": "short", "2.txt": "x" * 11}))
    assert samples.draw(9, SEED) == ["short"]
    assert list(samples.unreadable.values()) == ["over 10 bytes"]


def test_draw_from_many_large_shards_opens_only_as_many_as_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SCAN_BUDGET_BYTES", 1000)
    for shard in range(20):
        write_tar(tmp_path / f"{shard:02}.tar", {f"{index}.txt": f"{shard} {index}" for index in range(10)})
    samples = open_samples(tmp_path)
    first_shards, second_shards = (
        {text.split()[0] for text in samples.draw(80, seed)} for seed in (b"1", b"2")
    )
    assert len(first_shards) == len(second_shards) == sampling.MIN_SCANNED_SHARDS
    assert first_shards != second_shards
    assert len(samples.draw(200, SEED)) == 200
