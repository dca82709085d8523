from itertools import count

import pytest
from PIL import Image
from torch import nn

from sslwm.comparison.batching import generate_batches
from sslwm.constants import TextPair
from sslwm.encoders.protocol import ImageEncoder, TextEncoder, TextModelInfo
from sslwm.samples.source import NamedSample
from tests.encoders import tiny_models

TEXT_ENCODER = TextEncoder(nn.Identity(), tiny_models.build_tokenizer(), TextModelInfo(max_tokens=256))


def test_texts_are_grouped_by_token_count_and_long_ones_get_smaller_batches():
    samples = 4 * ["w1 " * 3, "x" * 500 + " w1 w1", "w1 " * 254, TextPair("w1 " * 400, "w2")]
    inputs = [NamedSample(str(index), sample) for index, sample in enumerate(samples)]
    batches = [[int(name) for name, _ in batch] for batch in generate_batches(inputs, TEXT_ENCODER, 8)]
    assert batches == [[0, 1, 4, 5, 8, 9, 12, 13], [2, 3], [6, 7], [10, 11], [14, 15]]


@pytest.mark.parametrize(
    ("sample", "encoder", "expected_count"),
    [
        ("w1", TEXT_ENCODER, 1024),
        ("x" * 90_000, TEXT_ENCODER, 12),
        (Image.new("1", (4000, 3000)), ImageEncoder(nn.Identity(), None), 3),
    ],
    ids=["short texts", "long texts", "large images"],
)
def test_a_bounded_part_of_an_endless_stream_is_read_for_a_batch(sample, encoder, expected_count):
    counter = count()
    batch = next(generate_batches((NamedSample(str(index), sample) for index in counter), encoder, 2))
    assert (len(batch), next(counter)) == (2, expected_count)
