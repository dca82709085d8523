"""Confirming that the suspect of a repeated `verify` call is the one whose answers the case recorded.

Equal settings prove that for a model file, which they identify by digest, and for a URL with unchanged
credentials. They cannot for a function, whose answers may depend on any state, or after a change of
credentials, which may select another model. Such a suspect must reproduce the recorded answers.
"""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from sslwm.cases.query_runner import QueryInputs
from sslwm.cases.schema import CaseSettings
from sslwm.cases.transcript import Entry, Record, serialize_answer
from sslwm.errors import SslwmError
from sslwm.keys.key import Key
from sslwm.lineup.queries import Answer, ItemList, Vector
from sslwm.prng import derive_bytes
from sslwm.suspects.inputs import LazyInputs
from sslwm.suspects.protocol import Reply, Suspect
from sslwm.suspects.services.service import ServiceSuspect

# A service's queries are paid for, so only the latest are replayed. They hold the best-ranked triggers.
MAX_SERVICE_REPLAYS = 128
# A replayed vector's allowed error, as a fraction of the recorded vectors' RMS distance to their mean.
_VECTOR_TOLERANCE = 0.05


def hash_credentials(suspect: Suspect, key: Key, seed: bytes) -> str | None:
    """Return a slow hash of what the suspect's settings hide. No guess can be tested without the key."""
    if not isinstance(suspect, ServiceSuspect) or not (credentials := suspect.get_credentials()):
        return None
    salt = derive_bytes(key.secret, f"credentials/{seed.hex()}")
    return hashlib.scrypt(credentials, salt=salt, n=2**14, r=8, p=1, dklen=32).hex()


def confirm_identity(
    suspect: Suspect,
    settings: CaseSettings,
    credentials: str | None,
    records: Sequence[Record],
    inputs: QueryInputs,
) -> None:
    """Raise SslwmError unless `suspect`, whose settings equal the case's, gave the answers in `records`."""
    if credentials != settings.credentials:
        cause = "its credentials have changed"
        answered = [entry for record in records for entry in record.queries if entry.answer is not None]
        # Only stamped queries distinguish a marked copy from its original, so those are kept first.
        answered.sort(key=lambda entry: entry.trigger is not None)
        batches = [answered[-MAX_SERVICE_REPLAYS:]]
    elif settings.choices.suspect.get("kind") == "function":
        cause = "a function is not identified by its name"
        # Whole rounds, so that batches have their recorded composition. The latest differs soonest.
        rounds = itertools.groupby(records, key=lambda record: record.round)
        batches = [[entry for record in group for entry in record.queries] for _, group in rounds][::-1]
    else:
        return
    tolerance = _compute_tolerance([entry.answer for record in records for entry in record.queries])
    for entries in batches:
        _replay_entries(suspect, entries, inputs, tolerance, cause)


def _replay_entries(
    suspect: Suspect, entries: Sequence[Entry], inputs: QueryInputs, tolerance: float, cause: str
) -> None:
    def compare_reply(reply: Reply) -> None:
        for index, answer in zip(reply.positions, reply.answers, strict=True):
            if not _is_same_answer(answer, entries[index], tolerance):
                raise SslwmError(
                    f"The case was started with another suspect, or one whose answers vary: {cause}, and it "
                    "answered a recorded query differently. Choose a new directory, or give --same-suspect "
                    "(same_suspect=True) if you know that the model is unchanged."
                )

    suspect.ask(
        LazyInputs(len(entries), lambda index: inputs.build_input(entries[index].query)), compare_reply
    )


def _is_same_answer(answer: Answer, entry: Entry, tolerance: float) -> bool:
    recorded = entry.answer
    if isinstance(answer, np.ndarray) and isinstance(recorded, np.ndarray):
        return answer.shape == recorded.shape and bool(np.linalg.norm(answer - recorded) <= tolerance)
    if isinstance(answer, ItemList) and isinstance(recorded, ItemList):
        if not (answer.scores and recorded.scores):
            return answer.names == recorded.names
        # Rounding may swap two items with nearly equal scores.
        if sorted(answer.names) != sorted(recorded.names):
            return False
        return bool(np.linalg.norm(_sort_scores(answer) - _sort_scores(recorded)) <= tolerance)
    # Failures must be reproduced too, since those on live triggers can be the evidence for a detection.
    if answer is None or recorded is None:
        return answer is recorded
    return isinstance(answer, str) and serialize_answer(answer).label == entry.label


def _sort_scores(items: ItemList) -> Vector:
    """Return the scores of `items` in the order of their names."""
    return np.array([score for _, score in sorted(zip(items.names, items.scores or (), strict=True))])


def _compute_tolerance(answers: Sequence[Answer]) -> float:
    vectors = [answer for answer in answers if isinstance(answer, np.ndarray)] or [
        _sort_scores(answer) for answer in answers if isinstance(answer, ItemList) and answer.scores
    ]
    if not vectors:
        return 0.0
    matrix = np.stack([vector for vector in vectors if vector.shape == vectors[0].shape])
    return _VECTOR_TOLERANCE * float(np.sqrt(matrix.var(axis=0).sum()))
