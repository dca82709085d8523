"""The log, beside a key, of the cases that obtained an answer. The key's holder can edit it."""

from contextlib import suppress
from pathlib import Path

from sslwm.cases.schema import Attempts, CaseOptions, CaseSettings
from sslwm.files import hash_bytes
from sslwm.keys.key import Key

_LINE_PREFIX = "sslwm-attempt-1"
_CASE_ID_LENGTH = 16


class AttemptLog:
    """The log as seen by the case with `options` in `directory`."""

    def __init__(self, key: Key, options: CaseOptions, directory: Path) -> None:
        self._path = key.path and key.path.with_name(f"{key.path.name}.attempts.txt")
        self._suspect_digest = hash_bytes(options.suspect_name.encode())
        # Keeps a case that crashed between logging and its first record from being counted twice.
        case = (options.seed, self._suspect_digest, directory.resolve())
        self._case_id = hash_bytes(repr(case).encode())[:_CASE_ID_LENGTH]

    def count_earlier_attempts(self) -> Attempts | None:
        """Return the counts of other cases, or None if the log cannot be written."""
        if self._path is None:
            return None
        try:
            with self._path.open("a+", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                lines = [line for line in file if self._case_id not in line]
        except OSError:
            return None
        return Attempts(
            on_this_suspect=sum(line.count(self._suspect_digest) for line in lines),
            on_any_suspect=sum(line.count(_LINE_PREFIX) for line in lines),
        )

    def record_attempt(self, settings: CaseSettings) -> None:
        if self._path is None:
            return
        with suppress(OSError), self._path.open("a+", encoding="utf-8", errors="replace", newline="") as file:
            file.seek(0)
            if not any(self._case_id in line for line in file):
                file.write(
                    f"{_LINE_PREFIX} {settings.started.isoformat()} {self._suspect_digest} {self._case_id}\n"
                )
