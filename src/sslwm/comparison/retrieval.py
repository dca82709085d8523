"""Retrieval overlap on a bounded random subset of a stream of inputs."""

import heapq
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sslwm.comparison.results import NEIGHBOUR_COUNT
from sslwm.encoders.protocol import Outputs

MAX_SUBSET_SIZE = 2000


class RetrievalSubset:
    """Both models' vectors for the MAX_SUBSET_SIZE distinct inputs with the lowest hashes."""

    def __init__(self) -> None:
        # heapq is a min-heap, so with negated hashes its root is the next input to evict.
        self._negated_hashes: list[int] = []
        self._row_by_hash: dict[int, int] = {}
        # For each output, (2, MAX_SUBSET_SIZE, C): the original's vectors, and the copy's.
        self._vectors: Outputs = {}

    def __len__(self) -> int:
        return len(self._row_by_hash)

    def add_batch(self, sample_hashes: Sequence[int], original: Outputs, copy: Outputs) -> None:
        """`original` and `copy` have a row for each of `sample_hashes`. Equal inputs have equal hashes."""
        if not self._vectors:
            self._vectors = {
                name: torch.zeros(2, MAX_SUBSET_SIZE, vectors.shape[1]) for name, vectors in original.items()
            }
        for index, sample_hash in enumerate(sample_hashes):
            if (row := self._allocate_row(sample_hash)) is not None:
                for name, vectors in self._vectors.items():
                    vectors[0, row], vectors[1, row] = original[name][index], copy[name][index]

    def compute_overlap(self, name: str) -> float | None:
        """Return the mean fraction of nearest neighbours that the two models share in output `name`."""
        if len(self) <= NEIGHBOUR_COUNT + 1:
            return None
        original, copy = self._vectors[name][:, : len(self)]
        is_shared = (_find_neighbours(original)[:, :, None] == _find_neighbours(copy)[:, None]).any(2)
        is_finite = (original - copy).isfinite().all(1, keepdim=True)
        return float((is_shared & is_finite).double().mean())

    def _allocate_row(self, sample_hash: int) -> int | None:
        """Return the row for a new member of the subset, or None if `sample_hash` does not become one."""
        if sample_hash in self._row_by_hash:
            return None
        if len(self) < MAX_SUBSET_SIZE:
            row = len(self)
            heapq.heappush(self._negated_hashes, -sample_hash)
        elif -sample_hash > self._negated_hashes[0]:
            row = self._row_by_hash.pop(-heapq.heapreplace(self._negated_hashes, -sample_hash))
        else:
            return None
        self._row_by_hash[sample_hash] = row
        return row


def _find_neighbours(vectors: Tensor) -> Tensor:
    """Return the indices (N, NEIGHBOUR_COUNT) of the other `vectors` (N, C) with the highest cosines."""
    unit_vectors = functional.normalize(vectors.double())
    similarities = (unit_vectors @ unit_vectors.T).nan_to_num_(-math.inf).fill_diagonal_(-math.inf)
    return similarities.topk(NEIGHBOUR_COUNT).indices
