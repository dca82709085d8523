"""Select the fixed documents that a reranker scores against every query."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sslwm.constants import Sample, TextPair
from sslwm.errors import SslwmError
from sslwm.samples.source import open_samples

DEFAULT_DOCUMENT_COUNT = 8
# TEI's default limit is 32 texts per request, and the second sentence of a pair is one of them.
MAX_DOCUMENT_COUNT = 31
# A cross-encoder reads the query and a document as one sequence, so a long document dilutes the trigger.
MAX_DOCUMENT_WORDS = 12
# The corresponding limit for scripts without spaces, in UTF-8.
MAX_DOCUMENT_BYTES = 96
# Constant, so that `probe` and every case get the same documents from one file.
_DRAW_SEED = b"documents"


def select_documents(samples: Sequence[Sample]) -> tuple[str, ...]:
    """Return up to DEFAULT_DOCUMENT_COUNT distinct documents, truncated from the first text `samples`."""
    return _truncate_documents(samples)[:DEFAULT_DOCUMENT_COUNT]


def read_documents(source: Path | Sequence[str]) -> tuple[str, ...]:
    """Return the truncated texts of `source`, or a random MAX_DOCUMENT_COUNT of them if it has more."""
    opened_source = open_samples(source)
    if opened_source.modality != "text":
        raise SslwmError("--documents holds images. Give a file with one text per line.")
    return _truncate_documents(opened_source.draw(MAX_DOCUMENT_COUNT, _DRAW_SEED))


def _truncate_documents(samples: Iterable[Sample]) -> tuple[str, ...]:
    """Return the distinct truncated texts of `samples`. The text of a pair is its second sentence."""
    texts = (sample.text_pair if isinstance(sample, TextPair) else str(sample) for sample in samples)
    prefixes = (" ".join(text.split()[:MAX_DOCUMENT_WORDS]) for text in texts)
    return tuple(
        dict.fromkeys(prefix.encode()[:MAX_DOCUMENT_BYTES].decode(errors="ignore") for prefix in prefixes)
    )
