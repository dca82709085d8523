"""`scan.json`: the models that a scan has registered, and the Bonferroni factor of each."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from sslwm.errors import SslwmError
from sslwm.files import read_record

INDEX_FILE = "scan.json"
CASES_DIRECTORY = "cases"
MAX_MODELS = 10_000

_LOCK_FILE = ".sslwm.lock"
_MAX_INDEX_BYTES = 2**27
_MAX_SLUG_LENGTH = 60
_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9]+")


class ScanOptions(BaseModel, frozen=True, extra="forbid"):
    """What all runs of a scan share. `samples` is a digest of the given samples, if there are any."""

    commitment: str
    budget: int
    samples: str | None


class ModelEntry(BaseModel, frozen=True, extra="forbid"):
    """One version of one model.

    Attributes:
        name: What the table shows: a path as it was first given, or "REPOSITORY@COMMIT".
        source: An absolute path, or "REPOSITORY@COMMIT".
        digest: The digest of a local model's files. A commit identifies those of a Hub model, which has None.
    """

    name: str
    source: str
    digest: str | None

    @property
    def identity(self) -> tuple[str, str | None]:
        """Equal for all names of one model. The Hub ignores the letter case of a repository's name."""
        return (self.source if self.digest else self.source.casefold()), self.digest


@dataclass(frozen=True)
class ScanItem:
    """A registered model, the path of its case relative to the scan's directory, and that case's factor."""

    entry: ModelEntry
    case_path: Path
    bonferroni_factor: int


class ScanIndex(BaseModel, frozen=True, extra="forbid"):
    """Each run that names new models appends one batch, before it tests any of them."""

    format: Literal["sslwm-scan"] = "sslwm-scan"
    version: Literal[1] = 1
    options: ScanOptions
    batches: tuple[tuple[ModelEntry, ...], ...] = ()

    def add_models(self, entries: Iterable[ModelEntry]) -> Self:
        """Return an index with one more batch, which holds the `entries` that are not yet registered."""
        registered = {entry.identity for batch in self.batches for entry in batch}
        new_entries: dict[tuple[str, str | None], ModelEntry] = {}
        for entry in entries:
            if entry.identity not in registered:
                new_entries.setdefault(entry.identity, entry)
        if (model_count := len(registered) + len(new_entries)) > MAX_MODELS:
            raise SslwmError(
                f"The scan would have {model_count:,} models, over the limit of {MAX_MODELS:,}. "
                "Split them among several output directories."
            )
        if not new_entries:
            return self
        return self.model_copy(update={"batches": (*self.batches, tuple(new_entries.values()))})

    def list_items(self) -> list[ScanItem]:
        """Give each of the n models of batch b, counted from 1, the factor n * b * (b + 1).

        The reciprocals sum to under 1 for any number of batches, so the union bound covers the whole scan,
        and a later batch changes no earlier p-value.
        """
        items: list[ScanItem] = []
        for batch_number, batch in enumerate(self.batches, start=1):
            factor = len(batch) * batch_number * (batch_number + 1)
            for entry in batch:
                items.append(ScanItem(entry, _build_case_path(len(items) + 1, entry.name), factor))
        return items


def _build_case_path(number: int, name: str) -> Path:
    """Only ASCII letters and digits of `name` are kept, so the path stays inside the scan's directory."""
    slug = _UNSAFE_CHARACTERS.sub("-", name.rpartition("@")[0] or name)[-_MAX_SLUG_LENGTH:].strip("-")
    return Path(CASES_DIRECTORY, f"{number:04}-{slug or 'model'}")


@contextmanager
def open_index(directory: Path, options: ScanOptions) -> Iterator[ScanIndex]:
    """Lock `directory`, and yield its index, or an empty one. A scan with other `options` is refused."""
    path = directory / INDEX_FILE
    if not path.exists() and (directory.is_file() or any(directory.glob("[!.]*"))):
        raise SslwmError(f"{directory} already exists and is not a scan. Choose a new or empty directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise SslwmError(f"Another process is scanning into {directory}. Let it finish first.") from None
    with lock:
        yield _read_index(path, options) if path.exists() else ScanIndex(options=options)


def _read_index(path: Path, options: ScanOptions) -> ScanIndex:
    remedy = "Choose a new directory."
    index = read_record(path, ScanIndex, description="scan index", remedy=remedy, max_bytes=_MAX_INDEX_BYTES)
    differences = {
        "another key": index.options.commitment != options.commitment,
        f"--budget {index.options.budget}": index.options.budget != options.budget,
        "other --samples" if index.options.samples else "no --samples": index.options.samples
        != options.samples,
    }
    if causes := [cause for cause, is_different in differences.items() if is_different]:
        raise SslwmError(
            f"The scan in {path.parent} was started with {' and '.join(causes)}. "
            "Repeat those options, or choose a new directory."
        )
    return index
