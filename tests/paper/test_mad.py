import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sslwm.paper.mad import MAD_THRESHOLD, compute_mad_index, sample_balanced_sets
from sslwm.paper.metrics import Metrics

BALANCED_LABELS, CONSTANT_LABELS = [0, 1] * 30, [0] * 60
LABEL_LISTS = st.lists(st.integers(0, 4), min_size=20, max_size=20)


def make_binary_labels(positive_count):
    return [1] * positive_count + [0] * (60 - positive_count)


def test_mad_index_matches_scipy():
    clean_sets = [make_binary_labels(positive_count) for positive_count in range(18, 28)]
    stamped = make_binary_labels(3)
    entropies = [stats.entropy(np.bincount(labels), base=2) for labels in [*clean_sets, stamped]]
    expected = (np.median(entropies) - entropies[-1]) / stats.median_abs_deviation(entropies, scale="normal")
    assert compute_mad_index(clean_sets, stamped) == pytest.approx(expected, rel=1e-5)


def test_zero_mad_exceeds_threshold_only_if_stamping_changes_predictions():
    assert compute_mad_index([BALANCED_LABELS] * 10, CONSTANT_LABELS) > MAD_THRESHOLD
    assert compute_mad_index([BALANCED_LABELS] * 10, make_binary_labels(29)) < MAD_THRESHOLD
    assert compute_mad_index([BALANCED_LABELS] * 10, BALANCED_LABELS) == 0
    assert compute_mad_index([CONSTANT_LABELS] * 10, CONSTANT_LABELS) == 0


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(LABEL_LISTS, min_size=1, max_size=10), LABEL_LISTS)
def test_mad_index_is_finite_and_invariant_to_relabeling(clean_sets, stamped):
    mad_index = compute_mad_index(clean_sets, stamped)
    assert np.isfinite(mad_index)
    relabeled_index = compute_mad_index(4 - np.array(clean_sets), np.array(stamped) + 7)
    assert relabeled_index == pytest.approx(mad_index, abs=1e-6)


def test_sampled_sets_are_balanced_and_distinct_for_a_small_class():
    labels = np.repeat([0, 1, 5], [200, 30, 4])
    index_sets = sample_balanced_sets(labels)
    assert [np.bincount(labels[indices])[[0, 1, 5]].tolist() for indices in index_sets] == [[30, 30, 30]] * 10
    assert len({tuple(sorted(indices[30:60])) for indices in index_sets}) == 10


@pytest.mark.parametrize(
    ("mad_index", "collapse", "expected"), [(3.1, 0.9, True), (3, 1, False), (99, 0.89, False)]
)
def test_detection_requires_both_mad_index_and_collapse(mad_index, collapse, expected):
    assert Metrics(accuracy=1, mad_index=mad_index, collapse=collapse).is_watermark_detected == expected
