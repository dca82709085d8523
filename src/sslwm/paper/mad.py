"""The paper's ownership test: label entropy (Eq. 3) and its median absolute deviation (MAD) index (Eq. 4)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The paper claims ownership when the MAD index exceeds this value.
MAD_THRESHOLD = 3.0
CLEAN_SET_COUNT = 10
SAMPLES_PER_CLASS = 30
# Scales a MAD to the standard deviation of a normal distribution.
_NORMAL_CONSISTENCY_FACTOR = 1.4826


def compute_entropy(labels: ArrayLike) -> float:
    """Return the Shannon entropy of `labels` in bits: Eq. 3, with the minus sign that the paper omits."""
    counts = np.unique(labels, return_counts=True)[1]
    probabilities = counts / counts.sum()
    return float(probabilities @ np.log2(1 / probabilities))


def compute_collapse(labels: ArrayLike) -> float:
    """Return the fraction of `labels` that equal the most frequent label."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(counts.max() / counts.sum())


def compute_mad_index(clean_label_sets: Sequence[ArrayLike], stamped_labels: ArrayLike) -> float:
    """Return how far the entropy of `stamped_labels` is below the median of all sets, in scaled MADs.

    Eq. 4 divides by zero when most sets have equal entropy. The MAD is therefore clamped to the entropy
    change from flipping one label of a balanced binary set, so the index is finite, and 0 for a trigger
    that has no effect.
    """
    entropies = np.array([*map(compute_entropy, clean_label_sets), compute_entropy(stamped_labels)])
    median = np.median(entropies)
    mad = np.median(np.abs(entropies - median))
    min_mad = 2 / (np.log(2) * np.size(stamped_labels) ** 2)
    return float((median - entropies[-1]) / (_NORMAL_CONSISTENCY_FACTOR * max(mad, min_mad)))


def sample_balanced_sets(labels: ArrayLike, seed: int = 0) -> list[NDArray[np.intp]]:
    """Return CLEAN_SET_COUNT arrays of indices into `labels`, each with SAMPLES_PER_CLASS of every class.

    The first set is also the one to stamp. Sampling is with replacement: few test splits can fill disjoint
    sets, and without replacement the sets of a small class are nearly equal, which underestimates the MAD.
    """
    rng, labels = np.random.default_rng(seed), np.asarray(labels)
    indices_by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return [
        np.concatenate([rng.choice(indices, SAMPLES_PER_CLASS) for indices in indices_by_class])
        for _ in range(CLEAN_SET_COUNT)
    ]
