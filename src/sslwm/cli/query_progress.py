"""Query progress on stderr: a bar on a terminal, and a few plain lines when piped."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

_LINES_WHEN_PIPED = 10


@contextmanager
def show_query_progress() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("Querying", total=None)
            yield lambda answered_count, total: progress.update(task, completed=answered_count, total=total)
        return
    printed_count = 0

    def print_line(answered_count: int, total: int) -> None:
        nonlocal printed_count
        if (line_count := _LINES_WHEN_PIPED * answered_count // total) > printed_count:
            printed_count = line_count
            typer.echo(f"Answered {answered_count:,} of {total:,} queries", err=True)

    yield print_line
