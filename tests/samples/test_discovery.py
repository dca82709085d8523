import gzip
import json
import os

import pytest

from sslwm.errors import SslwmError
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
)


def test_image_directory_ignores_hidden_files_captions_and_metadata(tmp_path, caplog):
    names = ["A.PNG", "b/c/d.Tiff", "e.jpg", "été 写真/f.png"]
    for index, name in enumerate(names):
        write_file(tmp_path / name, encode_as(make_noise_image(index)))
        write_file(tmp_path / f"{name}.txt", "a caption")
    for name in (".DS_Store", "._A.PNG", "__MACOSX/A.PNG", ".cache/g.png", "Thumbs.db", "README.md"):
        write_file(tmp_path / name, b"\0binary")
    write_table(tmp_path / "labels.csv", file_name=names)
    write_table(tmp_path / "metadata.parquet", file_name=names)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    assert draw_all(str(tmp_path)) == draw_all([make_noise_image(index) for index in range(len(names))])
    assert not caplog.records


def test_unreadable_images_are_skipped_and_reported(tmp_path):
    for index in range(6):
        write_file(tmp_path / f"{index}.png", encode_as(make_noise_image(index)))
    write_file(tmp_path / "cut.png", encode_as(make_noise_image(9))[:100])
    write_file(tmp_path / "empty.jpg", b"")
    write_file(tmp_path / "phone.HEIC", b"....ftypheic")
    (tmp_path / "gone.png").symlink_to("nowhere")
    samples = open_samples(tmp_path)
    assert [len(samples.draw(count, SEED)) for count in (6, 7)] == [6, 6]
    assert set(samples.unreadable) == {
        str(tmp_path / name) for name in ("cut.png", "empty.jpg", "phone.HEIC", "gone.png")
    }


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_dataset_directory_concatenates_its_tables(tmp_path, suffix):
    write_table(tmp_path / f"train.{suffix}", text=TEXTS[:7])
    write_table(tmp_path / f"data/test.{suffix}", text=TEXTS[7:])
    for name in ("classes.txt", "README.md", "LICENSE.txt", "notes.txt", "logo.png"):
        write_file(tmp_path / name, "not a sample")
    assert draw_all(tmp_path) == draw_all(TEXTS)


def test_many_small_text_files_are_one_sample_each(tmp_path):
    for index, text in enumerate(TEXTS):
        write_file(tmp_path / f"{index}.txt", f"\ufeff{text}\r\nThe end\r\n")
    write_file(tmp_path / "book.txt", "x" * 200_000)
    write_file(tmp_path / "README.txt", "not a sample")
    write_table(tmp_path / "scores.csv", n=[1])
    samples = open_samples(tmp_path)
    assert samples.draw(99, SEED) == draw_all([f"{text}\nThe end" for text in TEXTS])
    assert samples.unreadable == {str(tmp_path / "book.txt"): "over 100,000 characters"}


@pytest.mark.parametrize(("files", "repeat_count"), [(2, 1), (9, 40)], ids=["few", "large"])
def test_few_or_large_text_files_have_a_sample_on_each_line(tmp_path, files, repeat_count):
    for index in range(files):
        write_file(tmp_path / f"{index}.txt", "\n".join(TEXTS * repeat_count))
    assert draw_all(tmp_path) == draw_all(TEXTS)


def test_paths_without_samples_are_refused(tmp_path):
    for missing in (tmp_path / "missing", "", "a text,\nnot a path" * 500):
        assert "no file or directory" in get_error_message(missing)
    assert "no images, texts or tables" in get_error_message(tmp_path)
    assert ".parquet, .csv" in get_error_message(write_file(tmp_path / "sheet.ods", "cells"))
    assert "--pair-column" in get_error_message(write_file(tmp_path / "t.txt", "words"), pair_column="b")


def test_file_deleted_after_opening_raises_a_one_line_error(tmp_path):
    file = write_file(tmp_path / "t.txt", "words")
    samples = open_samples(file)
    file.unlink()
    with pytest.raises(SslwmError, match=r"Cannot read .*t\.txt.*No such file"):
        samples.draw(1, SEED)


IMAGES = [make_noise_image(index) for index in range(10)]
IMAGE_NAMES = [f"photo {index}.png" for index in range(10)]
DOCUMENTATION = "\n".join(f"This is line {index} of the documentation" for index in range(30))


def write_images(directory):
    for name, image in zip(IMAGE_NAMES, IMAGES, strict=True):
        write_file(directory / name, encode_as(image))


