import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sslwm.triggers.image import Patch
from sslwm.triggers.pool import Pool
from tests.keys.helpers import create_key

POOL = Pool(create_key().derive_pool_seed("image"), "image")
BACKGROUND = (10, 20, 30)
placement_seeds = st.integers(0, 2**16)


@pytest.mark.parametrize(
    ("size", "placement_seed", "expected"),
    [
        ((32, 32), 0, "d98313eac53e24e10ebf53b67a1e02db00932be4eccb17e7f5cbba4ba20452f6"),
        ((301, 224), 12345, "0b988563bdc46914bcc7164ddb91835bf9c6ec9a216492e2a32431899c4c6702"),
        ((50, 99), 65535, "a094745e9c5cccb628d4a0cba137e2306dd5c0d278d75fefd1ccf697585d8257"),
    ],
)
def test_fixed_vectors(size, placement_seed, expected):
    stamped = POOL.stamp(Image.new("RGB", size, BACKGROUND), 3, placement_seed)
    assert hashlib.sha256(stamped.tobytes()).hexdigest() == expected


def test_colors_are_row_major_with_red_as_the_high_bit():
    image = Patch((4, 2, 1, 7, 6, *[0] * 11)).render(8, 8)
    corners = [image.getpixel(coordinates) for coordinates in ((0, 0), (2, 0), (4, 0), (7, 1), (0, 2))]
    assert corners == [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (255, 255, 0)]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 127), st.integers(16, 300))
def test_a_large_stamp_has_no_sharp_edge_and_keeps_its_contrast(trigger_index, patch_size):
    pixels = np.array(POOL.triggers[trigger_index].render(patch_size, patch_size), dtype=int)
    assert (
        max(np.abs(np.diff(pixels, axis=axis)).max() for axis in (0, 1))
        <= 1.6 * 255 / (patch_size / 4 - 1) + 2
    )
    assert pixels.min() == 0 and pixels.max() >= 250


@settings(derandomize=True, deadline=None)
@given(st.integers(32, 300), st.integers(32, 300), placement_seeds)
def test_both_complete_patches_survive_a_center_crop(width, height, placement_seed):
    stamped = np.array(POOL.stamp(Image.new("RGB", (width, height), BACKGROUND), 0, placement_seed))
    rows, columns = np.nonzero((stamped != BACKGROUND).any(axis=2))
    short_side = min(width, height)
    assert len(rows) == 2 * round(short_side / 4) ** 2
    for pixels, length in ((rows, height), (columns, width)):
        assert np.abs(pixels + 0.5 - length / 2).max() <= 0.875 * short_side / 2 + 1


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["RGB", "L", "P", "RGBA"]), st.integers(1, 40), st.integers(1, 40), placement_seeds)
def test_any_image_gives_an_rgb_copy_of_its_size(mode, width, height, placement_seed):
    image = Image.new("RGB", (width, height), BACKGROUND).convert(mode)
    before = image.copy()
    stamped = POOL.stamp(image, 0, placement_seed)
    assert (stamped.mode, stamped.size, image) == ("RGB", image.size, before)
    assert stamped != image.convert("RGB")


def test_a_pool_rejects_the_other_modality():
    with pytest.raises(TypeError, match="str"):
        POOL.stamp("text", 0, 0)
    with pytest.raises(TypeError, match="Image"):
        Pool(b"seed", "text").stamp(Image.new("RGB", (8, 8)), 0, 0)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 127), placement_seeds)
def test_the_patch_appears_unmirrored_with_or_without_a_horizontal_flip(trigger_index, placement_seed):
    stamped = np.array(POOL.stamp(Image.new("RGB", (32, 32), BACKGROUND), trigger_index, placement_seed))
    patch = np.array(POOL.triggers[trigger_index].render(8, 8))
    for pixels in (stamped, stamped[:, ::-1]):
        windows = np.lib.stride_tricks.sliding_window_view(pixels, patch.shape)
        assert (windows == patch).all(axis=(3, 4, 5)).any()
