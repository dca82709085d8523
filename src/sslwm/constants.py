"""Constants and types that all packages share. The constants are part of the stored formats."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

# Triggers in each of a key's two pools.
POOL_SIZE = 128
# Triggers in a live set: those of one pool that a given copy responds to. The others are its decoys.
LIVE_SIZE = 16
# Copy indices per key.
MAX_COPIES = 1024
# Stored in each case. Any change to the stamps, the choice of queries or the scores needs a new version.
LINEUP_VERSION = 3
# The version of release 0.3.0, whose cases are still rechecked and continued.
MIN_LINEUP_VERSION = 2

type Modality = Literal["image", "text"]
PoolName = Literal["main", "reserve"]


class TextPair(NamedTuple):
    """One input of a sentence-pair task. Only `text` is stamped."""

    text: str
    text_pair: str


type Sample = str | TextPair | Image
