"""Feature vectors of normalized answers, so that one scorer ranks every answer that is not a label.

Each encoder is fitted on the clean answers. These rules are part of line-up version 3.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sslwm.lineup.queries import Answer, ItemList, Vector

# Names get consecutive indices in order of first occurrence, modulo this width.
NAME_FEATURE_COUNT = 1024
# The standard deviation of the top score's feature, relative to that of all name features together.
TOP_SCORE_WEIGHT = 0.5
# Wider vectors are embeddings, whatever the range of their entries.
MAX_PROBABILITY_WIDTH = 64
# Probabilities are clipped to this distance from 0 and 1, about the resolution of float32 near 1.
_MIN_PROBABILITY = 1e-7
# Scores are a distribution over classes if they never sum to more than the first value, and mostly sum to
# more than the second. Those of a reranker can all be near 0.
_MAX_PROBABILITY_SUM = 1.02
_MIN_PROBABILITY_SUM = 0.5
# Bounds the top score, so that its square cannot overflow.
_MAX_SCORE = 1e100
# An empty list counts as one item with this name.
_EMPTY_NAME = ""

# Returns a vector of a fixed width, or None for a failed query or an answer of another type.
type FeatureEncoder = Callable[[Answer], Vector | None]


@dataclass(frozen=True)
class _VectorEncoder:
    """Passes on vectors of `width`. Saturated probabilities differ only as logits, hence `use_logits`."""

    width: int
    use_logits: bool

    def __call__(self, answer: Answer) -> Vector | None:
        if not isinstance(answer, np.ndarray) or len(answer) != self.width:
            return None
        return _compute_logits(answer) if self.use_logits else answer


@dataclass(frozen=True)
class _CandidateEncoder:
    """Gives the scores of a fixed set of `candidates`, such as a reranker's documents, in a fixed order."""

    candidates: tuple[str, ...]
    encode_scores: FeatureEncoder = lambda answer: answer if isinstance(answer, np.ndarray) else None

    def __call__(self, answer: Answer) -> Vector | None:
        if not isinstance(answer, ItemList) or not answer.scores:
            return None
        score_by_name, min_score = dict(zip(answer.names, answer.scores, strict=True)), min(answer.scores)
        return self.encode_scores(np.array([score_by_name.get(name, min_score) for name in self.candidates]))


@dataclass(frozen=True)
class _NameEncoder:
    """Gives the square roots of the names' relative weights, followed by the scaled top score.

    A name's weight is its probability if `has_distribution`, else its reciprocal rank in a ranked list, else
    its count. The distance of two answers is then the Hellinger distance of their weights.
    """

    has_distribution: bool
    encode_top_score: FeatureEncoder = lambda answer: None
    top_score_mean: float = 0.0
    top_score_scale: float = 0.0
    indices: dict[str, int] = field(default_factory=dict)

    def __call__(self, answer: Answer) -> Vector | None:
        if not isinstance(answer, ItemList):
            return None
        names = answer.names or (_EMPTY_NAME,)
        weights = 1 / np.arange(1, len(names) + 1) if answer.is_ranked else np.ones(len(names))
        if self.has_distribution and answer.scores:
            weights = np.clip(answer.scores, _MIN_PROBABILITY, 1)
        indices = [self.indices.setdefault(name, len(self.indices) % NAME_FEATURE_COUNT) for name in names]
        name_features = np.sqrt(np.bincount(indices, weights / weights.sum(), NAME_FEATURE_COUNT))
        top_score = self.encode_top_score(_get_top_score(answer))
        offset = 0.0 if top_score is None else top_score[0] - self.top_score_mean
        return np.concatenate([name_features, [self.top_score_scale * offset]])


def fit_feature_encoder(clean_answers: Sequence[Vector | ItemList], lineup_version: int) -> FeatureEncoder:
    """Return the encoder for the most common type among `clean_answers`, which must not be empty."""
    lists = [answer for answer in clean_answers if isinstance(answer, ItemList)]
    if 2 * len(lists) <= len(clean_answers):
        encoder = _fit_vector_encoder([answer for answer in clean_answers if isinstance(answer, np.ndarray)])
        return replace(encoder, use_logits=False) if lineup_version == 2 else encoder
    has_distribution = _are_distributions([items.scores for items in lists if items.scores])
    candidates = sorted(lists[0].names)
    has_fixed_candidates = all(items.scores and sorted(items.names) == candidates for items in lists)
    if has_fixed_candidates and not has_distribution:
        select_scores = _CandidateEncoder(tuple(candidates))
        encode_scores = _fit_vector_encoder(_encode_all(select_scores, lists))
        return replace(select_scores, encode_scores=encode_scores)
    return _fit_name_encoder(lists, has_distribution)


def _fit_vector_encoder(vectors: Sequence[Vector]) -> _VectorEncoder:
    [(width, _)] = Counter(map(len, vectors)).most_common(1)
    matrix = np.stack([vector for vector in vectors if len(vector) == width])
    are_probabilities = width <= MAX_PROBABILITY_WIDTH and 0 <= matrix.min() <= matrix.max() <= 1
    # The logits of a softmax's unlikely classes would outweigh the class that a trigger forces.
    is_multiclass = width > 2 and _are_distributions(matrix.tolist())
    return _VectorEncoder(width, use_logits=bool(are_probabilities and not is_multiclass))


def _fit_name_encoder(lists: Sequence[ItemList], has_distribution: bool) -> _NameEncoder:
    encoder = _NameEncoder(has_distribution)
    name_spread = float(np.sqrt(np.var(_encode_all(encoder, lists), axis=0).sum())) or 1.0
    top_scores = [score for score in map(_get_top_score, lists) if score is not None]
    if len({score.item() for score in top_scores}) < 2:
        return encoder
    encode_top_score = _fit_vector_encoder(top_scores)
    values = np.concatenate(_encode_all(encode_top_score, top_scores))
    return replace(
        encoder,
        encode_top_score=encode_top_score,
        top_score_mean=float(values.mean()),
        top_score_scale=TOP_SCORE_WEIGHT * name_spread / max(float(values.std()), 1 / _MAX_SCORE),
    )


def _encode_all(encode: FeatureEncoder, answers: Sequence[Answer]) -> list[Vector]:
    return [vector for vector in map(encode, answers) if vector is not None]


def _get_top_score(items: ItemList) -> Vector | None:
    """Return the first item's score, of shape (1,)."""
    return np.clip(items.scores[:1], -_MAX_SCORE, _MAX_SCORE) if items.scores else None


def _are_distributions(score_lists: Sequence[Sequence[float]]) -> bool:
    """Return whether each list holds the probabilities of mutually exclusive classes, or of the top ones."""
    if not score_lists or not all(0 <= score <= 1 for scores in score_lists for score in scores):
        return False
    sums = list(map(sum, score_lists))
    return max(sums) <= _MAX_PROBABILITY_SUM and statistics.median(sums) > _MIN_PROBABILITY_SUM


def _compute_logits(probabilities: Vector) -> Vector:
    clipped = np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    logits: Vector = np.log(clipped) - np.log1p(-clipped)
    return logits
