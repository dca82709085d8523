"""The lossless copy of its samples that a case stores."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from io import BytesIO
from typing import Annotated

from PIL import Image, PngImagePlugin
from pydantic import FailFast, TypeAdapter

from sslwm.cases.reader import CaseReader, check_json_size
from sslwm.cases.schema import TEXTS_FILE, CaseIntegrityError, CaseOptions, get_image_name
from sslwm.constants import Sample, TextPair
from sslwm.errors import SslwmError
from sslwm.samples.images import encode_image
from sslwm.suspects.inputs import LazyInputs, hash_input

_MAX_TEXTS_BYTES = 2**25
_MAX_PIXELS = 2**20
# Holds a round's probes for budgets up to about 33,000 queries.
_IMAGE_CACHE_SIZE = 128

type _Texts = list[str | TextPair]
_TEXTS_ADAPTER: TypeAdapter[_Texts] = TypeAdapter(Annotated[_Texts, FailFast()])


def serialize_samples(samples: Sequence[Sample]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each sample file."""
    if texts := [sample for sample in samples if isinstance(sample, str | TextPair)]:
        content = _TEXTS_ADAPTER.dump_json(texts, indent=0)
        if len(content) > _MAX_TEXTS_BYTES:
            raise SslwmError(f"The samples take over {_MAX_TEXTS_BYTES:,} bytes. Use shorter texts.")
        yield TEXTS_FILE, content
    for index, sample in enumerate(samples):
        if isinstance(sample, Image.Image):
            yield get_image_name(index), encode_image(sample, "png", compress_level=1)


def read_samples(reader: CaseReader, options: CaseOptions) -> Sequence[Sample]:
    """Return the samples, each checked against its digest in `options`."""
    expected_count = len(options.samples)
    samples = _read_texts(reader) if options.modality == "text" else _read_images(reader, expected_count)
    if len(samples) != expected_count:
        raise CaseIntegrityError(f"it has {len(samples)} samples, not {expected_count}")
    for index, digest in enumerate(options.samples):
        if hash_input(samples[index]) != digest:
            raise CaseIntegrityError(f"sample {index} is not the one that was sent")
    return samples


def _read_texts(reader: CaseReader) -> Sequence[Sample]:
    try:
        return _TEXTS_ADAPTER.validate_json(check_json_size(reader.read_file(TEXTS_FILE, _MAX_TEXTS_BYTES)))
    except ValueError:
        raise CaseIntegrityError(f"{TEXTS_FILE} is not a list of texts") from None


def _read_images(reader: CaseReader, image_count: int) -> Sequence[Sample]:
    @lru_cache(_IMAGE_CACHE_SIZE)
    def decode_image(index: int) -> Image.Image:
        name = get_image_name(index)
        try:
            with PngImagePlugin.PngImageFile(BytesIO(reader.read_file(name))) as image:
                if image.mode == "RGB" and image.width * image.height <= _MAX_PIXELS:
                    return image.copy()
        except OSError, SyntaxError, ValueError:
            pass
        raise CaseIntegrityError(f"{name} is not an RGB PNG of at most {_MAX_PIXELS:,} pixels")

    return LazyInputs(image_count, decode_image)
