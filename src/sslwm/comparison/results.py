"""The result of `sslwm.fidelity`, whose JSON form `sslwm fidelity --json` prints."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from sslwm.constants import Modality

# Inputs are counted under each of these cosines.
COSINE_THRESHOLDS = (0.97, 0.9)
COSINE_PERCENTILES = (0.1, 1, 5)
# Retrieval overlap compares this many nearest neighbours of each input.
NEIGHBOUR_COUNT = 10


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


# A file name that is not UTF-8 is decoded to lone surrogates, which JSON cannot hold.
type _Name = Annotated[str, BeforeValidator(_escape_surrogates)]


# JSON has no infinity, and the default, null, would pass a test such as jq's `.max_change < 0.1`.
class _Result(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    pass


class WorstInput(_Result, frozen=True):
    """An input on which the copy differs most.

    Attributes:
        name: Its file, or its file and row or line number.
        excerpt: The start of a text, with control characters escaped. None for an image.
        value: Its cosine for an embedding, or its change for a head.
    """

    name: _Name
    excerpt: str | None
    value: float | None


class EmbeddingFidelity(_Result, frozen=True):
    """How closely one pooled output of the copy matches the original's.

    Attributes:
        min_cosine: The lowest cosine similarity between an input's two vectors.
        percentiles: The cosine at each of COSINE_PERCENTILES, such as "0.1", without interpolation.
        median_cosine: The median of the cosines.
        mean_cosine: Their mean.
        counts_below: The number of inputs under each of COSINE_THRESHOLDS, such as "0.97".
        non_finite_count: The number of inputs for which either model outputs NaN or infinity. Their cosine
            is -1 and their distance is infinite.
        max_distance: The largest Euclidean distance between an input's two vectors, divided by the root mean
            square distance of the original's vectors from their mean. None if those do not vary.
        retrieval_overlap: The mean fraction of an input's NEIGHBOUR_COUNT nearest neighbours by cosine that
            the two models share. None if the retrieval subset is too small for them to differ.
        worst_inputs: The inputs with the lowest cosines, lowest first.
    """

    min_cosine: float
    percentiles: dict[str, float]
    median_cosine: float
    mean_cosine: float
    counts_below: dict[str, int]
    non_finite_count: int
    max_distance: float | None
    retrieval_overlap: float | None
    worst_inputs: list[WorstInput]


class HeadFidelity(_Result, frozen=True):
    """How closely one output of the copy's head matches the original's.

    An input's change is the largest absolute difference of any of its logits, divided by
    `standard_deviation`. Every change is None if that is 0.

    Attributes:
        standard_deviation: The square root of the variance of the original's logits across the inputs,
            averaged over the logits.
        max_change: The largest change.
        median_change: The median change.
        non_finite_count: The number of inputs for which either model outputs NaN or infinity, or whose
            logits differ in number. Their change is infinite.
        worst_inputs: The inputs with the largest changes, largest first.
    """

    standard_deviation: float
    max_change: float | None
    median_change: float | None
    non_finite_count: int
    worst_inputs: list[WorstInput]


class FidelityResult(_Result, frozen=True):
    """A comparison of `copy_name` with `original_name`.

    Attributes:
        original_name: The original's path, or its Hub id and revision.
        copy_name: The same for the copy.
        modality: What the models read.
        max_tokens: The length at which the original truncates a text. None for images.
        total_row_count: The number of rows in the data.
        selected_row_count: The number of those that were read: all, or `limit`.
        input_count: The number of inputs that were compared. Empty and unreadable rows have none.
        retrieval_subset_size: The number of distinct inputs among which retrieval overlap is measured.
        unreadable_count: The number of rows that were skipped.
        unreadable: The cause for each of those rows by name, up to 10,000.
        embeddings: The results for each pooled output, such as "cls", "mean" and "sentence".
        heads: The results for each output of the head, such as "logits". Empty if there is no head.
    """

    original_name: _Name
    copy_name: _Name
    modality: Modality
    max_tokens: int | None
    total_row_count: int
    selected_row_count: int
    input_count: int
    retrieval_subset_size: int
    unreadable_count: int
    unreadable: dict[_Name, _Name]
    embeddings: dict[str, EmbeddingFidelity]
    heads: dict[str, HeadFidelity]

    @property
    def min_cosine(self) -> float:
        """The lowest cosine of any input in any pooled output."""
        return min(embedding.min_cosine for embedding in self.embeddings.values())
