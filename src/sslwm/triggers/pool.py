"""A key's pool of triggers, without any information on which are live."""

from collections.abc import Sequence

from sslwm.constants import LINEUP_VERSION, Modality, PoolName, Sample, TextPair
from sslwm.triggers.image import Patch, derive_patches
from sslwm.triggers.text import WordPair, derive_word_pairs


class Pool:
    """The POOL_SIZE `triggers` of the pool `name`, derived from `seed` (see `Key.derive_pool_seed`).

    `lineup_version` selects the scores by which the line-up ranks them. It does not affect their stamps.
    """

    def __init__(
        self, seed: bytes, modality: Modality, name: PoolName = "main", lineup_version: int = LINEUP_VERSION
    ) -> None:
        self.lineup_version = lineup_version
        derive_triggers = derive_patches if modality == "image" else derive_word_pairs
        self.triggers: Sequence[Patch | WordPair] = derive_triggers(seed, name)

    def stamp(self, sample: Sample, trigger_index: int, placement_seed: int) -> Sample:
        """Return a copy of `sample` with the trigger. `placement_seed` >= 0 selects its position."""
        match self.triggers[trigger_index], sample:
            case WordPair() as word_pair, str():
                return word_pair.stamp(sample, placement_seed)
            case WordPair() as word_pair, TextPair():
                return TextPair(word_pair.stamp(sample.text, placement_seed), sample.text_pair)
            case Patch() as patch, _ if not isinstance(sample, str | TextPair):
                return patch.stamp(sample, placement_seed)
        raise TypeError(f"This pool's triggers cannot be stamped on a {type(sample).__name__}.")
