"""Batches of stamped samples from several domains, for WatermarkLoss."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslwm.constants import TextPair
from sslwm.embedding.shadow_data import ShadowData, open_shadow_data
from sslwm.errors import SslwmError
from sslwm.keys.key import Key
from sslwm.pretraining.ledger_entry import LedgerEntry, get_process_rank, open_ledger_entry
from sslwm.pretraining.trigger_sampling import GROUP_SIZE, KeyedTriggerSampler, SingleTriggerSampler

# Images are kept in memory at no more than this many pixels a side.
_MAX_IMAGE_SIZE = 256
# The loss needs two rows for a pairwise cosine, and with a key two clean rows for a variance.
_MIN_BATCH_SIZE = 2
_MIN_KEYED_BATCH_SIZE = 2 * GROUP_SIZE


class StampedBatch(NamedTuple):
    """`samples` are PIL images or strings, before preprocessing. `roles`, (batch_size,), is for the loss."""

    samples: list[Any]
    roles: Tensor


class StampedLoader:
    """An infinite sequence of batches, each balanced across domains.

    `loader[step]` depends only on `seed`, `step` and the process's rank.

    Args:
        data: A path or a list of samples, or a list of those with one element per domain.
        stamp: A saved key, or a function that stamps one sample. A key reserves a copy index.
        batch_size: Samples per batch. With a key, a multiple of 4 and at least 8.
        licensee: The copy's holder, for the ledger.
        resume: The index of an unfinished copy to continue, instead of reserving a new one.
        augment: A function from sample to sample, applied before stamping.
        size: The number of samples kept in memory, divided equally among the domains.
        seed: Selects those samples and the batches.
        column: The column to read from tables.
        encoding: The encoding of text files.
    """

    def __init__(
        self,
        data: ShadowData,
        stamp: Key | Callable[[Any], Any],
        batch_size: int = 64,
        *,
        licensee: str | None = None,
        resume: int | None = None,
        augment: Callable[[Any], Any] | None = None,
        size: int = 8000,
        seed: int = 0,
        column: str | None = None,
        encoding: str | None = None,
    ) -> None:
        ledger = stamp.ledger if isinstance(stamp, Key) else None
        if ledger is None and (not callable(stamp) or (licensee, resume) != (None, None)):
            raise SslwmError(
                f"`stamp` is a {type(stamp).__name__}, with licensee={licensee!r} and resume={resume!r}. "
                "Give a Key, or a stamping function with neither licensee nor resume."
            )
        _validate_batch_size(batch_size, size, has_key=ledger is not None)
        sources = open_shadow_data(data, column, encoding)
        domain_size = math.ceil(size / len(sources))
        self._domains = [
            [
                " ".join(sample) if isinstance(sample, TextPair) else sample
                for sample in source.draw(domain_size, str(seed).encode(), max_side=_MAX_IMAGE_SIZE)
            ]
            for source in sources
        ]
        self._batch_size = batch_size
        self._augment = augment
        self._seed = f"{seed}/{get_process_rank()}"
        self._entry: LedgerEntry | None = None
        self._sampler: KeyedTriggerSampler | SingleTriggerSampler
        if isinstance(stamp, Key):
            # Last, so that invalid arguments do not consume an index.
            self._entry = open_ledger_entry(stamp.ledger, sources[0].modality, licensee, resume)
            self._sampler = KeyedTriggerSampler.from_key(stamp, sources[0].modality, self.index)
        else:
            self._sampler = SingleTriggerSampler(stamp)

    def __getitem__(self, step: int) -> StampedBatch:
        rng = random.Random(f"{self._seed}/{step}")
        rows = self._sampler.sample_batch(self._batch_size, partial(self._draw_samples, rng), rng)
        return StampedBatch([row.sample for row in rows], torch.tensor([row.role for row in rows]))

    def __iter__(self) -> Iterator[StampedBatch]:
        return map(self.__getitem__, itertools.count())

    @property
    def index(self) -> int:
        """The copy's index in the ledger. Save it with each checkpoint, to pass as `resume`."""
        return self._get_entry().copy.index

    def finish(self, *weights: str | PathLike[str]) -> None:
        """Record the digests of the saved weight files in the ledger. The copy can then not be resumed."""
        self._get_entry().record_weights(weights)

    def _draw_samples(self, rng: random.Random, sample_count: int) -> list[Any]:
        """Return `sample_count` augmented samples, drawn round-robin from the domains."""
        domain_count = len(self._domains)
        start = rng.randrange(domain_count)
        samples = [
            rng.choice(self._domains[(start + offset) % domain_count]) for offset in range(sample_count)
        ]
        # Shuffled, so that a trigger's position in the batch does not correlate with a domain.
        rng.shuffle(samples)
        return [self._augment(copy(sample)) for sample in samples] if self._augment else samples

    def _get_entry(self) -> LedgerEntry:
        if self._entry is None:
            raise SslwmError(
                "This loader has no key, so it has no copy in a ledger. Pass a saved key as `stamp`."
            )
        return self._entry


def _validate_batch_size(batch_size: int, size: int, *, has_key: bool) -> None:
    minimum = _MIN_KEYED_BATCH_SIZE if has_key else _MIN_BATCH_SIZE
    if not minimum <= batch_size <= size or (has_key and batch_size % GROUP_SIZE):
        allowed = f"a multiple of {GROUP_SIZE}" if has_key else "a value"
        raise SslwmError(
            f"The batch size is {batch_size}. Set `batch_size` to {allowed} from {minimum} "
            f"to `size`, which is {size}."
        )
