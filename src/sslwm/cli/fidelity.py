"""The `sslwm fidelity` command."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sslwm.cli.options import (
    ArchitectureOption,
    BatchSizeOption,
    ColumnOption,
    EncodingOption,
    JsonOption,
    PairColumnOption,
    PrefixOption,
    TrustRemoteCodeOption,
)
from sslwm.comparison.config import DEFAULT_BATCH_SIZE, DEFAULT_WORST_COUNT
from sslwm.reports.escaping import escape_control_characters

if TYPE_CHECKING:
    from sslwm.comparison.results import EmbeddingFidelity, FidelityResult, HeadFidelity, WorstInput


def fidelity(
    original: Annotated[
        str, typer.Argument(metavar="ORIGINAL", help="A Hub id, a directory or a checkpoint file.")
    ],
    copy: Annotated[str, typer.Argument(metavar="COPY", help="The copy to compare with it.")],
    data: Annotated[
        list[Path],
        typer.Option(metavar="PATH", help="The corpus: a directory, table or text file. Repeat it for more."),
    ],
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="Compare a random sample of N rows, not all of them.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Selects that sample and the retrieval subset.")] = 0,
    worst: Annotated[
        int, typer.Option(metavar="N", help="How many of the worst inputs to name for each output.")
    ] = DEFAULT_WORST_COUNT,
    column: ColumnOption = None,
    pair_column: PairColumnOption = None,
    encoding: EncodingOption = None,
    architecture: ArchitectureOption = None,
    prefix: PrefixOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    batch_size: BatchSizeOption = DEFAULT_BATCH_SIZE,
    as_json: JsonOption = False,
) -> None:
    """Compare a copy's outputs with the original's on a corpus. No key is needed.

    Reports the distribution of cosines, retrieval overlap, the change of a head's logits, and the worst
    inputs by name.

    \b
    Example: sslwm fidelity sentence-transformers/all-MiniLM-L6-v2 marked/ \\
               --data reviews.csv
    """
    import sslwm

    result = sslwm.fidelity(
        original,
        copy,
        data,
        limit=limit,
        seed=seed,
        worst=worst,
        column=column,
        pair_column=pair_column,
        encoding=encoding,
        architecture=architecture,
        prefix=prefix,
        trust_remote_code=trust_remote_code,
        batch_size=batch_size,
    )
    if as_json:
        typer.echo(result.model_dump_json(ensure_ascii=True))
    else:
        typer.echo("\n".join(map(escape_control_characters, _format_report(result))))


def _format_report(result: FidelityResult) -> Iterator[str]:
    from sslwm.comparison.results import NEIGHBOUR_COUNT
    from sslwm.samples.rows import format_skipped

    yield f"Original: {result.original_name}"
    yield f"Copy:     {result.copy_name}"
    rows = f"{result.total_row_count:,}"
    if result.selected_row_count < result.total_row_count:
        rows = f"a random {result.selected_row_count:,} of {rows}"
    truncation = f", truncated at {result.max_tokens:,} tokens" if result.max_tokens else ""
    yield f"Inputs:   {result.input_count:,} (rows read: {rows}){truncation}"
    if result.unreadable_count:
        yield f"Skipped:  {result.unreadable_count:,} unreadable: {format_skipped(result.unreadable)}"
    overlap_label = f"Top-{NEIGHBOUR_COUNT} overlap among {result.retrieval_subset_size:,}"
    yield from _format_table(
        {name: _format_embedding(embedding, overlap_label) for name, embedding in result.embeddings.items()}
    )
    yield from _format_table({name: _format_head(head) for name, head in result.heads.items()})
    for name, embedding in result.embeddings.items():
        yield from _format_worst_inputs(f"Lowest cosines, {name}:", embedding.worst_inputs)
    for name, head in result.heads.items():
        yield from _format_worst_inputs(f"Largest changes, {name}:", head.worst_inputs)


def _format_embedding(embedding: EmbeddingFidelity, overlap_label: str) -> dict[str, str]:
    return {
        "Cosine, minimum": _format_number(embedding.min_cosine),
        **{
            f"Cosine, percentile {rank}": _format_number(value)
            for rank, value in embedding.percentiles.items()
        },
        "Cosine, median": _format_number(embedding.median_cosine),
        "Cosine, mean": _format_number(embedding.mean_cosine),
        **{f"Inputs under {threshold}": f"{count:,}" for threshold, count in embedding.counts_below.items()},
        "Inputs with NaN or infinity": f"{embedding.non_finite_count:,}",
        "Distance / spread, maximum": _format_number(embedding.max_distance),
        overlap_label: _format_number(embedding.retrieval_overlap),
    }


def _format_head(head: HeadFidelity) -> dict[str, str]:
    return {
        "Standard deviation (SD)": _format_number(head.standard_deviation),
        "Change / SD, maximum": _format_number(head.max_change),
        "Change / SD, median": _format_number(head.median_change),
        "Inputs with NaN or infinity": f"{head.non_finite_count:,}",
    }


def _format_table(columns: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    """Yield an empty line and a table. `columns` maps each heading to its cells by row label."""
    if not columns:
        return
    labels = ["", *next(iter(columns.values()))]
    aligned_columns = [_align_cells([heading, *cells.values()]) for heading, cells in columns.items()]
    yield ""
    for label, *cells in zip(labels, *aligned_columns, strict=True):
        yield "  ".join([label.ljust(max(map(len, labels))), *cells])


def _format_worst_inputs(heading: str, worst_inputs: Sequence[WorstInput]) -> Iterator[str]:
    if not worst_inputs:
        return
    yield from ("", heading)
    values = _align_cells(_format_number(worst_input.value) for worst_input in worst_inputs)
    for value, worst_input in zip(values, worst_inputs, strict=True):
        yield f"  {value}  {worst_input.name}" + (f": {worst_input.excerpt}" if worst_input.excerpt else "")


def _align_cells(cells: Iterable[str]) -> list[str]:
    cell_list = list(cells)
    width = max(map(len, cell_list))
    return [cell.rjust(width) for cell in cell_list]


def _format_number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.5f}"
