import datasets
import pytest

from tests.samples.helpers import TEXTS, draw_all, get_error_message, make_noise_image, write_table


def build_dataset(texts):
    return datasets.Dataset.from_dict({"text": texts, "label": [0] * len(texts)})


def test_saved_dataset_is_read_without_its_cache_files(tmp_path, caplog):
    build_dataset(TEXTS).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert draw_all(tmp_path) == draw_all(TEXTS)
    assert "Not read" not in caplog.text


def test_saved_dataset_dict_concatenates_its_splits(tmp_path, caplog):
    datasets.DatasetDict(train=build_dataset(TEXTS[:8]), test=build_dataset(TEXTS[8:])).save_to_disk(tmp_path)
    assert draw_all(tmp_path) == draw_all(TEXTS)
    assert draw_all(tmp_path / "test") == draw_all(TEXTS[8:])
    assert "Not read" not in caplog.text


def test_saved_image_dataset_yields_its_images(tmp_path):
    images = [make_noise_image(index) for index in range(10)]
    datasets.Dataset.from_dict({"image": images, "label": range(10)}).save_to_disk(tmp_path, num_shards=2)
    assert draw_all(tmp_path) == draw_all(images)


def test_saved_dataset_with_a_missing_shard_is_refused(tmp_path):
    build_dataset(TEXTS).save_to_disk(tmp_path, num_shards=2)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    assert "data-00001-of-00002.arrow" in get_error_message(tmp_path)


@pytest.mark.parametrize("suffix", ["arrow", "feather"])
def test_stream_and_file_formats_are_read_and_truncation_is_refused(tmp_path, suffix):
    path = write_table(tmp_path / f"t.{suffix}", text=TEXTS)
    assert draw_all(path) == draw_all(TEXTS)
    path.write_bytes(path.read_bytes()[:-30])
    assert "damaged" in get_error_message(path)
