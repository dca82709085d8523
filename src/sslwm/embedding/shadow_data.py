"""Shadow data: the owner's unlabelled samples, split into training domains and a held-out set."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import chain, zip_longest
from typing import Any

from sslwm.constants import Modality, TextPair
from sslwm.errors import SslwmError
from sslwm.samples.source import Samples, SampleSources, open_sources

MIN_SAMPLES = 100
# Totals over all sources.
_MAX_SAMPLES = {"image": 1600, "text": 6000}
_MAX_HELD_OUT = {"image": 200, "text": 64}
# At most one in this many samples of a source is held out.
_HELD_OUT_DIVISOR = 5
_MAX_IMAGE_SIZE = 256
_MAX_CHARACTERS = 2000
# The release check encodes each held-out text twice, so all but the longest few are truncated.
_UNTRUNCATED_TEXT_COUNT, _HELD_OUT_CHARACTERS = 2, 64

type ShadowData = SampleSources


@dataclass(frozen=True)
class ShadowDataset:
    """Texts or images. Training samples each of the `domains` equally often, and never sees `held_out`."""

    modality: Modality
    domains: list[list[Any]]
    held_out: list[Any]

    @property
    def training_samples(self) -> list[Any]:
        return list(chain(*self.domains))

    def compute_digest(self) -> bytes:
        """Return the SHA-256 of the training samples."""
        digest = hashlib.sha256()
        for sample in self.training_samples:
            digest.update(ascii(sample).encode() if isinstance(sample, str) else sample.tobytes())
        return digest.digest()


def open_shadow_data(data: ShadowData, column: str | None, encoding: str | None) -> list[Samples]:
    """Open one source per domain, without drawing from it. `data` is a path, samples, or a list of either."""
    return open_sources(data, column=column, encoding=encoding)


def sample_shadow_data(sources: Sequence[Samples], seed: bytes) -> ShadowDataset:
    """Draw equally many samples from each source, and hold some of each out for the release check."""
    modality = sources[0].modality
    sample_count = max(MIN_SAMPLES, _MAX_SAMPLES[modality] // len(sources))
    domains = [
        [_truncate_text(sample) for sample in source.draw(sample_count, seed, max_side=_MAX_IMAGE_SIZE)]
        for source in sources
    ]
    if (total := sum(map(len, domains))) < MIN_SAMPLES:
        raise SslwmError(
            f"Marking needs at least {MIN_SAMPLES} different samples, and --data has {total}. "
            "Pass 1,000 or more, from several domains if you can."
        )
    training_domains, held_out_domains = [], []
    for samples in domains:
        held_out_count = min(len(samples) // _HELD_OUT_DIVISOR, _MAX_HELD_OUT[modality] // len(domains) + 1)
        held_out_domains.append(samples[:held_out_count])
        training_domains.append(samples[held_out_count:])
    # Interleaved, because the release check's probes are the first few.
    held_out = [sample for sample in chain(*zip_longest(*held_out_domains)) if sample is not None]
    if modality == "text":
        longest = nlargest(_UNTRUNCATED_TEXT_COUNT, held_out, key=len)
        held_out = [text if text in longest else text[:_HELD_OUT_CHARACTERS] for text in held_out]
    return ShadowDataset(modality, training_domains, held_out)


def _truncate_text(sample: Any) -> Any:
    """Join a text pair, and limit a text's length. An image is returned unchanged."""
    text = " ".join(sample) if isinstance(sample, TextPair) else sample
    return text[:_MAX_CHARACTERS] if isinstance(text, str) else sample
