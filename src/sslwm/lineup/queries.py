"""The queries of a line-up and the answers to them."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Scores are compared at this precision, so that rounding differences between machines change no decision.
SCORE_DECIMALS = 4
# A longer list of items is truncated to this length.
MAX_ITEMS = 256

type Vector = NDArray[np.float64]
# The part of the input that an item labels: its text, or its start and end offsets in characters.
type Mention = str | tuple[int, int]


@dataclass(frozen=True)
class ItemList:
    """An answer that is a list, perhaps empty, of search hits, reranked documents, tags or token labels.

    `scores` and `mentions` are parallel to `names`. If `is_ranked` is false, the order has no meaning.
    A case stores these fields, so their names must not change.
    """

    names: tuple[str, ...]
    scores: tuple[float, ...] | None = None
    mentions: tuple[Mention, ...] | None = None
    is_ranked: bool = True

    def __post_init__(self) -> None:
        lengths = {len(column) for column in (self.names, self.scores, self.mentions) if column is not None}
        if len(lengths) > 1 or len(self.names) > MAX_ITEMS:
            raise ValueError(f"names, scores and mentions must have one length of at most {MAX_ITEMS}")
        if not all(map(math.isfinite, self.scores or ())):
            raise ValueError("scores must be finite")


class ScoredLabel(str):
    """The label with the top score. `items` holds all labels of the output, by descending score."""

    items: ItemList

    @classmethod
    def from_items(cls, label: str, items: ItemList) -> Self:
        scored_label = cls(label)
        scored_label.items = items
        return scored_label


# A label, a vector, a list of items, or None for a query that failed every retry.
type Answer = str | Vector | ItemList | None


def get_items(answer: Answer) -> ItemList | None:
    """Return the items of an ItemList or a ScoredLabel, and None for any other answer."""
    if isinstance(answer, ScoredLabel):
        return answer.items
    return answer if isinstance(answer, ItemList) else None


def get_names(answer: Answer) -> tuple[str, ...]:
    """Return the label or the item names in `answer`. A vector and a failure have none."""
    if isinstance(answer, ItemList):
        return answer.names
    return (answer,) if isinstance(answer, str) else ()


class Query(NamedTuple):
    """The sample with index `sample`, stamped with the pool's `trigger`, or clean if `trigger` is None."""

    sample: int
    trigger: int | None = None
    placement_seed: int = 0


@dataclass(frozen=True)
class Observation:
    """One query and its answer. `position` is its index in the round's sending order."""

    round: int
    position: int
    query: Query
    answer: Answer

    @property
    def answer_key(self) -> Hashable:
        """A value that is equal for equal answers."""
        return self.answer.tobytes() if isinstance(self.answer, np.ndarray) else self.answer


# Called once for the clean queries and once for each round. Returns the answers in query order.
type QueryFunction = Callable[[Sequence[Query]], Sequence[Answer]]
# Returns the text that a query sent, or "" for an image.
type TextLookup = Callable[[Query], str]