@pytest.mark.parametrize("name", ["DATASHEET.md", "OVERVIEW.md", "README_en.txt", "CITATION.txt"])
def test_documentation_is_not_read_beside_a_compressed_table(tmp_path, name):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
    write_file(tmp_path / "train.jsonl.gz", gzip.compress(lines.encode()))
    write_file(tmp_path / name, DOCUMENTATION)
    assert draw_all(tmp_path) == draw_all(TEXTS)


@pytest.mark.parametrize("name", ["train.xls", "train.zip", "train.json", "annotations.csv", "train.tar"])
@pytest.mark.parametrize("text_name", ["about.txt", "about.md"])
def test_text_file_is_not_read_in_place_of_unread_data(tmp_path, name, text_name):
    write_file(tmp_path / name, '{"data": [{"text": "a review"}]}')
    write_file(tmp_path / text_name, DOCUMENTATION)
    assert name in get_error_message(tmp_path)


@pytest.mark.parametrize("name", ["reviews.csv", "reviews.parquet", "reviews.txt"])
def test_images_beside_unrelated_texts_are_ambiguous(tmp_path, name):
    write_images(tmp_path)
    path = tmp_path / name
    if path.suffix == ".txt":
        write_file(path, "\n".join(TEXTS))
    else:
        write_table(path, review=TEXTS)
        assert draw_all(tmp_path, column="review") == draw_all(TEXTS)
    assert all(part in get_error_message(tmp_path) for part in ("ambiguous", name, "photo 0.png", "--column"))
    assert draw_all(path) == draw_all(TEXTS)
    assert draw_all(tmp_path / "*.png") == draw_all(IMAGES)


def test_documents_beside_a_table_are_ambiguous(tmp_path):
    for index, text in enumerate(TEXTS):
        write_file(tmp_path / f"notes/{index}.txt", text)
    write_table(tmp_path / "train.csv", text=TEXTS)
    assert "ambiguous" in get_error_message(tmp_path)


def test_files_that_annotate_images_do_not_make_a_directory_ambiguous(tmp_path, caplog):
    write_images(tmp_path / "images")
    stems = [name.removesuffix(".png") for name in IMAGE_NAMES]
    write_table(tmp_path / "captions.parquet", image=IMAGE_NAMES, caption=TEXTS[:10])
    write_table(tmp_path / "train.csv", id=stems, breed=["border collie"] * 10)
    write_table(tmp_path / "scores.csv", score=range(10))
    write_file(tmp_path / "train.txt", "\n".join(f"images/{name} 3" for name in IMAGE_NAMES))
    write_file(tmp_path / "instances.json", json.dumps({"images": IMAGE_NAMES}))
    write_file(tmp_path / "class_names.json", json.dumps(list("abcdefghij")))
    write_file(tmp_path / "food-101.tar.gz", b"not opened")
    assert draw_all(tmp_path) == draw_all(IMAGES)
    assert "Not read" in caplog.text
    assert draw_all(tmp_path, column="caption") == draw_all(TEXTS[:10])


def test_tables_of_different_formats_are_read_together(tmp_path, caplog):
    for index, suffix in enumerate(["parquet", "csv", "json", "xlsx"]):
        write_table(tmp_path / f"part-{index}.{suffix}", text=TEXTS[index::4])
    assert draw_all(tmp_path) == draw_all(TEXTS)
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("submission.csv", "id,label\n1,0\n"),
        ("sources.csv", "origin\nA public web forum\n"),
        ("class_names.json", '["negative", "positive"]'),
        ("config.json", '{\n"name": "reviews"\n}'),
        ("train.csv", "text\nan export of train.parquet\n"),
        ("extra.xls", "cells"),
        ("train.png", "a plot"),
        ("annotations.csv", "text\na remark\n"),
    ],
)
def test_unread_data_file_is_named_in_a_warning(tmp_path, caplog, name, content):
    write_table(tmp_path / "train.parquet", text=TEXTS)
    write_file(tmp_path / name, content)
    assert draw_all(tmp_path) == draw_all(TEXTS)
    [warning] = caplog.messages
    assert name in warning


def test_tables_with_different_inputs_are_ambiguous(tmp_path):
    write_table(tmp_path / "texts/train.csv", text=TEXTS)
    write_table(tmp_path / "texts/topics.csv", description=DOCUMENTATION.splitlines())
    write_table(tmp_path / "mixed/a.parquet", image=[encode_as(image) for image in IMAGES])
    write_table(tmp_path / "mixed/b.parquet", text=TEXTS)
    for directory in (tmp_path / "texts", tmp_path / "mixed"):
        assert "--column" in get_error_message(directory)
        assert draw_all(directory, column="text") == draw_all(TEXTS)
