"""Plain-text tables whose cells may hold untrusted text."""

from collections.abc import Iterable, Iterator, Sequence

from sslwm.reports.escaping import escape_control_characters


def format_table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield one line for each row, with aligned columns and with control characters escaped."""
    escaped_rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    for row in escaped_rows:
        yield "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
