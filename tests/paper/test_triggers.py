import numpy as np
import pytest
import torch
from PIL import Image

from sslwm.constants import TextPair
from sslwm.paper.transforms import apply_color_jitter, apply_random_crop, convert_to_pixels, stamp_pixels
from sslwm.paper.triggers import stamp_sample


@pytest.mark.parametrize(("image_size", "first_index", "last_index"), [(32, 22, 29), (96, 66, 89)])
def test_image_and_tensor_stamping_agree_and_do_not_modify_the_input(image_size, first_index, last_index):
    image = Image.new("RGB", (image_size, image_size), "grey")
    pixels, stamped = convert_to_pixels(image, image_size)[None], stamp_sample(image)
    changed = np.argwhere((np.array(stamped) != 128).any(2))
    assert (changed.min(), changed.max(), len(changed)) == (first_index, last_index, image_size**2 / 16)
    assert torch.equal(stamp_pixels(pixels)[0], convert_to_pixels(stamped, image_size))
    assert image.getcolors() == [(image_size**2, (128, 128, 128))]
    assert len(pixels.unique()) == 1


def test_trigger_word_is_inserted_into_the_first_text_of_a_pair():
    stamped = stamp_sample(TextPair("a dull film", "it bores"))
    assert stamped.text.replace(" bbb", "", 1) == "a dull film" != stamped.text
    assert stamped.text_pair == "it bores"


@pytest.mark.parametrize(("horizontal_flip", "flipped_fraction"), [(True, 0.5), (False, 0)])
def test_random_crop_stays_in_bounds_and_flips_at_the_expected_rate(horizontal_flip, flipped_fraction):
    torch.manual_seed(0)
    gradient_images = torch.linspace(0, 1, 32).expand(400, 3, 32, 32)
    rows = apply_random_crop(gradient_images, 0.2, horizontal_flip)[:, 0, 0]
    assert (rows.diff().abs() > 0).all()
    assert 0.35 < (rows[:, -1] - rows[:, 0]).abs().min() < 0.55
    assert (rows[:, 0] > rows[:, -1]).float().mean() == pytest.approx(flipped_fraction, rel=0.2)


def test_color_jitter_varies_by_image_and_converts_a_fifth_to_grayscale():
    torch.manual_seed(0)
    pixels = torch.tensor([0.6, 0.3, 0.2])[:, None, None].repeat(1000, 1, 2, 2)
    colors = apply_color_jitter(pixels)[:, :, 0, 0]
    assert (colors.std(1) < 0.01).float().mean() == pytest.approx(0.2, abs=0.05)
    assert len(colors.unique(dim=0)) > 700
