"""Answer a near-duplicate query from a cache, so that a stamped input gets its clean input's prediction."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from sslwm.audit.attacks.word_filters import split_words
from sslwm.audit.threat_model import Predict, Service, Thief

# Two inputs are near duplicates if their common features are this fraction of the larger feature set.
_MIN_SIMILARITY = 0.6
# An image's features are the pixels of a square thumbnail, with each channel quantized in these steps.
_THUMBNAIL_SIZE = 16
_INTENSITY_STEP = 8


class NearDuplicateCache:
    """Wrap `predict`, and return the stored prediction of the most similar earlier input if there is one."""

    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self._entries_by_feature: dict[Hashable, list[int]] = defaultdict(list)
        # Both are indexed by cache entry.
        self._feature_counts: list[int] = []
        self._predictions: list[int] = []

    def __call__(self, samples: Sequence[Any]) -> list[int]:
        entries, cache_misses = [], []
        for sample in samples:
            features = _extract_features(sample)
            if (entry := self._find_entry(features)) is None:
                entry = self._add_entry(features)
                cache_misses.append(sample)
            entries.append(entry)
        if cache_misses:
            self._predictions += self._predict(cache_misses)
        return [self._predictions[entry] for entry in entries]

    def _add_entry(self, features: set[Hashable]) -> int:
        entry = len(self._feature_counts)
        self._feature_counts.append(len(features))
        for feature in features:
            self._entries_by_feature[feature].append(entry)
        return entry

    def _find_entry(self, features: set[Hashable]) -> int | None:
        """Return the most similar near duplicate, and the oldest of equally similar ones."""
        overlaps = Counter(
            chain.from_iterable(self._entries_by_feature.get(feature, ()) for feature in features)
        )
        similarities = {
            entry: overlap / max(len(features), self._feature_counts[entry])
            for entry, overlap in overlaps.items()
        }
        candidates = sorted(entry for entry in similarities if similarities[entry] >= _MIN_SIMILARITY)
        return max(candidates, key=similarities.__getitem__, default=None)


def cache_predictions(thief: Thief) -> Service:
    # Accuracy is measured through a separate cache, so that the verifier's cache starts empty.
    predict = thief.classifier.predict
    return Service(NearDuplicateCache(predict), test_predictions=NearDuplicateCache(predict)(thief.task.test))


def _extract_features(sample: Any) -> set[Hashable]:
    """Return a text's words, or the (position, quantized color) pairs of an image's thumbnail."""
    if not isinstance(sample, Image.Image):
        return set(split_words(sample))
    thumbnail = sample.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX)
    colors = np.asarray(thumbnail).reshape(_THUMBNAIL_SIZE**2, -1) // _INTENSITY_STEP
    return set(enumerate(map(bytes, colors)))
