import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sslwm.audit.task import read_task
from sslwm.constants import TextPair
from sslwm.errors import SslwmError
from tests.audit.image_task import make_image_cell

TEXTS, LABELS = ["a b", "c d", "e f"], [0, 1, 0]
VALID_COLUMNS = {"text": TEXTS, "label": LABELS}
IMAGE_CELL = make_image_cell(Image.new("RGB", (32, 32), "red"))


def write_splits(directory, train, test=None):
    for split, columns in (("train", train), ("test", test or train)):
        pq.write_table(pa.table(columns), directory / f"{split}.parquet")
    return directory


def test_string_labels_get_the_same_indices_in_both_splits(tmp_path):
    train, test = (
        {"text": TEXTS, "label": ["yes", "no", "yes"]},
        {"text": TEXTS, "label": ["yes", "yes", "maybe"]},
    )
    task = read_task(write_splits(tmp_path, train, test), 10, 10)
    assert (task.train_labels.tolist(), task.test_labels.tolist(), task.class_count) == (
        [2, 1, 2],
        [2, 2, 0],
        3,
    )


def test_a_sorted_task_is_subsampled_from_all_rows_with_their_labels(tmp_path):
    indices = range(1000)
    write_splits(
        tmp_path,
        {"text": [f"row {index}" for index in indices], "label": [index // 250 for index in indices]},
    )
    task = read_task(tmp_path, 60, 20)
    assert (len(task.train), len(task.test), task.class_count) == (60, 20, 4)
    assert [int(text[4:]) // 250 for text in task.train] == task.train_labels.tolist()
    same_digest, other_digest = (read_task(tmp_path, limit, 20).compute_digest() for limit in (60, 61))
    assert task.compute_digest() == same_digest != other_digest


def test_text_pairs_are_read(tmp_path):
    task = read_task(write_splits(tmp_path, VALID_COLUMNS | {"text_pair": ["g", "h", "i"]}), 10, 10)
    assert task.train[1] == TextPair("c d", "h")


def test_unreadable_and_unlabelled_rows_are_skipped_with_a_warning(tmp_path, caplog):
    cells = [{"bytes": b"damaged", "path": None}, *[IMAGE_CELL] * 4]
    task = read_task(write_splits(tmp_path, {"image": cells, "label": [0, None, -1, 7, 3]}), 10, 10)
    assert (task.modality, task.train_labels.tolist()) == ("image", [1, 0])
    assert "Skipped 3 of the rows" in caplog.text
    assert all(part in caplog.text for part in ("train.parquet row 0' (not a JPEG", "row 2' (no label)"))


@pytest.mark.parametrize(
    "labels",
    [[0.0, 1.0, 0.0, float("nan")], ["caf\u00e9", " tea ", "cafe\u0301 ", ""]],
    ids=["floats", "unnormalized strings"],
)
def test_a_task_saved_from_a_data_frame_is_read(tmp_path, labels):
    expected = read_task(write_splits(tmp_path, VALID_COLUMNS), 10, 10).compute_digest()
    columns = {"Sentence ": [*TEXTS, "unlabelled"], "LABEL": labels}
    assert read_task(write_splits(tmp_path, columns), 10, 10).compute_digest() == expected


def test_labels_that_differ_only_in_case_stay_distinct_with_a_warning(tmp_path, caplog):
    columns = {"text": TEXTS, "label": ["good", "Good", "bad"]}
    assert read_task(write_splits(tmp_path, columns), 10, 10).class_count == 3
    assert "['Good', 'good']" in caplog.text


@pytest.mark.parametrize("modality", ["image", "text"])
def test_the_model_s_modality_selects_between_images_and_captions(tmp_path, modality):
    write_splits(tmp_path, VALID_COLUMNS | {"image": [IMAGE_CELL] * 3})
    assert read_task(tmp_path, 10, 10, modality).modality == modality


@pytest.mark.parametrize(
    "columns",
    [
        {"idx": [0, 1, 2], "sentence": TEXTS, "label": LABELS, "label_text": ["no", "yes", "no"]},
        {"sentence": ["x", "y", "z"], "title": ["x", "y", "z"], **VALID_COLUMNS},
    ],
    ids=["alias beside metadata", "documented name beside other texts"],
)
def test_an_unambiguous_input_column_is_read(tmp_path, columns):
    assert read_task(write_splits(tmp_path, columns), 10, 10).train == TEXTS


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ({"text": TEXTS}, VALID_COLUMNS, "Give it 'label'"),
        ({"label": LABELS}, VALID_COLUMNS, "'image' or 'text'"),
        (VALID_COLUMNS | {"label": [1, 1, 1]}, VALID_COLUMNS, "only one class"),
        (VALID_COLUMNS | {"label": [-1, 0, 1]}, VALID_COLUMNS, "may be a class or mean unlabelled"),
        (VALID_COLUMNS | {"label": [-1, 1, 1]}, VALID_COLUMNS, "may be a class or mean unlabelled"),
        (VALID_COLUMNS | {"label": [0.5, 1.5, 2.5]}, VALID_COLUMNS, "float labels"),
        (VALID_COLUMNS, VALID_COLUMNS | {"label": [-1, -1, -1]}, "no row with both"),
        (VALID_COLUMNS, VALID_COLUMNS | {"label": ["0", "1", "0"]}, "no label in common"),
        (VALID_COLUMNS, VALID_COLUMNS | {"text_pair": TEXTS}, "different kinds"),
        (VALID_COLUMNS | {"Label": [1, 0, 1]}, None, "only one column named 'label'"),
        (VALID_COLUMNS | {"Text": TEXTS}, None, "only one column named 'text'"),
        (VALID_COLUMNS | {"image": [IMAGE_CELL] * 3}, None, "either the image column or the text column"),
        ({"question": TEXTS, "sentence": TEXTS, "label": LABELS}, None, "Rename the input column to 'text'"),
        ({"img": [IMAGE_CELL] * 3, "mask": [IMAGE_CELL] * 3, "label": LABELS}, None, "column to 'image'"),
    ],
)
def test_an_invalid_or_ambiguous_task_is_rejected_in_one_line(tmp_path, train, test, message):
    with pytest.raises(SslwmError, match=message) as error:
        read_task(write_splits(tmp_path, train, test), 10, 10)
    assert "\n" not in str(error.value) and "--column" not in str(error.value)


def test_a_missing_or_damaged_file_is_named(tmp_path):
    (write_splits(tmp_path, VALID_COLUMNS) / "test.parquet").unlink()
    with pytest.raises(SslwmError, match=r"no file at .*test\.parquet"):
        read_task(tmp_path, 10, 10)
    (tmp_path / "test.parquet").write_text("text,label")
    with pytest.raises(SslwmError, match=r"test\.parquet is damaged"):
        read_task(tmp_path, 10, 10)
