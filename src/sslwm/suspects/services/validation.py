"""Check each response against the earlier responses of the same service."""

import textwrap
from collections.abc import Sequence
from enum import Enum, auto

from sslwm.constants import Sample
from sslwm.samples.source import get_modality
from sslwm.suspects.batch_order import is_out_of_order, is_permutation
from sslwm.suspects.predictions import ResponseParseError, merge_schemas
from sslwm.suspects.services.responses import AmbiguousBatchError, ParsedResponse

_MAX_QUOTED_SCHEMA_LENGTH = 200


class _IndexRole(Enum):
    UNKNOWN = auto()
    INPUT_POSITION = auto()
    OTHER = auto()


class ResponseValidator:
    """Requires the schema of the first valid response, and a consistent meaning of the index field."""

    def __init__(self) -> None:
        self._reference_schema: str | None = None
        self._index_role = _IndexRole.UNKNOWN
        self._indexed_labels: set[tuple[int, str]] = set()

    def set_reference(self, response: ParsedResponse) -> None:
        """Require the schema of `response`, which an earlier run has accepted."""
        self._reference_schema = response.predictions[0].schema

    def validate(self, response: ParsedResponse, samples: Sequence[Sample]) -> None:
        """Raise ResponseParseError if `response` is inconsistent with `samples` or earlier responses."""
        expected = self._reference_schema or response.predictions[0].schema
        for prediction in response.predictions:
            if (merged := merge_schemas(expected, prediction.schema)) is None:
                before, after = (
                    textwrap.shorten(schema, _MAX_QUOTED_SCHEMA_LENGTH)
                    for schema in (expected, prediction.schema)
                )
                raise ResponseParseError(f"its schema changed from ({before}) to ({after})")
            expected = merged
        if response.indices:
            self._validate_indices(response, response.indices)
        is_reordered = response.indices and is_permutation(response.indices)
        if not is_reordered and is_out_of_order(response.items, samples):
            raise AmbiguousBatchError("its items may be in another order than the inputs")
        if response.may_be_padded and get_modality(samples[0]) == "text":
            raise AmbiguousBatchError("its token vectors may include the padding of the batch")
        self._reference_schema = expected

    def _validate_indices(self, response: ParsedResponse, indices: list[int]) -> None:
        """Accept a reordered batch only once the indices are known to be input positions.

        Class indices can form a permutation by chance, and ordering by them would swap the answers.
        """
        if self._index_role is _IndexRole.UNKNOWN:
            self._index_role = self._infer_index_role(response, indices)
        is_increasing = indices == sorted(set(indices))
        if not is_increasing and is_permutation(indices) != (self._index_role is _IndexRole.INPUT_POSITION):
            raise AmbiguousBatchError(f"its indices {indices} do not identify the inputs with certainty")

    def _infer_index_role(self, response: ParsedResponse, indices: list[int]) -> _IndexRole:
        if not is_permutation(indices):
            return _IndexRole.OTHER
        for index, answer in zip(sorted(indices), response.answers, strict=True):
            if not isinstance(answer, str):
                return _IndexRole.INPUT_POSITION if len(indices) > 1 else _IndexRole.UNKNOWN
            self._indexed_labels.add((index, answer))
        # Class indices correspond one to one with labels.
        index_count, label_count = (len(set(column)) for column in zip(*self._indexed_labels, strict=True))
        is_one_to_one = index_count == label_count == len(self._indexed_labels)
        return _IndexRole.UNKNOWN if is_one_to_one else _IndexRole.INPUT_POSITION
