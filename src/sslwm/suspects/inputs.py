"""The inputs that a suspect receives: their digests, and a sequence that builds them on access."""

import hashlib
from collections.abc import Callable, Sequence
from typing import overload

from sslwm.constants import Sample, TextPair


def hash_input(sample: Sample) -> str:
    """Return the SHA-256 of the text or raw pixels, which does not depend on any file encoding."""
    if isinstance(sample, str):
        header, content = "text", sample.encode()
    elif isinstance(sample, TextPair):
        header, content = f"pair {len(sample.text.encode())}", "".join(sample).encode()
    else:
        header, content = f"image {sample.width} {sample.height}", sample.tobytes()
    digest = hashlib.sha256(f"{header}\n".encode())
    digest.update(content)
    return digest.hexdigest()


class LazyInputs(Sequence[Sample]):
    """Calls `build_input(index)` on each access, so that a round of images is never in memory at once."""

    def __init__(self, input_count: int, build_input: Callable[[int], Sample]) -> None:
        self._indices = range(input_count)
        self._build_input = build_input

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return list(map(self._build_input, self._indices[index]))
        return self._build_input(self._indices[index])
