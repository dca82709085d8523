"""Generated texts and images, for testing an encoder without data of its domain."""

import math
from random import Random

from PIL import Image, ImageDraw, ImageFilter

from sslwm.constants import Modality, Sample
from sslwm.prng import derive_bytes
from sslwm.samples.source import DEFAULT_MAX_SIDE, Samples

# What a case records as the picker of generated samples.
SAMPLE_PICKER = "sslwm's generator of synthetic samples"

_IMAGE_SIDE = 224
_SHAPES_PER_IMAGE = 60
# Shape k, from 1, has radii of up to this fraction of the side divided by sqrt(k). Occluding shapes of
# decreasing size (the dead leaves model) have edges and uniform regions at all scales, as photos do.
_MAX_RADIUS_FRACTION = 0.7
_BLUR_RADIUS_PIXELS = 1
# Each channel is a gray level plus an offset, so colors are less saturated than those of a trigger.
_GRAY_LEVELS = range(40, 216)
_CHANNEL_OFFSETS = range(-40, 41)

# A sentence is one phrase from each tuple, in this order.
_SENTENCE_PARTS = (
    (
        *("Last week", "On Monday morning", "After a long delay", "To everyone's surprise", "Once again"),
        *("According to the report", "Before the winter", "Despite the rain", "Earlier this year"),
        *("For the first time", "Late at night", "As expected", "During the meeting", "In the end"),
    ),
    (
        *("the city council", "my younger sister", "a team of doctors", "the football coach", "our landlord"),
        *("an old farmer", "the central bank", "two students", "the film director", "a software company"),
        *("the hotel manager", "a retired judge", "the airline", "an angry customer", "the head chef"),
        *("a famous singer", "the police", "our history teacher", "the ship's captain", "a local artist"),
    ),
    (
        *("praised", "rejected", "asked about", "paid for", "forgot about", "wrote about", "approved"),
        *("complained about", "photographed", "laughed at", "waited for", "examined", "recommended"),
        *("worried about", "searched for", "described", "argued over", "really liked"),
    ),
    (
        *("the new budget", "a broken bicycle", "the final match", "a bowl of hot soup", "the latest album"),
        *("a cheap laptop", "the blood test", "an ancient map", "the wedding cake", "a small wooden house"),
        *("the election results", "a terrible movie", "the apple harvest", "a train ticket", "the contract"),
        *("a lost dog", "the science museum", "a beautiful garden", "the water supply", "a long novel"),
    ),
    (
        *("in the town square", "without saying why", "on national television", "near the river", "at home"),
        *("and then went to lunch", "because prices had risen", "but nobody listened", "at the airport"),
        *("while the children slept", "in front of a large crowd", "although it was too late"),
        *("on the way to work", "with great care", "before the shops closed", "and felt much better"),
    ),
)


class SyntheticSamples(Samples):
    """A source whose samples depend only on the seed of a draw, and never on a key."""

    def __init__(self, modality: Modality) -> None:
        super().__init__("the synthetic samples", [], modality)

    def draw(self, count: int, seed: bytes, *, max_side: int = DEFAULT_MAX_SIDE) -> list[Sample]:
        # Images take 50,000 draws, for which HmacPrng is slow. A case stores its samples.
        prng = Random(derive_bytes(seed, f"samples/synthetic/{self.modality}"))
        if self.modality == "image":
            return [_generate_image(prng, min(max_side, _IMAGE_SIDE)) for _ in range(count)]
        sentences: dict[Sample, None] = {}
        while len(sentences) < count:
            sentences[" ".join(prng.choice(phrases) for phrases in _SENTENCE_PARTS) + "."] = None
        return list(sentences)


def _generate_color(prng: Random) -> tuple[int, ...]:
    gray_level = prng.choice(_GRAY_LEVELS)
    return tuple(gray_level + prng.choice(_CHANNEL_OFFSETS) for _ in "RGB")


def _generate_image(prng: Random, side: int) -> Image.Image:
    image = Image.new("RGB", (side, side), _generate_color(prng))
    canvas = ImageDraw.Draw(image)
    for shape_number in range(1, _SHAPES_PER_IMAGE + 1):
        max_radius = math.ceil(side * _MAX_RADIUS_FRACTION / math.sqrt(shape_number))
        x, y = prng.randrange(side), prng.randrange(side)
        x_radius, y_radius = prng.randrange(max_radius), prng.randrange(max_radius)
        draw_shape = prng.choice((canvas.ellipse, canvas.rectangle))
        draw_shape((x - x_radius, y - y_radius, x + x_radius, y + y_radius), _generate_color(prng))
    return image.filter(ImageFilter.GaussianBlur(_BLUR_RADIUS_PIXELS))
