"""The base class of experiment reports, and their JSON, Markdown and PNG output."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel

from sslwm.paper.metrics import METRIC_DEFINITIONS
from sslwm.paper.optional_imports import import_optional

_SUBPLOT_WIDTH_INCHES = 3.6
_SUBPLOT_HEIGHT_INCHES = 2.9
_FIGURE_DPI = 80


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def format_markdown(self) -> str:
        """Return the title and a Markdown table, with cells padded so that columns align in a terminal."""
        widths = [max(map(len, column)) for column in zip(self.columns, *self.rows, strict=True)]
        rows = [self.columns, ["-" * width for width in widths], *self.rows]
        lines = (" | ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
        return "\n".join([self.title, "", *(f"| {line} |" for line in lines)])


class Report(BaseModel):
    """The result of one command. The fields of a subclass, and of the models in it, are its JSON output."""

    # Defines the terms that the tables use.
    legend: ClassVar[str] = METRIC_DEFINITIONS

    method: str
    scale: str

    @abstractmethod
    def build_tables(self) -> list[Table]:
        """Return tables of the measured results, with the paper's reference results in extra columns."""

    def build_figure(self) -> Any:
        """Return a matplotlib figure, or None if the report has no plot."""
        return None

    def format_markdown(self) -> str:
        return "\n\n".join([self.legend, *(table.format_markdown() for table in self.build_tables())])

    def write_files(self, output_directory: Path, command_name: str) -> None:
        """Write `<command_name>-<method>-<scale>` with the suffixes .json, .md and, for a plot, .png."""
        stem = output_directory / f"{command_name}-{self.method}-{self.scale}"
        stem.with_suffix(".json").write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        stem.with_suffix(".md").write_text(self.format_markdown() + "\n", encoding="utf-8")
        if figure := self.build_figure():
            figure.savefig(stem.with_suffix(".png"), dpi=_FIGURE_DPI)


def create_subplots(row_count: int, column_count: int) -> tuple[Any, Any]:
    """Return a matplotlib figure and its array of axes, shaped (`row_count`, `column_count`)."""
    size = (_SUBPLOT_WIDTH_INCHES * column_count, _SUBPLOT_HEIGHT_INCHES * row_count)
    figure = import_optional("matplotlib.figure").Figure(size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def format_boolean(value: bool) -> str:
    return "yes" if value else "no"
