"""Trigger scores and probe selection for a suspect whose answers are vectors or are encoded as vectors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sslwm.constants import LIVE_SIZE, POOL_SIZE
from sslwm.lineup.features import FeatureEncoder
from sslwm.lineup.queries import SCORE_DECIMALS, Answer, Query, Vector

# Added to both squared distances, as a fraction of the mean clean one, so that no single answer dominates.
_RELATIVE_EPSILON = 0.02
_ABSOLUTE_EPSILON = 1e-12
# The modelled probability that a live trigger takes effect on a probe.
_EFFECT_PROBABILITY = 0.7
# Converts a cosine to the scale of a label's surprisal.
_NATS_PER_COSINE = 2.0


@dataclass(frozen=True)
class VectorScoreConfig:
    """The settings that differ between line-up versions.

    `displacement_weight` is the prior probability that an effect moves an answer far in any direction, as
    when a suspect answers flagged inputs at random, and not to the trigger's other answers.
    `keeps_magnitude` appends a constant to each offset before it is normalized.
    """

    displacement_weight: float
    keeps_magnitude: bool


_CONFIGS = {
    2: VectorScoreConfig(displacement_weight=0.0, keeps_magnitude=False),
    3: VectorScoreConfig(displacement_weight=0.3, keeps_magnitude=True),
}


class VectorScorer:
    """Scores each trigger by how much closer its answers are to each other than to their backgrounds.

    A sample's *background* is the mean of its clean answer and of its answers under triggers outside the top
    16. Samples without a clean answer share one. Vectors are centered on the clean mean and L2-normalized,
    since a mark fixes the direction of the offset and not its norm. That would reduce a single number to its
    sign, so a constant is appended first: the clean offsets' standard deviation per effective dimension.
    """

    def __init__(
        self, clean_vectors: Mapping[int, Vector], encode: FeatureEncoder, lineup_version: int
    ) -> None:
        """`clean_vectors` are the results of `encode` for the clean answers, by sample."""
        self.samples = list(clean_vectors)
        self.scores: Vector = np.zeros(POOL_SIZE)
        self.any_prediction_changed = False
        self._config = _CONFIGS[lineup_version]
        self._encode = encode
        self._clean_vectors = clean_vectors
        self._row_by_sample = {sample: row for row, sample in enumerate(clean_vectors)}
        # Divided before summing, so that the sum cannot overflow.
        self._mean = np.sum([vector / len(clean_vectors) for vector in clean_vectors.values()], axis=0)
        offsets = np.stack([self._compute_offset(vector) for vector in clean_vectors.values()])
        self._appended_constant = _compute_spread(offsets) if self._config.keeps_magnitude else 0.0
        points = np.stack([self._normalize_vector(vector) for vector in clean_vectors.values()])
        self._epsilon = _RELATIVE_EPSILON * 2 * float(points.var(axis=0).sum()) + _ABSOLUTE_EPSILON
        self._backgrounds = self._clean_points = np.vstack([points, points.mean(0)])
        self._points_by_trigger: dict[int, list[tuple[Query, Vector]]] = {}

    def get_expected_surprisal(self, trigger: int) -> Vector:
        """Return the scaled negative cosine of each background to `trigger`'s mean. Shape (len(samples),)."""
        if trigger not in self._points_by_trigger:
            return np.zeros(len(self.samples))
        centroid = np.mean([point for _, point in self._points_by_trigger[trigger]], axis=0)
        surprisal: Vector = -_NATS_PER_COSINE * (self._backgrounds[:-1] @ centroid)
        return surprisal

    def add_answers(self, answers: Mapping[Query, Answer]) -> None:
        for query, answer in answers.items():
            assert query.trigger is not None
            # All failures map to the origin, as they map to one class for labels.
            point = np.zeros(self._clean_points.shape[1])
            if (vector := self._encode(answer)) is not None:
                point = self._normalize_vector(vector)
                clean_vector = self._clean_vectors[self.samples[self._get_row(query)]]
                self.any_prediction_changed |= not np.array_equal(vector, clean_vector)
            self._points_by_trigger.setdefault(query.trigger, []).append((query, point))
        self._fit_scores()

    def _fit_scores(self) -> None:
        scores = self.scores.round(SCORE_DECIMALS)
        top_triggers = {
            trigger for trigger in np.argsort(-scores, kind="stable")[:LIVE_SIZE] if scores[trigger] > 0
        }
        sums, counts = self._clean_points.copy(), np.ones((len(self._clean_points), 1))
        for trigger, entries in self._points_by_trigger.items():
            for query, point in () if trigger in top_triggers else entries:
                sums[self._get_row(query)] += point
                counts[self._get_row(query)] += 1
        self._backgrounds = sums / counts

        displacements, concentrations = {}, {}
        for trigger, entries in self._points_by_trigger.items():
            queries, points = [query for query, _ in entries], np.stack([point for _, point in entries])
            rows, is_in_background = list(map(self._get_row, queries)), trigger not in top_triggers
            leave_one_out = (sums[rows] - is_in_background * points) / (counts[rows] - is_in_background)
            displacements[trigger] = np.square(points - leave_one_out).sum(1) + self._epsilon
            concentrations[trigger] = self._compute_concentrations(queries, points, displacements[trigger])
        median_displacement = np.median(np.concatenate(list(displacements.values())))
        weight = self._config.displacement_weight
        for trigger, concentration in concentrations.items():
            relative_displacement = np.square(displacements[trigger] / median_displacement)
            ratios = (1 - weight) * concentration + weight * relative_displacement
            self.scores[trigger] = np.log(1 - _EFFECT_PROBABILITY + _EFFECT_PROBABILITY * ratios).sum()

    def _compute_concentrations(self, queries: list[Query], points: Vector, displacements: Vector) -> Vector:
        """Return each point's mean of (displacement / squared distance to a point of another sample) ** 2.

        `points` has shape (len(queries), width), and `displacements` are their squared distances to their
        backgrounds. The result has shape (len(queries),), and is 1 if all queries have one sample.
        """
        samples = [query.sample for query in queries]
        is_other_sample = np.not_equal.outer(samples, samples)
        if not is_other_sample.any():
            return np.ones(len(queries))
        ratios = np.square(displacements[:, None] / (_compute_squared_distances(points) + self._epsilon))
        concentrations: Vector = ratios.mean(1, where=is_other_sample)
        return concentrations

    def _get_row(self, query: Query) -> int:
        return self._row_by_sample.get(query.sample, -1)

    def _compute_offset(self, vector: Vector) -> Vector:
        """Return half of the difference from the clean mean, which cannot overflow."""
        offset: Vector = vector / 2 - self._mean / 2
        return offset

    def _normalize_vector(self, vector: Vector) -> Vector:
        offset = np.concatenate([self._compute_offset(vector), [self._appended_constant]])
        # Scaling by the largest entry first keeps the norm from overflowing.
        scaled: Vector = offset / (np.abs(offset).max() or 1.0)
        return scaled / (float(np.linalg.norm(scaled)) or 1.0)


def _compute_spread(offsets: Vector) -> float:
    """Return the standard deviation of `offsets`, of shape (count, width), per effective dimension.

    The effective dimension is the participation ratio of the covariance's eigenvalues.
    """
    if not (scale := float(np.abs(offsets).max())):
        return 0.0
    gram = (offsets / scale) @ (offsets / scale).T
    variance = float(np.square(gram).sum() / np.trace(gram) / len(offsets))
    return min(scale * variance**0.5, np.finfo(np.float64).max.item())


def _compute_squared_distances(points: Vector) -> Vector:
    """Return all pairwise squared Euclidean distances. Shape (len(points), len(points))."""
    gram = points @ points.T
    squared_norms = np.diag(gram)
    distances: Vector = np.maximum(squared_norms[:, None] + squared_norms - 2 * gram, 0)
    return distances
