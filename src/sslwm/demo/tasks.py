"""Generated shadow data and downstream tasks for the demo. The two are unrelated, and need no download."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

TASK_SAMPLE_COUNT = 900
SHADOW_TEXT_COUNT = 3000
SHADOW_IMAGE_COUNT = 600
_DATA_SEED = 0
_MIN_CROP_SIZE, _MAX_CROP_SIZE = 64, 400
_ROTATION_DEGREES = (0, 90, 180, 270)
# scikit-learn's digits are 8x8 pixels, with values from 0 to 16.
_DIGIT_WHITE_LEVEL = 16
_DIGIT_IMAGE_SIZE = (96, 96)

# Each string lists the alternatives for one part of a sentence, separated by "|".
_SUBJECTS = (
    "The committee|My neighbour|A young engineer|Our teacher|The old sailor|Her brother|Two students|"
    "The mayor|A tired nurse|Nobody in the village|The new manager|Most people|We|She|The children"
)
_PREDICATES = (
    "argued about|quietly repaired|never understood|wrote a long letter about|walked past|paid too much for|"
    "looked forward to|measured|could not find|took a picture of|voted against|grew fond of|explained"
)
_OBJECTS = (
    "the bridge over the river|an odd smell in the hall|last year's budget|the train to the coast|a red door|"
    "the history of the region|three empty boxes|the final match|a song from the war|the news|the rules"
)
_ENDINGS = (
    "on Monday.|before it began to rain.|, but it was too late.|in 1987.|and then went home.|, didn't they?|"
    "for almost an hour.|while the others slept.|because nothing else worked.|after the election.|again!"
)
_PRODUCTS = "phone|kettle|jacket|lamp|novel|chair|camera|mattress|bicycle|watch|router|blender|tent|radio"
_OPINIONS_BY_LABEL = {
    "pleased": "works well|was worth it|is better than I hoped|made my week|does the job|feels solid",
    "annoyed": "broke at once|was a waste|is not what I ordered|keeps failing|feels cheap|let me down",
    "unsure": "might be all right|is hard to judge|seems average|is still in its box|has pros and cons",
}
_DETERMINERS = "the|this|my"
_INTRODUCTIONS = "Honestly,|Well,|After a month,|To be fair,|My wife says|I think|For the price,|So far"


@dataclass(frozen=True)
class DemoTask:
    """The Hub id of an encoder, unlabelled `shadow` data to mark it with, and a labelled downstream task."""

    model: str
    name: str
    shadow: list[Any]
    inputs: list[Any]
    labels: list[str]


def build_text_task() -> DemoTask:
    """Return sentiment classification of product reviews, with generic sentences as shadow data."""
    rng = random.Random(_DATA_SEED)

    def generate_sentence(*parts: str) -> str:
        return " ".join(rng.choice(part.split("|")) for part in parts).replace(" ,", ",")

    shadow = [generate_sentence(_SUBJECTS, _PREDICATES, _OBJECTS, _ENDINGS) for _ in range(SHADOW_TEXT_COUNT)]
    labels = rng.choices(list(_OPINIONS_BY_LABEL), k=TASK_SAMPLE_COUNT)
    reviews = [
        generate_sentence(_INTRODUCTIONS, _DETERMINERS, _PRODUCTS, _OPINIONS_BY_LABEL[label]) + "."
        for label in labels
    ]
    return DemoTask("sentence-transformers/all-MiniLM-L6-v2", "review sentiment", shadow, reviews, labels)


def build_image_task() -> DemoTask:
    """Return digit classification, with photo crops as shadow data. Both ship with scikit-learn."""
    rng = random.Random(_DATA_SEED)
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    shadow = [_generate_crop(rng.choice(photos), rng) for _ in range(SHADOW_IMAGE_COUNT)]
    digits = load_digits()
    pixels = (digits.images[:TASK_SAMPLE_COUNT] * 255 / _DIGIT_WHITE_LEVEL).astype(np.uint8)
    images = [Image.fromarray(digit).resize(_DIGIT_IMAGE_SIZE).convert("RGB") for digit in pixels]
    labels = [str(digit) for digit in digits.target[:TASK_SAMPLE_COUNT]]
    return DemoTask("timm/resnet18.a1_in1k", "handwritten digits", shadow, images, labels)


def _generate_crop(photo: Image.Image, rng: random.Random) -> Image.Image:
    """Return a random square crop of `photo`, randomly rotated and with its channels permuted."""
    size = rng.randint(_MIN_CROP_SIZE, _MAX_CROP_SIZE)
    left, top = (rng.randint(0, length - size) for length in photo.size)
    channels = photo.crop((left, top, left + size, top + size)).rotate(rng.choice(_ROTATION_DEGREES)).split()
    return Image.merge("RGB", rng.sample(channels, len(channels)))
