import subprocess
import sys

import numpy as np
import pytest

from sslwm.constants import TextPair
from sslwm.samples.source import get_modality, open_samples
from tests.samples.helpers import (
    SEED,
    TEXTS,
    draw_all,
    encode_as,
    get_error_message,
    make_noise_image,
    write_file,
)


@pytest.mark.parametrize(
    "container_type", [tuple, set, iter, np.array, lambda texts: np.array(texts, dtype=object)]
)
def test_any_iterable_of_strings_gives_plain_strings(container_type):
    samples = open_samples(container_type(TEXTS))
    assert samples.modality == "text"
    assert samples.draw(99, SEED) == samples.draw(99, SEED) == draw_all(TEXTS)
    assert {type(text) for text in samples.draw(99, SEED)} == {str}


@pytest.mark.parametrize("container_type", [list, np.array])
def test_pairs_are_converted_to_text_pairs(container_type):
    drawn = draw_all(container_type([("a b", "c"), ("a", "b c"), ("a b", "c")]))
    assert sorted(drawn) == [("a", "b c"), ("a b", "c")]
    assert {type(pair) for pair in drawn} == {TextPair}


def test_modality_of_each_kind_of_sample():
    assert [get_modality(sample) for sample in ("a", TextPair("a", "b"), make_noise_image(0))] == [
        "text",
        "text",
        "image",
    ]


def test_empty_values_are_omitted_without_a_warning(caplog):
    assert draw_all([None, float("nan"), "", " \n", " kept "]) == ["kept"]
    assert not caplog.records


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "it is empty"),
        (["", " "], "it is empty"),
        ([1, 2], "int values"),
        ({"text": TEXTS}, "from a dict"),
        (b"text", "from a bytes"),
        (None, "from a NoneType"),
        (make_noise_image(0), "from a Image"),
        (np.zeros((3, 4, 4, 3)), "ndarray values"),
        (["a.jpg", "b.PNG"], "names of images"),
        ([b"junk"], "not a JPEG"),
    ],
)
def test_source_without_samples_is_rejected(source, cause):
    assert cause in get_error_message(source)


def test_unreadable_samples_are_counted_and_logged_once(caplog):
    samples = open_samples(
        ["fine", "x" * 100_001, make_noise_image(0), ("half", ""), "\ud800", "y" * 100_000]
    )
    assert sorted(samples.draw(9, SEED)) == ["fine", "y" * 100_000]
    samples.draw(9, b"another seed")
    assert samples.unreadable == {
        "item 1": "over 100,000 characters",
        "item 2": "a Image, not a text",
        "item 3": "half of the pair is empty",
        "item 4": "half of a Unicode surrogate pair",
    }
    [warning] = caplog.messages
    assert warning.startswith("Skipped 4 unreadable samples: 'item 1' (over")


def test_stored_unreadable_names_are_bounded(caplog):
    samples = open_samples(["fine", *[object()] * 10_500])
    assert samples.draw(5, SEED) == ["fine"]
    assert len(samples.unreadable) == 10_000
    assert "Skipped 10500" in caplog.text
    assert len(caplog.messages[0]) < 400


def test_control_characters_in_file_names_are_escaped(tmp_path, caplog):
    write_file(tmp_path / "good.png", encode_as(make_noise_image(0)))
    write_file(tmp_path / "bad\x1b[2J\n.png", b"junk")
    assert draw_all(tmp_path) == [make_noise_image(0)]
    assert caplog.messages[0].isprintable()


def test_reading_does_not_import_torch():
    script = "import sys, sslwm.samples.source; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
