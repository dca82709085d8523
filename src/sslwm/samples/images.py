"""Decode images to upright 8-bit RGB of a bounded size, and encode them without metadata."""

import warnings
from collections.abc import Iterable, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from sslwm.errors import describe_error
from sslwm.samples.rows import Row, SampleDecodeError, SequenceReader

# Pillow supports more formats, but some (EPS) run an external program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif"),
    # These cannot be decoded. They are listed so that they are reported as unreadable.
    *(".heic", ".heif"),
)
MAX_PIXELS = 64_000_000
# The long side is center-cropped to this multiple of `max_side`.
MAX_ASPECT_RATIO = 4
# The values of white in unit-range, 8-, 10-, 12-, 14- and 16-bit data.
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
# A white level applies only if the brightest pixel reaches this fraction of it.
_MIN_PEAK_FRACTION = 1 / 8
# Negative values down to this fraction of the brightest pixel are resampling artifacts, and are clipped.
_MAX_UNDERSHOOT_FRACTION = 1 / 20
# Scaling 8-bit data to the full 16-bit range multiplies it by this factor.
_8_TO_16_BIT_FACTOR = 257
# The largest high byte of 12-bit data.
_MAX_12_BIT_HIGH_BYTE = 15


class ImageFileReader(SequenceReader[str]):
    """One row for each image file, whose value is its path. `names` are relative to `directory`."""

    def __init__(self, directory: Path, names: Sequence[str]) -> None:
        super().__init__(names)
        self._directory = directory

    def _read_row(self, index: int) -> Row:
        path = self._directory / self._items[index]
        return Row(str(path), path)


def are_image_names(values: Iterable[object]) -> bool:
    """Return whether most of the non-empty strings in `values` end with an image suffix."""
    names = [value.strip().lower() for value in values if isinstance(value, str) and value.strip()]
    return 2 * sum(name.endswith(IMAGE_SUFFIXES) for name in names) > len(names)


def convert_to_image(value: object, max_side: int) -> Image.Image | None:
    """Return a new RGB image from a PIL image, a path or encoded bytes, or None if `value` is None.

    The result has no metadata, and its short side is at most `max_side` pixels.
    """
    if value is None:
        return None
    if not isinstance(value, Image.Image | bytes | Path):
        raise SampleDecodeError(f"a {type(value).__name__}, not an image")
    try:
        # Pillow warns about damaged metadata, which is dropped, and about sizes that are refused here.
        with warnings.catch_warnings(action="ignore"):
            if isinstance(value, Image.Image):
                _validate_image(value)
                return _normalize_image(value.copy(), max_side)
            with Image.open(BytesIO(value) if isinstance(value, bytes) else value, formats=_FORMATS) as image:
                _validate_image(image)
                image.draft(None, (max_side, max_side))
                return _normalize_image(image, max_side)
    except SampleDecodeError:
        raise
    except Image.DecompressionBombError:
        raise SampleDecodeError(f"over {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise SampleDecodeError(f"not a {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} image") from None
    except Exception as error:  # Decoders raise almost any exception type on damaged files.
        raise SampleDecodeError(describe_error(error)) from None


def encode_image(image: Image.Image, format: str, **settings: int) -> bytes:
    """Encode the RGB pixels only: metadata could identify the owner or reveal a stamped input."""
    rgb_image, buffer = image.convert("RGB"), BytesIO()
    rgb_image.info = {}
    rgb_image.save(buffer, format, **settings)
    return buffer.getvalue()


def _validate_image(image: Image.Image) -> None:
    """Refuse too many pixels, and 16-bit colour whose content Pillow would discard with the low bytes."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    # Until an image is loaded, the decoder arguments name the stored pixel format, such as "RGB;16B".
    is_16_bit_colour = (
        isinstance(image, ImageFile.ImageFile)
        and image.mode.startswith("RGB")
        and image.format in ("PNG", "TIFF")
        and any(";16" in str(tile.args) for tile in image.tile)
    )
    if is_16_bit_colour and np.asarray(image)[..., :3].max() <= _MAX_12_BIT_HIGH_BYTE:
        raise SampleDecodeError("12-bit or darker data in a 16-bit colour file; convert it to 8 bits")


def _normalize_image(image: Image.Image, max_side: int) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    result = _downscale_image(_convert_to_rgb(image), max_side)
    result.info = {}
    return result


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bit(image)
    if image.has_transparency_data:
        # Composite on white, as viewers do: the colour stored in a transparent pixel is arbitrary.
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float grayscale image to 8 bits. Pillow's conversion would clip at 255."""
    pixels = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    black_level, white_level = _find_display_range(pixels, is_16_bit=image.mode.startswith("I;16"))
    pixels -= black_level
    pixels *= 255 / (white_level - black_level)
    return Image.fromarray(pixels.round(out=pixels).clip(0, 255, out=pixels).astype(np.uint8))


def _find_display_range(pixels: NDArray[np.float32], *, is_16_bit: bool) -> tuple[float, float]:
    """Return the values that map to black and white: a standard range if one fits, else min and max."""
    minimum, maximum = float(pixels.min()), float(pixels.max())
    if is_16_bit and not (pixels % _8_TO_16_BIT_FACTOR).any():
        return 0, _WHITE_LEVELS[-1]
    # A single negative value marks missing data, as -9999 does in elevation models.
    if minimum >= -_MAX_UNDERSHOOT_FRACTION * maximum or minimum == pixels[pixels < 0].max():
        minimum = 0
        for white_level in _WHITE_LEVELS:
            if _MIN_PEAK_FRACTION * white_level <= maximum <= white_level:
                return 0, white_level
    return (minimum, maximum) if maximum > minimum else (0, 1)


def _downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Resize the short side to at most `max_side`, and center-crop the long side to MAX_ASPECT_RATIO.

    Without the crop, an elongated image that is resized whole would be too narrow for a stamp.
    """
    scale = min(1, max_side / min(image.size))
    width, height = (min(side, round(MAX_ASPECT_RATIO * max_side / scale)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    size = (round(width * scale), round(height * scale))
    return image.resize(size, Image.Resampling.BICUBIC, box=(left, top, left + width, top + height))
