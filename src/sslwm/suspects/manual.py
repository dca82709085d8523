"""A service with no API as a suspect: queries are exported as files, and answers are read from a CSV."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from pydantic import JsonValue

from sslwm.constants import Sample, TextPair
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes, write_atomically
from sslwm.samples.csv_reader import CsvTable
from sslwm.samples.images import encode_image
from sslwm.samples.rows import Row
from sslwm.samples.tables import ReadOptions
from sslwm.suspects.inputs import hash_input
from sslwm.suspects.protocol import Reply
from sslwm.suspects.services.credentials import redact_urls

ANSWERS_FILE = "answers.csv"
NO_ANSWER = "?"
_BATCH_ID_LENGTH = 7
_MAX_QUOTED_LENGTH = 60


class PendingAnswersError(SslwmError):
    """The case is waiting for someone to submit a round's queries to the service."""


class ManualSuspect:
    """The service called `name`. Each round gets a subdirectory of `directory`, named by its digest.

    Texts are exported as separate files, since a spreadsheet would evaluate or reformat some in a CSV.
    """

    def __init__(self, name: str, directory: Path) -> None:
        self._name = name
        self._directory = directory
        self._spellings: dict[str, str] = {}

    def settings(self) -> dict[str, JsonValue]:
        return {"kind": "by hand", "name": redact_urls(self._name)}

    def register_labels(self, labels: Iterable[str]) -> None:
        """Read later answers that differ from one of `labels` only in letter case as that label."""
        for label in labels:
            self._spellings.setdefault(label.casefold(), label)

    def ask(self, inputs: Sequence[Sample], record: Callable[[Reply], None]) -> None:
        batch_id = "b" + hash_bytes("".join(map(hash_input, inputs)).encode())[:_BATCH_ID_LENGTH]
        names = [f"{batch_id}-{number:05}" for number in range(1, len(inputs) + 1)]
        answers_path = self._directory / batch_id / ANSWERS_FILE
        if not answers_path.exists():
            _export_queries(inputs, names, answers_path)
        answers = read_answers(answers_path, names)
        if not answers:
            raise PendingAnswersError(
                f"{len(names):,} queries are waiting in {answers_path.parent}. Submit them to the service, "
                f"write each label in {ANSWERS_FILE} there ({NO_ANSWER} for none), and repeat this command."
            )
        if missing := [name for name in names if name not in answers]:
            raise PendingAnswersError(
                f"{answers_path} lacks {len(missing):,} of {len(names):,} answers, first {missing[0]}. "
                f"Fill them in ({NO_ANSWER} for none), and repeat this command."
            )
        typed = [answers[name] for name in names]
        self.register_labels(typed)
        labels = [None if label == NO_ANSWER else self._spellings[label.casefold()] for label in typed]
        record(Reply(range(len(names)), labels, error="marked as unanswered" if None in labels else None))


def read_answers(path: Path, names: Sequence[str]) -> dict[str, str]:
    """Return the answers filled in so far, by query name. A name may keep its directory and suffix."""
    expected_names = set(names)
    answers: dict[str, str] = {}
    for location, cells in _read_rows(path):
        if not isinstance(cells, tuple):
            raise SslwmError(f"{location} has {cells}.")
        query, answer = (" ".join(unicodedata.normalize("NFC", cell or "").split()) for cell in cells)
        name = PureWindowsPath(query).stem.lower()
        if not answer:
            continue
        if name not in expected_names:
            raise SslwmError(
                f"{location} answers {query[:_MAX_QUOTED_LENGTH]!r}, which is not in this round. "
                "Remove that row."
            )
        if answers.setdefault(name, answer).casefold() != answer.casefold():
            raise SslwmError(f"{location} gives {name} a second, different answer. Keep only one.")
    return answers


def _read_rows(path: Path) -> Iterator[Row]:
    try:
        yield from CsvTable(path, ReadOptions("query", "answer", encoding=None))
    except SslwmError as error:
        # The reader's remedies name options that apply only to the samples.
        raise SslwmError(f"{error.cause}. Save it as CSV UTF-8, with the header query,answer.") from None


def _export_queries(inputs: Sequence[Sample], names: Sequence[str], answers_path: Path) -> None:
    answers_path.parent.mkdir(parents=True, exist_ok=True)
    for name, sample in zip(names, inputs, strict=True):
        for suffix, content in _serialize_input(sample).items():
            answers_path.with_name(name + suffix).write_bytes(content)
    # Written last, so that a directory with an answers file is complete.
    write_atomically(answers_path, "".join(["query,answer\n", *(f"{name},\n" for name in names)]).encode())


def _serialize_input(sample: Sample) -> dict[str, bytes]:
    """Return file contents by suffix."""
    if isinstance(sample, str):
        return {".txt": sample.encode()}
    if isinstance(sample, TextPair):
        return {".txt": sample.text.encode(), ".pair.txt": sample.text_pair.encode()}
    return {".png": encode_image(sample, "png")}
