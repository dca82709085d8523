"""Detect from their own fields that a batch's outputs are not in the order of its inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sslwm.constants import Sample
from sslwm.suspects.predictions import ANSWER_FIELDS, convert_to_builtin

_INTEGER = re.compile(r"-?[0-9]{1,20}")


def parse_indices(values: Sequence[Any]) -> list[int] | None:
    """Return `values` as integers if all are integers, quoted or not."""
    if all(isinstance(value, int | str) and _INTEGER.fullmatch(str(value)) for value in values):
        return list(map(int, values))
    return None


def is_permutation(indices: list[int]) -> bool:
    """Return whether `indices` number a batch from 0 or from 1, in any order."""
    start = min(indices)
    return start in (0, 1) and sorted(indices) == list(range(start, start + len(indices)))


def is_out_of_order(items: Sequence[Any], samples: Sequence[Sample]) -> bool:
    """Return whether a field of the batch `items` numbers or quotes the `samples` in another order."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return False
    texts = [sample for sample in samples if isinstance(sample, str)]
    for name in items[0].keys() - set(ANSWER_FIELDS):
        values = [convert_to_builtin(item.get(name)) for item in items]
        if (indices := parse_indices(values)) and is_permutation(indices) and indices != sorted(indices):
            return True
        if (
            all(isinstance(value, str) for value in values)
            and values != texts
            and sorted(values) == sorted(texts)
        ):
            return True
    return False
