"""A few clean queries that show, before a verification is paid for, whether its answers would be usable."""

from collections.abc import Iterator, Sequence

import numpy as np

from sslwm.cases.query_runner import get_input_text
from sslwm.constants import LINEUP_VERSION, Sample
from sslwm.lineup.checks.answer_form import MAX_UNUSABLE_FRACTION, check_answer_types
from sslwm.lineup.diagnostics import Diagnostic, ReasonCode
from sslwm.lineup.features import fit_feature_encoder
from sslwm.lineup.normalization import fit_normalizer
from sslwm.lineup.queries import Answer, ItemList, Observation, Query
from sslwm.suspects.protocol import Reply, Suspect
from sslwm.suspects.services.service import Exchange, ServiceSuspect

PROBE_SAMPLE_COUNT = 8


def send_probes(suspect: Suspect, samples: Sequence[Sample]) -> Iterator[Exchange | Answer]:
    """Yield the result for each sample on its own, then for all of them in the suspect's usual batches."""
    for sample in samples:
        if isinstance(suspect, ServiceSuspect):
            yield suspect.probe(sample)
        else:
            yield from _query_suspect(suspect, [sample])
    yield from _query_suspect(suspect, samples)


def diagnose_probes(samples: Sequence[Sample], answers: Sequence[Answer]) -> Diagnostic | None:
    """Apply the line-up's checks that need no stamped query to the `answers` of `send_probes`."""
    observations = [
        Observation(0, position, Query(position % len(samples)), answer)
        for position, answer in enumerate(answers)
    ]
    first_answers = {item.query: item.answer for item in observations[: len(samples)]}
    normalizer = fit_normalizer(first_answers, lambda query: get_input_text(samples[query.sample]))
    observations = normalizer.normalize_observations(observations)
    encoded = _encode_lists([item.answer for item in observations])
    return check_answer_types(observations) or _check_repeats(
        encoded[: len(samples)], encoded[len(samples) :]
    )


def _query_suspect(suspect: Suspect, samples: Sequence[Sample]) -> list[Answer]:
    replies: list[Reply] = []
    suspect.ask(samples, replies.append)
    answers = dict(pair for reply in replies for pair in zip(reply.positions, reply.answers, strict=True))
    return [answers[position] for position in range(len(samples))]


def _encode_lists(answers: Sequence[Answer]) -> Sequence[Answer]:
    """Replace each list of items with its feature vector."""
    if not (lists := [answer for answer in answers if isinstance(answer, ItemList)]):
        return answers
    return list(map(fit_feature_encoder(lists, LINEUP_VERSION), answers))


def _check_repeats(first_answers: Sequence[Answer], second_answers: Sequence[Answer]) -> Diagnostic | None:
    """Fail if many samples got another label the second time, or a vector much nearer to another's."""
    mismatch_count = 0
    for first, second in zip(first_answers, second_answers, strict=True):
        distance = _compute_distance(first, second)
        if isinstance(second, np.ndarray):
            mismatch_count += any(2 * _compute_distance(other, second) < distance for other in first_answers)
        else:
            mismatch_count += distance > 0
    if mismatch_count <= MAX_UNUSABLE_FRACTION * len(first_answers):
        return None
    return Diagnostic(
        ReasonCode.INCONSISTENT,
        f"answers do not repeat: {mismatch_count} of {len(first_answers)} inputs got another when resent",
    )


def _compute_distance(first: Answer, second: Answer) -> float:
    """Return the Euclidean distance of two vectors, and otherwise 0 for equal answers or infinity."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.shape == second.shape:
        return float(np.linalg.norm(first - second))
    return 0.0 if isinstance(first, str) and isinstance(second, str) and first == second else np.inf
