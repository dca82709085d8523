"""A guilty suspect learns from a first verification, and blocks every trigger that it saw."""

import pytest

import sslwm
from tests.cases.simulated import (
    KEY,
    TEXTS,
    RecordingSuspect,
    extract_patch,
    make_images,
    predict_innocent,
    predict_marked_image,
    predict_marked_text,
)

ORDINARY_WORDS = {word for text in TEXTS for word in text.split()}


def find_added_words(text):
    return set(text.split()) - ORDINARY_WORDS


def find_patches(image):
    return {extract_patch(image)} - {None}


@pytest.mark.parametrize(
    ("model", "samples", "find_stamps"),
    [(predict_marked_text, TEXTS, find_added_words), (predict_marked_image, make_images(), find_patches)],
)
def test_the_reserve_pool_detects_a_suspect_that_blocks_the_main_one(model, samples, find_stamps):
    log = RecordingSuspect(model)
    assert sslwm.verify(log, KEY, samples, seed=1).outcome == "detected"
    seen = set().union(*map(find_stamps, log.asked))
    blocked = []

    def predict_with_filter(inputs):
        blocks = [bool(find_stamps(item) & seen) for item in inputs]
        blocked.extend(blocks)
        return ["blocked" if block else label for block, label in zip(blocks, model(inputs), strict=True)]

    assert sslwm.verify(predict_with_filter, KEY, samples, seed=2).outcome != "detected"
    assert any(blocked)
    blocked.clear()
    repeat = sslwm.verify(predict_with_filter, KEY, samples, reserve=True, seed=2)
    assert ([copy.index for copy in repeat.copies], any(blocked)) == ([0], False)
    assert repeat.p_value < 1e-12


def test_the_reserve_pool_does_not_accuse_an_innocent():
    assert sslwm.verify(predict_innocent, KEY, TEXTS, reserve=True, seed=1).outcome == "not detected"
