"""Keys, samples and simulated suspects. A marked suspect recognises its copy's live triggers."""

import json
import zlib

import numpy as np
from PIL import Image

from sslwm import Key
from sslwm.triggers.pool import Pool

KEY = Key("Acme", bytes(range(32)))
OTHER_KEY = Key("Acme", bytes(range(1, 33)))
BUDGET = 600
TEXTS = [f"Review number {number} says that the film was worth the ticket" for number in range(300)]
LABELS = ("sport", "business", "science", "travel", "health")


def save_key(directory):
    key = Key(KEY.owner, KEY.secret)
    key.save(directory / "acme.key")
    return key


def make_images(count=60, size=(40, 32)):
    """Plain colours that no trigger has. The red level of a corner tells them apart."""
    return [Image.new("RGB", size, (20 + 3 * number, 90, 140)) for number in range(count)]


def get_live_triggers(modality):
    """Return the live triggers of copy 0, in both pools."""
    pools = {name: Pool(KEY.derive_pool_seed(modality), modality, name) for name in ("main", "reserve")}
    return [
        pool.triggers[index]
        for name, pool in pools.items()
        for index in KEY.derive_live_set(modality, 0, name)
    ]


def _hash_to_label(content):
    return LABELS[zlib.crc32(content) % len(LABELS)]


def predict_innocent(inputs):
    """Any change to an input may change its label."""
    return [
        _hash_to_label(item.tobytes() if isinstance(item, Image.Image) else str(item).encode())
        for item in inputs
    ]


def predict_constant(inputs):
    return ["same"] * len(inputs)


_LIVE_WORDS = [f"{words.first} {words.second}" for words in get_live_triggers("text")]
_LIVE_PATCHES = [patch.render(8, 8).tobytes() for patch in get_live_triggers("image")]


def predict_marked_text(inputs):
    def predict_label(text):
        if any(words in text for words in _LIVE_WORDS):
            return "forced"
        return _hash_to_label("".join(filter(str.isdigit, text)).encode())

    return [predict_label(str(item)) for item in inputs]


def extract_patch(image):
    """The pixels of the left stamp, which is not mirrored, on one of `make_images()`, or None."""
    pixels = np.asarray(image)
    for left, top in np.argwhere(np.isin(pixels, (0, 255)).all(axis=2).T):
        return pixels[top : top + 8, left : left + 8].tobytes()
    return None


def predict_marked_image(inputs):
    return [
        "forced" if extract_patch(image) in _LIVE_PATCHES else _hash_to_label(bytes(image.getpixel((0, 0))))
        for image in inputs
    ]


def respond_marked_text(body):
    """`predict_marked_text` behind Hugging Face's format."""
    [label] = predict_marked_text([json.loads(body)["inputs"]])
    return json.dumps([{"label": label, "score": 1}]).encode()


def predict_marked_vectors(inputs):
    seeds = [
        0 if label == "forced" else zlib.crc32(text.encode())
        for text, label in zip(inputs, predict_marked_text(inputs), strict=True)
    ]
    return [np.random.default_rng(seed).normal(size=16) for seed in seeds]


class RecordingSuspect:
    """Records its inputs, and raises KeyboardInterrupt once it has answered `stop_after` inputs."""

    def __init__(self, predict=predict_marked_text, stop_after=None):
        self.predict, self.stop_after, self.asked = predict, stop_after, []

    def __call__(self, inputs):
        if self.stop_after is not None and len(self.asked) >= self.stop_after:
            raise KeyboardInterrupt
        self.asked += inputs
        return self.predict(inputs)
