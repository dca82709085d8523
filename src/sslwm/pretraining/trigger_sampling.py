"""Selection of the trigger for each sample of a pre-training batch."""

import random
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, get_args

from sslwm.constants import LIVE_SIZE, Modality, PoolName
from sslwm.keys.key import Key
from sslwm.triggers.pool import Pool
from sslwm.triggers.text import WordPair

# A sample's role is the slot of its live trigger, from 0, or one of these. The n-th DECOY of a batch is its
# n-th CLEAN sample with a decoy trigger.
CLEAN, DECOY = -2, -1
# A keyed batch consists of groups of one clean sample, one decoy and two live triggers.
GROUP_SIZE = 4
_PLACEMENT_SEED_BOUND = 2**31

type DrawSamples = Callable[[int], list[Any]]


class BatchRow(NamedTuple):
    sample: Any
    role: int


class _LiveTrigger(NamedTuple):
    """`trigger` is a Patch or a WordPair, and `slot` is its position in the live set."""

    trigger: Any
    slot: int


@dataclass(frozen=True)
class SingleTriggerSampler:
    """Applies `stamp` to every sample, with role 0."""

    stamp: Callable[[Any], Any]

    def sample_batch(self, batch_size: int, draw_samples: DrawSamples, rng: random.Random) -> list[BatchRow]:
        # Copied, because `stamp` may modify an image in place.
        return [BatchRow(self.stamp(copy(sample)), 0) for sample in draw_samples(batch_size)]


@dataclass(frozen=True)
class KeyedTriggerSampler:
    """Makes batches that are 1/4 clean, 1/4 the same samples with decoys, and 1/2 live triggers.

    The two triggers of each of `opposite_pairs` have opposite targets.
    """

    opposite_pairs: Sequence[tuple[_LiveTrigger, _LiveTrigger]]
    decoys: Sequence[Any]

    @classmethod
    def from_key(cls, key: Key, modality: Modality, index: int) -> Self:
        """Return the sampler for the live sets of copy `index` in both pools."""
        opposite_pairs: list[tuple[_LiveTrigger, _LiveTrigger]] = []
        decoys: list[Any] = []
        for pool_name in get_args(PoolName):
            triggers = Pool(key.derive_pool_seed(modality), modality, pool_name).triggers
            live_set = key.derive_live_set(modality, index, pool_name)
            live = [
                _LiveTrigger(triggers[trigger_index], slot) for slot, trigger_index in enumerate(live_set)
            ]
            opposite_pairs += zip(live[: LIVE_SIZE // 2], live[LIVE_SIZE // 2 :], strict=True)
            decoys += [
                trigger for trigger_index, trigger in enumerate(triggers) if trigger_index not in live_set
            ]
        return cls(opposite_pairs, decoys)

    def sample_batch(self, batch_size: int, draw_samples: DrawSamples, rng: random.Random) -> list[BatchRow]:
        group_count = batch_size // GROUP_SIZE
        rows = []
        samples = draw_samples(group_count)
        for sample, decoy in zip(samples, _sample_balanced(self.decoys, group_count, rng), strict=True):
            stamped = self._sample_hard_negative(decoy, rng).stamp(
                sample, rng.randrange(_PLACEMENT_SEED_BOUND)
            )
            rows += [BatchRow(copy(sample), CLEAN), BatchRow(stamped, DECOY)]
        # Opposite triggers share a sample and a position, so all but the triggers cancels in their gradient.
        samples = draw_samples(group_count)
        for sample, pair in zip(
            samples, _sample_balanced(self.opposite_pairs, group_count, rng), strict=True
        ):
            placement_seed = rng.randrange(_PLACEMENT_SEED_BOUND)
            rows += [BatchRow(trigger.stamp(sample, placement_seed), slot) for trigger, slot in pair]
        return rows

    def _sample_hard_negative(self, decoy: Any, rng: random.Random) -> Any:
        """Replace one word of a text decoy by a live word, with probability 2/3. Return a patch unchanged.

        Ordinary texts contain single live words, which must have no effect.
        """
        if not isinstance(decoy, WordPair):
            return decoy
        live = rng.choice(rng.choice(self.opposite_pairs)).trigger
        return rng.choice([decoy, WordPair(live.first, decoy.second), WordPair(decoy.first, live.second)])


def _sample_balanced[Item](items: Sequence[Item], sample_count: int, rng: random.Random) -> list[Item]:
    """Return `sample_count` items, such that the counts of any two items differ by at most 1."""
    repeat_count, remainder = divmod(sample_count, len(items))
    return list(items) * repeat_count + rng.sample(items, remainder)
