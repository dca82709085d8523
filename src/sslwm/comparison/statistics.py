"""Accumulate the differences between two models' outputs, one batch at a time."""

import math
from array import array
from collections.abc import Sequence
from heapq import nlargest
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sslwm.comparison.results import (
    COSINE_PERCENTILES,
    COSINE_THRESHOLDS,
    EmbeddingFidelity,
    HeadFidelity,
    WorstInput,
)
from sslwm.constants import Sample, TextPair
from sslwm.reports.escaping import escape_control_characters
from sslwm.samples.source import NamedSample

MAX_EXCERPT_CHARACTERS = 80


class _ScoredInput(NamedTuple):
    score: float
    name: str
    excerpt: str | None


class _HighestScores:
    """The `capacity` inputs with the highest scores, highest first. Of equal scores, the first is kept."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.entries: list[_ScoredInput] = []

    def add_batch(self, inputs: Sequence[NamedSample], scores: Sequence[float]) -> None:
        is_full = len(self.entries) == self._capacity > 0
        candidates = (
            _ScoredInput(score, name, _build_excerpt(sample))
            for (name, sample), score in zip(inputs, scores, strict=True)
            if not is_full or score > self.entries[-1].score
        )
        self.entries = nlargest(
            self._capacity, chain(self.entries, candidates), key=lambda entry: entry.score
        )


class _RunningVariance:
    """The population variance of each column of all finite rows so far, in float64."""

    def __init__(self) -> None:
        self._row_count = 0
        # Sums are taken relative to the first row, so that equal rows have a variance of exactly 0.
        self._origin = self._sum = self._square_sum = torch.zeros((), dtype=torch.float64)

    def add_rows(self, rows: Tensor) -> None:
        rows = rows[rows.isfinite().all(1)].double()
        if not len(rows):
            return
        if not self._row_count:
            self._origin = rows[0].clone()
        offsets = rows - self._origin
        self._row_count += len(rows)
        self._sum = self._sum + offsets.sum(0)
        self._square_sum = self._square_sum + offsets.square().sum(0)

    def compute_variances(self) -> Tensor:
        row_count = max(self._row_count, 1)
        return (self._square_sum / row_count - (self._sum / row_count).square()).clamp(min=0)


class EmbeddingStatistics:
    """The statistics of one pooled output. It keeps 4 bytes per input, so that percentiles are exact."""

    def __init__(self, worst_count: int) -> None:
        self._cosines = array("f")
        self._max_distance = 0.0
        self._non_finite_count = 0
        self._variance = _RunningVariance()
        self._worst = _HighestScores(worst_count)

    def add_batch(self, inputs: Sequence[NamedSample], original: Tensor, copy: Tensor) -> None:
        """`original` and `copy` have shape (N, C)."""
        original, copy = original.double(), copy.double()
        distances = (original - copy).norm(dim=1)
        is_finite = distances.isfinite()
        # The cosine of two zero vectors would be 0.
        cosines = functional.cosine_similarity(original, copy).where(distances > 0, 1).where(is_finite, -1)
        cosines = cosines.float()
        self._cosines.extend(cosines.tolist())
        self._max_distance = max(self._max_distance, distances.where(is_finite, math.inf).max().item())
        self._non_finite_count += int((~is_finite).sum())
        self._variance.add_rows(original)
        self._worst.add_batch(inputs, (-cosines).tolist())

    def summarize(self, retrieval_overlap: float | None) -> EmbeddingFidelity:
        cosines = np.asarray(self._cosines)
        percentiles = np.percentile(cosines, COSINE_PERCENTILES, method="inverted_cdf").tolist()
        spread = self._variance.compute_variances().sum().sqrt().item()
        return EmbeddingFidelity(
            min_cosine=float(cosines.min()),
            percentiles=dict(zip(map(str, COSINE_PERCENTILES), percentiles, strict=True)),
            median_cosine=float(np.median(cosines)),
            mean_cosine=float(cosines.mean(dtype=np.float64)),
            counts_below={
                str(threshold): int((cosines < threshold).sum()) for threshold in COSINE_THRESHOLDS
            },
            non_finite_count=self._non_finite_count,
            max_distance=_divide_by_scale(self._max_distance, spread),
            retrieval_overlap=retrieval_overlap,
            worst_inputs=[
                WorstInput(name=name, excerpt=excerpt, value=-score)
                for score, name, excerpt in self._worst.entries
            ],
        )


class HeadStatistics:
    """The statistics of one output of a head. It keeps 4 bytes per input."""

    def __init__(self, worst_count: int) -> None:
        self._changes = array("f")
        self._variance = _RunningVariance()
        self._worst = _HighestScores(worst_count)

    def add_batch(
        self, inputs: Sequence[NamedSample], original: Sequence[Tensor], copy: Sequence[Tensor]
    ) -> None:
        """`original` and `copy` have a tensor (positions, logit_count) for each input."""
        changes = list(map(_compute_max_change, original, copy, strict=True))
        self._changes.extend(changes)
        self._variance.add_rows(torch.cat(list(original)))
        self._worst.add_batch(inputs, changes)

    def summarize(self) -> HeadFidelity:
        changes = np.asarray(self._changes)
        standard_deviation = self._variance.compute_variances().mean().sqrt().item()
        return HeadFidelity(
            standard_deviation=standard_deviation,
            max_change=_divide_by_scale(float(changes.max()), standard_deviation),
            median_change=_divide_by_scale(float(np.median(changes)), standard_deviation),
            non_finite_count=int(np.isinf(changes).sum()),
            worst_inputs=[
                WorstInput(name=name, excerpt=excerpt, value=_divide_by_scale(score, standard_deviation))
                for score, name, excerpt in self._worst.entries
            ],
        )


def _compute_max_change(original: Tensor, copy: Tensor) -> float:
    """Return the largest absolute difference, or infinity for NaN and for different numbers of tokens."""
    if original.shape != copy.shape:
        return math.inf
    change = (original - copy).abs().max().item()
    return math.inf if math.isnan(change) else change


def _divide_by_scale(value: float, scale: float) -> float | None:
    """Return `value` / `scale`, or None if that is undefined. Infinity stays infinite at any scale."""
    if math.isinf(value):
        return value
    return value / scale if scale > 0 else None


def _build_excerpt(sample: Sample) -> str | None:
    if isinstance(sample, TextPair):
        return " | ".join(escape_control_characters(text, MAX_EXCERPT_CHARACTERS // 2) for text in sample)
    return escape_control_characters(sample, MAX_EXCERPT_CHARACTERS) if isinstance(sample, str) else None
