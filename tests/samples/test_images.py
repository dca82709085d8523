import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from sslwm.samples.images import convert_to_image
from sslwm.samples.rows import SampleDecodeError
from tests.samples.helpers import encode_as, make_noise_image

PHOTO = make_noise_image(1)
GRAY = PHOTO.convert("L")
PALETTE = PHOTO.quantize(64)
GRAY_PIXELS = np.array(GRAY)


@pytest.mark.parametrize(
    ("saved", "format", "expected"),
    [
        *((PHOTO, format, PHOTO) for format in ("PNG", "TIFF", "BMP", "PPM", "WEBP")),
        (GRAY, "PNG", GRAY),
        (GRAY.convert("LA"), "PNG", GRAY),
        (GRAY.convert("1"), "PNG", GRAY.convert("1")),
        (PALETTE, "PNG", PALETTE),
        (PALETTE, "GIF", PALETTE),
        (PHOTO.convert("RGBA"), "PNG", PHOTO),
        (PHOTO.convert("CMYK"), "TIFF", PHOTO),
        *(
            (Image.fromarray(GRAY_PIXELS.astype("u2") * 257), format, GRAY)
            for format in ("PNG", "TIFF", "PPM")
        ),
        (Image.fromarray((GRAY_PIXELS.astype("u2") * 257).astype(">u2")), "TIFF", GRAY),
        (Image.fromarray(GRAY_PIXELS.astype("i4")), "TIFF", GRAY),
        (Image.fromarray(GRAY_PIXELS.astype("f4") / 255), "TIFF", GRAY),
        (make_noise_image(2, (1, 1)), "PNG", make_noise_image(2, (1, 1))),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_pixels_are_preserved_in_every_mode_and_format(saved, format, expected):
    for value in (saved, encode_as(saved, format, lossless=True)):
        image = convert_to_image(value, 448)
        assert (image.mode, image.tobytes()) == ("RGB", expected.convert("RGB").tobytes())


def test_a_cmyk_jpeg_keeps_its_colour():
    file = encode_as(Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK"), "JPEG")
    assert convert_to_image(file, 448).getpixel((8, 8)) == pytest.approx((200, 40, 90), abs=3)


def test_transparent_pixels_are_white():
    transparent = Image.new("RGBA", (2, 2), (9, 9, 9, 0))
    for file in (encode_as(transparent), encode_as(Image.new("P", (2, 2)), transparency=0)):
        assert convert_to_image(file, 448).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied_and_metadata_is_removed(tmp_path, format):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "someone"})
    file = tmp_path / "photo"
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(file, format, exif=exif, lossless=True)
    with Image.open(file) as opened:
        for image in (convert_to_image(file, 448), convert_to_image(opened, 448)):
            assert image == PHOTO
            assert not image.getexif()


def test_input_image_is_not_modified_or_aliased():
    original = make_noise_image(3, (40, 30))
    original.info["comment"] = b"mine"
    before = original.copy()
    for max_side in (10, 448):
        image = convert_to_image(original, max_side)
        image.paste("red", (0, 0, 5, 5))
        assert (image.info, original) == ({}, before)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    ("size", "expected"),
    [((320, 240), (40, 30)), ((240, 480), (30, 60)), ((20, 25), (20, 25)), ((9000, 3), (120, 3))],
)
def test_sizes_are_bounded_and_never_enlarged(size, expected, format):
    assert convert_to_image(encode_as(Image.new("RGB", size), format), 30).size == expected


def test_elongated_image_is_center_cropped():
    image = Image.new("RGB", (6000, 60), "blue")
    image.paste("red", (2800, 0, 3200, 60))
    assert convert_to_image(image, 30).getcolors() == [(120 * 30, (255, 0, 0))]


@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    file = encode_as(PHOTO)
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    with pytest.raises(SampleDecodeError, match="over 64,000,000 pixels"):
        convert_to_image(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:], 448)


def test_postscript_is_rejected():
    with pytest.raises(SampleDecodeError, match="not a JPEG"):
        convert_to_image(encode_as(PHOTO, "EPS"), 448)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.integers(0, 400), st.binary(max_size=4), st.booleans()
)
def test_corrupt_file_yields_an_image_or_a_decode_error(format, offset, corruption, is_truncated):
    file = encode_as(PHOTO, format)
    try:
        image = convert_to_image(
            file[:offset] + corruption + (b"" if is_truncated else file[offset + len(corruption) :]), 8
        )
    except SampleDecodeError as cause:
        assert len(str(cause).splitlines()) == 1
    else:
        assert image.mode == "RGB"
        assert min(image.size) <= 8


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


@pytest.mark.parametrize(
    ("pixels", "format"),
    [
        *(
            ((RAMP * (2**bits - 1)).round().astype("u2"), format)
            for bits in (8, 10, 12, 14)
            for format in ("PNG", "TIFF")
        ),
        ((RAMP * 4095).round().astype("i4"), "TIFF"),
        ((RAMP * 4000 - 1000).round().astype("i4"), "TIFF"),
        *(
            ((RAMP * scale + shift).astype("f4"), "TIFF")
            for scale, shift in [(2, -1), (1.2, 0), (1e-3, 0), (1e6, 0)]
        ),
    ],
    ids=lambda value: (
        value if isinstance(value, str) else f"{value.dtype} {value.min():g} to {value.max():g}"
    ),
)
def test_high_bit_depth_grayscale_keeps_its_contrast(pixels, format):
    image = convert_to_image(encode_as(Image.fromarray(pixels), format), 448)
    np.testing.assert_allclose(np.array(image)[..., 0], RAMP * 255, atol=1)


def test_dark_full_range_image_is_not_brightened():
    pixels = np.arange(12, dtype="u2").reshape(3, 4)
    image = convert_to_image(encode_as(Image.fromarray(pixels * 257)), 448)
    assert (np.array(image)[..., 0] == pixels).all()


def test_missing_data_marker_does_not_affect_contrast():
    pixels = RAMP.astype("f4")
    pixels[0, 0] = -9999
    image = convert_to_image(encode_as(Image.fromarray(pixels), "TIFF"), 448)
    np.testing.assert_allclose(np.array(image)[..., 0], RAMP * 255, atol=1)


@pytest.mark.parametrize("value", [0, -3, 2.5, float("nan")])
def test_constant_float_image_is_decoded(value):
    assert len(convert_to_image(Image.new("F", (4, 4), value), 448).getcolors()) == 1


def encode_16_bit_colour_png(pixels):
    """Pillow cannot write this format. `pixels` has shape (height, width, 3)."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + data, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def test_12_bit_data_in_a_16_bit_colour_file_is_reported():
    pixels = np.array(PHOTO).astype("u2")
    assert convert_to_image(encode_16_bit_colour_png(pixels * 257), 448) == PHOTO
    with pytest.raises(SampleDecodeError, match="12-bit"):
        convert_to_image(encode_16_bit_colour_png(pixels * 16), 448)
