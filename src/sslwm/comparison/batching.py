"""Group a stream of inputs into batches with little padding, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

from sslwm.constants import Sample, TextPair
from sslwm.encoders.protocol import Encoder, TextEncoder
from sslwm.samples.source import NamedSample
from sslwm.training.batching import group_by_cost

# A chunk is the decoded inputs that are in memory at once. It ends when it reaches any of these.
_MAX_CHUNK_INPUTS = 1024
_MAX_CHUNK_CHARACTERS = 1_000_000
_MAX_CHUNK_PIXELS = 32_000_000
# A batch of several texts has at most this many tokens, with padding, for each unit of the batch size.
_TOKENS_PER_UNIT_COST = 64


def generate_batches(
    inputs: Iterable[NamedSample], encoder: Encoder, batch_size: int
) -> Iterator[list[NamedSample]]:
    """Yield every input once, in batches of at most `batch_size`. Texts are grouped by token count."""
    for chunk in _generate_chunks(inputs):
        for group in group_by_cost(_compute_costs([sample for _, sample in chunk], encoder), batch_size):
            for indices in batched(group, batch_size, strict=False):
                yield [chunk[index] for index in indices]


def _generate_chunks(inputs: Iterable[NamedSample]) -> Iterator[list[NamedSample]]:
    chunk, used_fraction = [], 0.0
    for named_sample in inputs:
        chunk.append(named_sample)
        used_fraction += _compute_chunk_fraction(named_sample.sample)
        if len(chunk) == _MAX_CHUNK_INPUTS or used_fraction >= 1:
            yield chunk
            chunk, used_fraction = [], 0.0
    if chunk:
        yield chunk


def _compute_chunk_fraction(sample: Sample) -> float:
    if isinstance(sample, str | TextPair):
        return len(sample if isinstance(sample, str) else "".join(sample)) / _MAX_CHUNK_CHARACTERS
    return sample.width * sample.height / _MAX_CHUNK_PIXELS


def _compute_costs(samples: Sequence[Any], encoder: Encoder) -> list[float]:
    if not isinstance(encoder, TextEncoder):
        return [1] * len(samples)
    # Tokenizing once more is cheaper than the 25 to 60% of padding that grouping by characters leaves.
    token_ids = encoder.tokenizer(samples, truncation=True, max_length=encoder.max_tokens)["input_ids"]
    return [len(row) / _TOKENS_PER_UNIT_COST for row in token_ids]
