"""Trigger scores and probe selection for a suspect that answers with labels."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from sslwm.constants import POOL_SIZE
from sslwm.lineup.queries import Answer, Query, Vector

# The fractions of queries on which a trigger may force its label, and their prior probabilities.
_EFFECT_SIZES = np.array([0, 0.15, 0.4, 0.7, 0.95])[:, None]
_EFFECT_PRIOR = np.array([0.68, 0.12, 0.06, 0.05, 0.09])[:, None]
# The total pseudo-count of the Dirichlet prior on a sample's background distribution.
_PRIOR_STRENGTH = 2
# The Jeffreys pseudo-count for each label that a stamp may change an answer to.
_LABEL_PSEUDO_COUNT = 0.5
# By line-up version: the prior probability that a trigger with an effect randomizes the label.
_RANDOM_LABEL_PRIOR = {2: 0.0, 3: 0.05}
_EM_ITERATIONS = 2
# Rarer labels share one class index, which bounds the work when answers never repeat.
_MAX_LABELS = 1024


class LabelScorer:
    """Scores each trigger by the log Bayes factor of "has an effect" against "follows the background".

    The effect is to force one label or, for a suspect that defends itself, to draw one uniformly at random.
    A sample's *background* is its label distribution under stamps in general, so a change that every trigger
    causes scores little. A failed query is its own class (None), since a suspect may refuse stamped inputs.
    Samples without a clean answer share one background.
    """

    def __init__(self, clean_labels: Mapping[int, str], lineup_version: int) -> None:
        self._random_label_prior = _RANDOM_LABEL_PRIOR[lineup_version]
        self.samples = list(clean_labels)
        self.scores: Vector = np.zeros(POOL_SIZE)
        self.any_prediction_changed = False
        self._row_by_sample = {sample: row for row, sample in enumerate(clean_labels)}
        self._clean_labels = [*clean_labels.values(), Counter(clean_labels.values()).most_common(1)[0][0]]
        # One entry for each stamped query.
        self._rows: list[int] = []
        self._triggers: list[int] = []
        self._labels: list[str | None] = []
        self._unforced_probability: Vector = np.zeros(0)
        self._expected_surprisal: Vector = np.zeros((POOL_SIZE, len(clean_labels)))

    def get_expected_surprisal(self, trigger: int) -> Vector:
        """Return the surprisal, in nats, of the label that `trigger` may force. Shape (len(samples),)."""
        surprisal: Vector = self._expected_surprisal[trigger]
        return surprisal

    def add_answers(self, answers: Mapping[Query, Answer]) -> None:
        for query, answer in answers.items():
            assert query.trigger is not None
            row, label = (
                self._row_by_sample.get(query.sample, -1),
                answer if isinstance(answer, str) else None,
            )
            self._rows.append(row % len(self._clean_labels))
            self._triggers.append(query.trigger)
            self._labels.append(label)
            self.any_prediction_changed |= label not in (None, self._clean_labels[row])
        self._unforced_probability = np.append(self._unforced_probability, np.ones(len(answers)))
        self._fit_scores()

    def _fit_scores(self) -> None:
        """Run expectation maximization, so that forced answers do not count towards a background."""
        rows, triggers, unforced = np.array(self._rows), np.array(self._triggers), self._unforced_probability
        clean, labels = np.split(
            _encode_labels([*self._clean_labels, *self._labels]), [len(self._clean_labels)]
        )
        # One extra class, since a trigger may force a label that has not been observed.
        class_count = int(max(clean.max(), labels.max())) + 2
        observed_count = class_count - 1
        # The hypotheses are: forces class 0, ..., forces the last class, draws an observed class at random.
        hypothesis_prior = np.append(
            np.full(class_count, (1 - self._random_label_prior) / class_count), self._random_label_prior
        )
        random_columns = np.full_like(labels, class_count)
        shape = (POOL_SIZE, len(hypothesis_prior))
        query_counts = np.bincount(triggers, minlength=POOL_SIZE)
        log_base = np.log(_EFFECT_PRIOR) + np.log1p(-_EFFECT_SIZES) * query_counts
        for _ in range(_EM_ITERATIONS):
            counts = _smooth_counts(clean, _sum_by_cell(rows, labels, unforced, (len(clean), class_count)))
            totals = counts.sum(1)
            leave_one_out = (counts[rows, labels] - unforced) / (totals[rows] - unforced)
            forced_odds = (_EFFECT_SIZES / (1 - _EFFECT_SIZES) / leave_one_out)[1:]
            # The two hypotheses that can explain each answer, with their odds against the background.
            explanations = ((labels, forced_odds), (random_columns, forced_odds / observed_count))
            # Shape (nonzero effect size, trigger, hypothesis).
            log_joint = log_base[1:, :, None] + sum(
                np.stack([_sum_by_cell(triggers, columns, row, shape) for row in np.log1p(odds)])
                for columns, odds in explanations
            )
            log_max = log_joint.max((0, 2), where=hypothesis_prior > 0, initial=-np.inf)
            posterior = np.exp(np.minimum(log_joint - log_max[:, None], 0)) * hypothesis_prior
            normalizer = posterior.sum((0, 2))
            self.scores = log_max + np.log(normalizer / _EFFECT_PRIOR[1:].sum())
            posterior /= normalizer[:, None]
            log_odds = self.scores + np.log(_EFFECT_PRIOR[1:].sum() / _EFFECT_PRIOR[0])
            effect_probability = np.exp(-np.logaddexp(0, -log_odds))
            forced = sum(
                (posterior[:, triggers, columns] * odds / (1 + odds)).sum(0) for columns, odds in explanations
            )
            unforced = 1 - effect_probability[triggers] * forced
        self._unforced_probability = unforced
        hypothesis_weights = (posterior * _EFFECT_SIZES[1:, :, None]).sum(0)
        targets = hypothesis_weights[:, :class_count]
        targets[:, :observed_count] += hypothesis_weights[:, class_count:] / observed_count
        self._expected_surprisal = (
            targets / targets.sum(1, keepdims=True) @ np.log(totals[:-1] / counts[:-1].T)
        )


def _smooth_counts(clean_labels: NDArray[np.intp], counts: Vector) -> Vector:
    """Add hierarchical pseudo-counts to `counts`, of shape (samples, classes).

    The prior of a sample is the distribution of the other samples with its clean label. It backs off to the
    global rate of label changes and the global distribution of their targets.
    """
    is_clean_label = np.equal.outer(clean_labels, np.arange(counts.shape[1]))
    change_counts = (counts * ~is_clean_label).sum(0)
    change_rate = (change_counts.sum() + 1) / (counts.sum() + 2)
    targets = (change_counts + _LABEL_PSEUDO_COUNT) * ~is_clean_label
    global_prior = (1 - change_rate) * is_clean_label + change_rate * targets / targets.sum(1, keepdims=True)
    frequencies = counts / (counts.sum(1, keepdims=True) + _PRIOR_STRENGTH)
    prior = np.equal.outer(clean_labels, clean_labels) @ frequencies - frequencies + global_prior
    smoothed: Vector = counts + _PRIOR_STRENGTH * prior / prior.sum(1, keepdims=True)
    return smoothed


def _encode_labels(labels: list[str | None]) -> NDArray[np.intp]:
    """Return class indices, assigned by descending frequency."""
    indices = {label: index for index, (label, _) in enumerate(Counter(labels).most_common(_MAX_LABELS))}
    return np.array([indices.get(label, _MAX_LABELS) for label in labels])


def _sum_by_cell(
    rows: NDArray[np.intp], columns: NDArray[np.intp], weights: Vector, shape: tuple[int, int]
) -> Vector:
    cells = np.bincount(rows * shape[1] + columns, weights, shape[0] * shape[1])
    return cells.reshape(shape).astype(np.float64, copy=False)
