"""The content of `report.html`. It receives no key, so it can show only the live sets in the verdict."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from typing import NamedTuple

from markupsafe import Markup

from sslwm.cases.query_runner import LineupRun, QueryResult
from sslwm.cases.schema import DIGEST_PLACEHOLDER, CaseSettings, LedgerEntry, Verdict
from sslwm.constants import LIVE_SIZE, MAX_COPIES, POOL_SIZE, Sample, TextPair
from sslwm.files import hash_bytes
from sslwm.lineup.diagnostics import REMEDIES
from sslwm.lineup.pvalue import THRESHOLD
from sslwm.lineup.queries import Answer
from sslwm.reports.rendering import render_page
from sslwm.reports.suspect_settings import describe_suspect_settings

_EXAMPLE_COUNT = 3
_MAX_LISTED_ERRORS = 5
# The directories of all code that can affect the report's text, relative to the package.
_TEMPLATE_DIRECTORIES = ("cases", "lineup", "lineup/checks", "reports", "reports/templates")
_TEMPLATE_SUFFIXES = (".py", ".html", ".svg", ".css")
# An example shows the words that start within this many characters of its text.
_MAX_EXAMPLE_LENGTH = 280
_INLINE_IMAGE = re.compile(rb'src="data:image/png;base64,[A-Za-z0-9+/=]*"')


class _TextSegment(NamedTuple):
    text: str
    is_inserted: bool


class _Example(NamedTuple):
    """`segments` make up the start of the input's first text, and are empty for an image."""

    input: Sample
    segments: list[_TextSegment]
    answer: Answer


class _QueryCounts(NamedTuple):
    queries: int
    failures: int


class _RoundSummary(NamedTuple):
    name: str
    start_time: datetime
    end_time: datetime
    counts: _QueryCounts


def render_report(
    settings: CaseSettings, run: LineupRun, verdict: Verdict, ledger_entries: Sequence[LedgerEntry]
) -> bytes:
    results = run.results
    rounds = [list(group) for _, group in itertools.groupby(results, key=lambda result: result.round)]
    return render_page(
        "case.html",
        settings=settings,
        choices=settings.choices,
        verdict=verdict,
        ledger_entries={entry.index: entry for entry in ledger_entries},
        remedy=verdict.reason_code and REMEDIES[verdict.reason_code],
        has_diagnostics=run.has_diagnostics,
        threshold=THRESHOLD,
        case_digest=Markup(DIGEST_PLACEHOLDER.decode()),
        pool_size=POOL_SIZE,
        live_size=LIVE_SIZE,
        max_copies=MAX_COPIES,
        suspect_settings=describe_suspect_settings(settings.choices.suspect, settings.choices.modality),
        scores=[run.ranking.scores[trigger] for trigger in run.ranking.order],
        examples=_select_examples(run, verdict),
        rounds=list(map(_summarize_round, rounds)),
        clean=_count_queries([result for result in results if result.query.trigger is None]),
        stamped=_count_queries([result for result in results if result.query.trigger is not None]),
        errors=Counter(result.error for result in results if result.answer is None).most_common(
            _MAX_LISTED_ERRORS
        ),
    )


def hash_report_template() -> str:
    """Return a digest that changes whenever a release might render a report differently."""
    sources = (
        file.read_text(encoding="utf-8")
        for directory in _TEMPLATE_DIRECTORIES
        for file in sorted((files("sslwm") / directory).iterdir(), key=lambda file: file.name)
        if file.name.endswith(_TEMPLATE_SUFFIXES) and not file.name.startswith(".")
    )
    return hash_bytes("".join(sources).encode())


def has_same_text(report: bytes, other_report: bytes) -> bool:
    """Compare two reports without their inline images, whose bytes depend on the image library's version."""
    return _INLINE_IMAGE.sub(b"", report) == _INLINE_IMAGE.sub(b"", other_report)


def _select_examples(run: LineupRun, verdict: Verdict) -> list[list[_Example]]:
    """Return rows of (clean, top trigger, lower-half trigger), for the top trigger's first probes."""
    live_ranks = verdict.copies[0].ranks if verdict.copies else ()
    top_trigger = run.ranking.order[live_ranks[0] - 1 if live_ranks else 0]
    low_triggers = {
        trigger
        for rank, trigger in enumerate(run.ranking.order, start=1)
        if rank > POOL_SIZE // 2 and rank not in live_ranks
    }
    # Sorted so that the arrival order of replies has no effect.
    results = sorted(
        run.results, key=lambda result: (result.round, result.query.sample, result.query.trigger or 0)
    )
    columns = [
        [result for result in results if result.query.trigger in triggers]
        for triggers in ({None}, {top_trigger}, low_triggers)
    ]
    rows: list[list[_Example]] = []
    while all(columns) and len(rows) < _EXAMPLE_COUNT:
        probe = columns[1][0].query.sample
        indices = [
            next((index for index, result in enumerate(column) if result.query.sample == probe), 0)
            for column in columns
        ]
        rows.append([_build_example(run, result) for result in map(list.pop, columns, indices, strict=True)])
    return rows


def _build_example(run: LineupRun, result: QueryResult) -> _Example:
    sent, clean = run.inputs.build_input(result.query), run.inputs.samples[result.query.sample]
    sent_text, clean_text = (item.text if isinstance(item, TextPair) else item for item in (sent, clean))
    if isinstance(sent_text, str) and isinstance(clean_text, str):
        return _Example(sent, _segment_text(sent_text, clean_text), result.answer)
    return _Example(sent, [], result.answer)


def _segment_text(sent_text: str, clean_text: str) -> list[_TextSegment]:
    """Split the start of `sent_text` into words and whitespace, and flag the words not in `clean_text`."""
    # A stamp may truncate the text, and the words beyond that point must not match inserted ones.
    remaining_counts = Counter(" ".join(clean_text.split())[: len(sent_text)].split())
    # A stamp splits the words of a script without spaces, and their parts are not insertions.
    split_words = " ".join(remaining_counts - Counter(sent_text.split()))
    segments: list[_TextSegment] = []
    for match in re.finditer(r"\s+|\S+", sent_text):
        if match.start() >= _MAX_EXAMPLE_LENGTH:
            return [*segments, _TextSegment("…", is_inserted=False)]
        word = match[0]
        is_original = word.isspace() or remaining_counts[word] > 0 or word in split_words
        remaining_counts[word] -= 1
        segments.append(_TextSegment(word, is_inserted=not is_original))
    return segments


def _summarize_round(results: Sequence[QueryResult]) -> _RoundSummary:
    round_index, trigger_count = results[0].round, len({result.query.trigger for result in results} - {None})
    name = f"Round {round_index}: {trigger_count} of the triggers" if round_index else "Clean samples"
    return _RoundSummary(name, results[0].time, results[-1].time, _count_queries(results))


def _count_queries(results: Sequence[QueryResult]) -> _QueryCounts:
    return _QueryCounts(len(results), sum(result.answer is None for result in results))
