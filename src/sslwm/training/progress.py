"""Progress output on stderr: a progress bar on a terminal, and log lines elsewhere."""

import time
from collections.abc import Iterable, Iterator
from operator import length_hint

from rich.console import Console
from rich.progress import track

_LOG_INTERVAL_SECONDS = 20


class Progress:
    """Prints messages and step counts, or nothing unless `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, soft_wrap=True)

    def log_message(self, message: str) -> None:
        self._console.print(message)

    def track[Item](
        self, items: Iterable[Item], description: str, total: int | None = None, unit: str = "steps"
    ) -> Iterable[Item]:
        """Iterate over `items`, and show under `description` how many of `total` (their length) are done."""
        if self._console.quiet:
            return items
        total = length_hint(items) if total is None else total
        if self._console.is_terminal or self._console.is_jupyter:
            return track(
                items, description, total, console=self._console, update_period=0.5, refresh_per_second=2
            )
        return self._track_with_log_lines(items, description, total, unit)

    def _track_with_log_lines[Item](
        self, items: Iterable[Item], description: str, total: int, unit: str
    ) -> Iterator[Item]:
        self.log_message(description)
        log_time = time.monotonic()
        for done_count, item in enumerate(items):
            if time.monotonic() - log_time > _LOG_INTERVAL_SECONDS:
                self.log_message(f"  {done_count} of {total} {unit}")
                log_time = time.monotonic()
            yield item
