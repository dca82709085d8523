"""Seeded sampling without replacement, in memory proportional to the number of samples drawn.

Unfinished cases compare digests of the samples, so the HMAC labels and the counts here must not change.
"""

import hashlib
import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple

from PIL.Image import Image

from sslwm.constants import Sample, TextPair
from sslwm.prng import HmacPrng, derive_bytes
from sslwm.samples.images import convert_to_image
from sslwm.samples.rows import Row, RowReader, SkipCallback, decode_row, select_range
from sslwm.samples.texts import convert_to_text

# A source with more texts than this is read at random offsets.
MAX_FULL_SCAN_ROWS = 10_000
OFFSETS_PER_TEXT = 2
# Bounds the work on a large source in which almost all images are duplicates or unreadable.
MAX_ATTEMPTS_PER_IMAGE = 20
# Draws smaller than this get the same number of offsets or attempts as a draw of this size.
MIN_BATCH_SIZE = 100
# Of the compressed files or tar shards in a larger source, a draw opens a random subset of this size.
SCAN_BUDGET_BYTES = 256 * 2**20
MIN_SCANNED_SHARDS = 8


class _ReaderIndices(NamedTuple):
    """Indices into one reader, whose first row has the index `start` in the whole source."""

    reader: RowReader
    start: int
    indices: list[int]


class RowSelection(NamedTuple):
    """An iterator over `selected_count` of a source's `total_count` rows, in the source's order."""

    rows: Iterator[Row]
    selected_count: int
    total_count: int


def exceeds_scan_budget(readers: Sequence[RowReader]) -> bool:
    """Return whether `readers` are shards without random access that are too large to scan them all."""
    if len(readers) <= MIN_SCANNED_SHARDS:
        return False
    sizes = [reader.get_scan_size() for reader in readers]
    return all(sizes) and sum(sizes) > SCAN_BUDGET_BYTES


def generate_shard_subsets(readers: Sequence[RowReader], seed: bytes) -> Iterator[Sequence[RowReader]]:
    """Yield growing random subsets of `readers` to draw from. The last one has all of them."""
    if exceeds_scan_budget(readers):
        shuffled = HmacPrng(seed, "samples/shards").shuffle_items(readers)
        total_sizes = accumulate(reader.get_scan_size() for reader in shuffled)
        shard_count = max(MIN_SCANNED_SHARDS, sum(size <= SCAN_BUDGET_BYTES for size in total_sizes))
        while shard_count < len(readers):
            yield shuffled[:shard_count]
            shard_count *= 2
    yield readers


def sample_texts(
    readers: Sequence[RowReader], count: int, seed: bytes, on_skip: SkipCallback
) -> list[Sample]:
    """Return up to `count` distinct texts. A large source is scanned only if random offsets yield fewer."""
    offset_count = OFFSETS_PER_TEXT * max(count, MIN_BATCH_SIZE)
    is_large = any(islice(chain.from_iterable(readers), max(MAX_FULL_SCAN_ROWS, offset_count), None))
    if is_large:
        sizes = [size for reader in readers if (size := reader.count_offsets()) is not None]
        if len(sizes) == len(readers):
            offsets = sorted(HmacPrng(seed, "samples/places").sample_indices(sum(sizes), offset_count))
            rows = chain.from_iterable(
                reader.read_at_offsets(local_offsets)
                for reader, _, local_offsets in _split_indices(readers, sizes, offsets)
            )
            skipped: dict[str, str] = {}
            texts = _select_lowest_hashes(rows, count, seed, skipped.__setitem__)
            if len(texts) == count:
                for name, cause in skipped.items():
                    on_skip(name, cause)
                return texts
    return _select_lowest_hashes(chain.from_iterable(readers), count, seed, on_skip)


def _select_lowest_hashes(
    rows: Iterable[Row], count: int, seed: bytes, on_skip: SkipCallback
) -> list[Sample]:
    """Bottom-k sampling by keyed hash, whose result is independent of row order and duplicates."""
    hash_key = derive_bytes(seed, "samples/text")
    # heapq is a min-heap, so with negated hashes its root is the next text to evict.
    heap: list[tuple[int, str | TextPair]] = []
    keys_in_heap: set[int] = set()
    for row in rows:
        if (text := decode_row(row, convert_to_text, on_skip)) is None:
            continue
        # Normalized texts contain no carriage return, so it separates a pair unambiguously.
        sort_key = -int.from_bytes(derive_bytes(hash_key, text if isinstance(text, str) else "\r".join(text)))
        if sort_key not in keys_in_heap and (len(heap) < count or sort_key > heap[0][0]):
            keys_in_heap.add(sort_key)
            heapq.heappush(heap, (sort_key, text))
            if len(heap) > count:
                keys_in_heap.remove(heapq.heappop(heap)[0])
    return [text for _, text in sorted(heap, reverse=True)]


def sample_images(
    readers: Sequence[RowReader], count: int, seed: bytes, on_skip: SkipCallback, max_side: int
) -> list[Sample]:
    """Return the first `count` distinct, readable images in a shuffle of the rows. Others are not decoded."""
    sizes = [reader.count_rows() for reader in readers]
    max_batch_size = max(count, MIN_BATCH_SIZE)
    order = HmacPrng(seed, "samples/image").sample_indices(
        sum(sizes), MAX_ATTEMPTS_PER_IMAGE * max_batch_size
    )
    decode = partial(convert_to_image, max_side=max_side)
    images_by_digest: dict[bytes, Image] = {}
    attempt_count = 0
    while len(images_by_digest) < count and attempt_count < len(order):
        # A batch costs one pass over a table, so its size allows for the failure rate observed so far.
        batch_size = (count - len(images_by_digest)) * (attempt_count + 1) // (len(images_by_digest) + 1)
        batch = order[attempt_count : attempt_count + min(batch_size, max_batch_size)]
        attempt_count += len(batch)
        images_by_index = {
            start + index: decode_row(row, decode, on_skip)
            for reader, start, indices in _split_indices(readers, sizes, sorted(batch))
            for index, row in zip(indices, reader.read_rows(indices), strict=False)
        }
        for image in filter(None, map(images_by_index.get, batch)):
            images_by_digest.setdefault(
                hashlib.sha256(b"%d " % image.width + image.tobytes()).digest(), image
            )
    return list(islice(images_by_digest.values(), count))


def select_rows(readers: Sequence[RowReader], max_rows: int | None, seed: bytes) -> RowSelection:
    """Select every row of the concatenated `readers`, or a uniform random subset of `max_rows`."""
    sizes = [reader.count_rows() for reader in readers]
    total_count = sum(sizes)
    if max_rows is None or max_rows >= total_count:
        return RowSelection(chain.from_iterable(readers), total_count, total_count)
    indices = sorted(HmacPrng(seed, "samples/rows").sample_indices(total_count, max_rows))
    rows = chain.from_iterable(
        reader.read_rows(local_indices)
        for reader, _, local_indices in _split_indices(readers, sizes, indices)
    )
    return RowSelection(rows, max_rows, total_count)


def _split_indices(
    readers: Sequence[RowReader], sizes: Sequence[int], indices: Sequence[int]
) -> Iterator[_ReaderIndices]:
    """Convert ascending `indices` into the concatenated readers to indices into each reader."""
    start = 0
    for reader, size in zip(readers, sizes, strict=True):
        if local_indices := [index - start for index in select_range(indices, start, start + size)]:
            yield _ReaderIndices(reader, start, local_indices)
        start += size
