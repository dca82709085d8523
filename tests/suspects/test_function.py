import enum
import functools
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sslwm import SslwmError
from sslwm.suspects.predictions import MAX_LABEL_LENGTH, MAX_VECTOR_WIDTH
from tests.suspects.serving import PAIRS, collect_replies, open_test_suspect, query_suspect

Mood = enum.Enum("Mood", "HAPPY")
SCORED_LABELS = [{"label": "dog", "score": 0.2}, {"label": "cat", "score": np.float32(0.8)}]


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        ("cat", "auto", "cat"),
        (np.str_("cat"), "auto", "cat"),
        (3, "auto", "3"),
        (np.int64(3), "auto", "3"),
        (3.0, "auto", "3"),
        ([3], "auto", "3"),
        (np.bool_(True), "auto", "True"),
        (Mood.HAPPY, "auto", "HAPPY"),
        (None, "auto", None),
        (SCORED_LABELS, "auto", "cat"),
        (SCORED_LABELS[1], "auto", "cat"),
        (("cat", 0.8), "auto", "cat"),
        ([("dog", 0.2), ("cat", 0.8)], "auto", "cat"),
        ([["", 0.2], ["", 0.8]], "auto", "1"),
        ({"error": 0.2, "cat": 0.8}, "auto", "cat"),
        ({"prediction": 3}, "auto", "3"),
        ({"label": "cat", "embedding": [1, 2]}, "vector", [1, 2]),
        ([1, 2.5], "auto", [1, 2.5]),
        ((np.float32(1), np.float32(2)), "auto", [1, 2]),
        (np.array([[1, 2], [3, 4]]), "auto", [2, 3]),
        (0.25, "auto", [0.25]),
        (1.0, "vector", [1]),
        ([0.1, 0.7, 0.2], "scores", "1"),
        (0.75, "scores", "1"),
    ],
)
def test_every_prediction_format_is_parsed(value, kind, expected):
    assert query_suspect(lambda batch: [value] * len(batch), ["a", "b"], answer=kind) == [expected] * 2


@pytest.mark.parametrize("reply_path", ["result.0.mood", "*.result.0.mood"])
def test_the_reply_path_selects_the_answer_of_a_function(reply_path):
    def predict(batch):
        return [{"label": "v1", "result": ({"mood": text},)} for text in batch]

    assert query_suspect(predict, ["a", "b"], reply_path=reply_path) == ["a", "b"]
    assert (
        open_test_suspect(predict, reply_path=reply_path).settings() != open_test_suspect(predict).settings()
    )


def test_an_error_message_in_place_of_a_label_is_a_failed_query():
    [reply] = collect_replies(open_test_suspect(list), ["Rate limit exceeded", "error", '{"class": 1}'])
    assert reply.answers == [None, "error", '{"class": 1}'] and "Rate limit" in reply.error


def test_the_answers_may_be_an_array_or_a_generator():
    assert query_suspect(lambda batch: np.eye(2), ["a", "b"]) == [[1, 0], [0, 1]]
    assert query_suspect(lambda batch: (pair.text_pair for pair in batch), PAIRS) == ["c", "defg", "bcdefg"]


def test_inputs_are_split_into_batches():
    assert query_suspect(lambda batch: [len(batch)] * len(batch), ["a"] * 33) == ["32"] * 32 + ["1"]
    assert query_suspect(lambda batch: [len(batch)] * len(batch), ["a"] * 3, batch_size=2) == ["2", "2", "1"]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_indexed_predictions_are_matched_to_their_inputs(is_reversed):
    batch_sizes = []

    def predict(batch):
        batch_sizes.append(len(batch))
        predictions = [{"index": index, "label": text} for index, text in enumerate(batch)]
        return predictions[::-1] if is_reversed else predictions

    assert query_suspect(predict, list("abcd"), batch_size=3) == list("abcd")
    assert batch_sizes == ([3, 1, 1, 1, 1] if is_reversed else [3, 1])


def test_a_function_may_modify_its_inputs():
    def modify_input(batch):
        image = batch.pop()
        image.paste("red", (0, 0, 2, 2))
        return ["done"]

    images = [Image.new("RGB", (2, 2))]
    assert query_suspect(modify_input, images) == ["done"]
    assert images[0].getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda batch: int("two\nlines"), "raised ValueError"),
        (lambda batch: (1 / 0 for _ in batch), "raised ZeroDivisionError"),
        (lambda batch: ["a"], "1 answers for 2 inputs"),
        (lambda batch: "ab", "a str for 2 inputs"),
        (lambda batch: None, "a NoneType"),
        (lambda batch: set(batch), "a set for 2 inputs"),
        (lambda batch: sys.exit(0), "raised SystemExit"),
        (lambda batch: [object()] * 2, "neither a label nor a vector"),
        (lambda batch: [[1, "2"]] * 2, "not an array of numbers"),
        (lambda batch: [[[1.0], [1.0, 2.0]]] * 2, "not an array of numbers"),
        (lambda batch: [[np.nan, 1]] * 2, "NaN"),
        (lambda batch: [{"winner": 3}] * 2, "not clear which field"),
        (lambda batch: ["x" * (MAX_LABEL_LENGTH + 1)] * 2, "characters long"),
        (lambda batch: np.zeros((2, MAX_VECTOR_WIDTH + 1)), "65,537 entries"),
    ],
)
def test_a_failing_function_gets_one_line_with_cause_and_remedy(function, cause):
    with pytest.raises(SslwmError, match=f"^[^\n]*{cause}[^\n]*one label, vector or list for each.$"):
        query_suspect(function, ["a", "b"])


def test_settings_name_the_function_and_hold_no_memory_address():
    class Model:
        def __call__(self, batch):
            return batch

    assert open_test_suspect(Model()).settings() == open_test_suspect(functools.partial(Model())).settings()
    assert open_test_suspect(Model()).settings()["name"].endswith(".Model")
    assert open_test_suspect(sorted).settings() != open_test_suspect(reversed).settings()


def test_a_suspect_object_is_returned_unchanged():
    suspect = open_test_suspect(sorted)
    assert open_test_suspect(suspect) is suspect


def test_module_function_is_found_in_the_current_directory(tmp_path, monkeypatch):
    (tmp_path / "my_suspect.py").write_text(
        "LIMIT = 3\ndef to_upper(batch): return [text.upper() for text in batch]\n"
    )
    monkeypatch.chdir(tmp_path)
    assert collect_replies(open_test_suspect("my_suspect:to_upper"), ["a"])[0].answers == ["A"]
    for target, cause in {
        "my_suspect:to_lower": "no attribute 'to_lower'",
        "my_suspect:LIMIT": "cannot be called",
        "absent:to_upper": "No module named",
        "my_suspect.py": "as in my_suspect.py:predict",
        "./absent": "not a URL, a model directory",
        "localhost:8000": "http://",
    }.items():
        with pytest.raises(SslwmError, match=cause):
            open_test_suspect(target)


def test_a_function_in_another_directory_imports_its_sibling_modules(tmp_path):
    (tmp_path / "labels.py").write_text("LABEL = 'cat'")
    (tmp_path / "served-model.py").write_text("from labels import LABEL\npredict = lambda batch: [LABEL]")
    assert query_suspect(f"{tmp_path}/served-model.py:predict", ["a"]) == ["cat"]


def test_opening_a_url_does_not_import_torch():
    code = (
        "import sys; from sslwm.suspects.loading import open_suspect, SuspectOptions;"
        "open_suspect('http://127.0.0.1/', 'text', SuspectOptions()); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
