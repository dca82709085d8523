"""A deterministic pseudorandom generator built on HMAC-SHA256, so no library upgrade changes its output."""

import hmac
from collections.abc import Iterable


def derive_bytes(seed: bytes, label: str) -> bytes:
    """Return HMAC-SHA256(seed, label): 32 bytes that reveal nothing about `seed` or another label's."""
    return hmac.digest(seed, label.encode(), "sha256")


class HmacPrng:
    """HMAC in counter mode: draw n, from 0, uses `derive_bytes(derive_bytes(seed, label), str(n))`."""

    def __init__(self, seed: bytes, label: str) -> None:
        self._seed = derive_bytes(seed, label)
        self._counter = 0

    def next_int(self, bound: int) -> int:
        """Return a uniform integer in [0, bound). The modulo bias is below bound / 2**256."""
        value = int.from_bytes(derive_bytes(self._seed, str(self._counter)), "big")
        self._counter += 1
        return value % bound

    def sample_indices(self, population_size: int, sample_count: int) -> list[int]:
        """Return the first `sample_count` elements of a Fisher-Yates shuffle of range(population_size).

        Time and memory are O(sample_count).
        """
        swapped: dict[int, int] = {}
        indices = []
        for position in range(min(sample_count, population_size)):
            swap_position = position + self.next_int(population_size - position)
            indices.append(swapped.get(swap_position, swap_position))
            swapped[swap_position] = swapped.get(position, position)
        return indices

    def shuffle_items[Item](self, items: Iterable[Item]) -> list[Item]:
        """Return `items` as a new list in uniformly random order."""
        item_list = list(items)
        return [item_list[index] for index in self.sample_indices(len(item_list), len(item_list))]
