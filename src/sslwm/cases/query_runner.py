"""Running the line-up from a transcript, on a suspect, or from one and then on the other.

Nothing here receives the key or a live set, only the pool.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from sslwm.cases.schedule import Schedule
from sslwm.cases.schema import CaseIntegrityError
from sslwm.cases.transcript import Entry, Record, Transcript
from sslwm.constants import Sample, TextPair
from sslwm.errors import SslwmError
from sslwm.lineup.checks.suite import diagnose_lineup
from sslwm.lineup.diagnostics import ReasonCode
from sslwm.lineup.normalization import AnswerNormalizer, fit_normalizer
from sslwm.lineup.queries import Answer, Observation, Query
from sslwm.lineup.ranking import Ranking, rank_pool
from sslwm.suspects.inputs import LazyInputs, hash_input
from sslwm.suspects.protocol import Reply, Suspect
from sslwm.triggers.pool import Pool

# Called with the number of queries answered so far and the number planned.
type ProgressCallback = Callable[[int, int], None]


@dataclass(frozen=True)
class QueryInputs:
    """The samples and the pool from which each query's input is built."""

    samples: Sequence[Sample]
    pool: Pool

    def build_input(self, query: Query) -> Sample:
        sample = self.samples[query.sample]
        return (
            sample if query.trigger is None else self.pool.stamp(sample, query.trigger, query.placement_seed)
        )

    def build_text(self, query: Query) -> str:
        """Return the text of the query's input, or "" for an image."""
        is_text = isinstance(self.samples[query.sample], str | TextPair)
        return get_input_text(self.build_input(query)) if is_text else ""


@dataclass(frozen=True)
class QueryResult(Observation):
    """An observation with the time at which it was recorded and, if it failed, the cause."""

    time: datetime
    error: str | None


@dataclass(frozen=True)
class LineupRun:
    """`results` holds every query, cover traffic included, in the order in which the replies arrived.

    Their answers are as recorded. The ranking saw them through `normalizer`, unless that is None.
    """

    inputs: QueryInputs
    ranking: Ranking
    results: list[QueryResult]
    normalizer: AnswerNormalizer | None
    # Whether `apply_diagnostics` has run. Cases of format version 1 are rechecked without it.
    has_diagnostics: bool = False


@dataclass(frozen=True)
class Recording:
    """A transcript to replay and extend.

    `validate_record` returns whether a replayed record's answers are those in its response body.
    `on_first_answer` runs before the first answer is appended.
    """

    transcript: Transcript
    validate_record: Callable[[Record], bool] = lambda record: True
    on_first_answer: Callable[[], None] = lambda: None


def run_lineup(
    inputs: QueryInputs,
    schedule: Schedule,
    suspect: Suspect | None = None,
    recording: Recording | None = None,
    progress: ProgressCallback | None = None,
) -> LineupRun:
    """Rank the pool. Recorded answers are final: `suspect` gets only the queries that `recording` lacks."""
    runner = _QueryRunner(inputs, schedule, suspect, recording, progress)
    ranking = rank_pool(runner.run_round, schedule.plan, schedule.seed, inputs.pool.lineup_version)
    runner.ensure_transcript_consumed()
    failure_count = sum(result.answer is None for result in runner.results)
    ranking = replace(ranking, queries=len(runner.results), failures=failure_count)
    return LineupRun(inputs, ranking, runner.results, runner.normalizer)


def apply_diagnostics(run: LineupRun, schedule: Schedule) -> LineupRun:
    """Return `run` with the first failed check of `lineup.checks` in its ranking."""
    diagnostic = run.ranking.diagnostic
    # Insensitivity may be a symptom of a fault that the checks can name.
    if diagnostic is None or diagnostic.code is ReasonCode.INSENSITIVE:
        observations = run.normalizer.normalize_observations(run.results) if run.normalizer else run.results
        diagnostic = diagnose_lineup(observations, schedule.plan, run.inputs.build_text) or diagnostic
    return replace(run, ranking=replace(run.ranking, diagnostic=diagnostic), has_diagnostics=True)


def get_input_text(sample: Sample) -> str:
    """Return the text of `sample`, or "" for an image."""
    return " ".join(sample) if isinstance(sample, TextPair) else sample if isinstance(sample, str) else ""


class _QueryRunner:
    def __init__(
        self,
        inputs: QueryInputs,
        schedule: Schedule,
        suspect: Suspect | None,
        recording: Recording | None,
        progress: ProgressCallback | None,
    ) -> None:
        self.results: list[QueryResult] = []
        # Fitted on the first round. Line-up version 2 has none.
        self.normalizer: AnswerNormalizer | None = None
        self._inputs, self._schedule, self._suspect = inputs, schedule, suspect
        self._recording, self._progress = recording, progress
        self._records = recording.transcript.read_records() if recording else iter(())
        self._round_index = 0
        # The current round's answers, by position.
        self._answers: dict[int, Answer] = {}
        self._has_answer = False

    def run_round(self, requested: Sequence[Query]) -> list[Answer]:
        queries = self._schedule.add_cover(self._round_index, requested)
        self._answers = {}
        while len(self._answers) < len(queries) and (record := next(self._records, None)):
            self._validate_record(record, queries)
            self._add_record(record)
        if len(self._answers) < len(queries):
            self._send_queries(queries)
        answer_by_query = {query: self._answers[position] for position, query in enumerate(queries)}
        if self._round_index == 0 and self._inputs.pool.lineup_version > 2:
            self.normalizer = fit_normalizer(answer_by_query, self._inputs.build_text)
        self._round_index += 1
        if self.normalizer is None:
            return [answer_by_query[query] for query in requested]
        return [self.normalizer.normalize_answer(query, answer_by_query[query]) for query in requested]

    def ensure_transcript_consumed(self) -> None:
        if self._recording and next(self._records, None):
            raise self._recording.transcript.build_error("comes after the last query")

    def _validate_record(self, record: Record, queries: list[Query]) -> None:
        assert self._recording
        build_error = self._recording.transcript.build_error
        positions = {entry.position for entry in record.queries}
        has_duplicates = len(positions) < len(record.queries) or not positions.isdisjoint(self._answers)
        if record.round != self._round_index or has_duplicates or max(positions) >= len(queries):
            raise build_error("is out of order")
        for entry in record.queries:
            query = queries[entry.position]
            if entry.query != query or entry.input != hash_input(self._inputs.build_input(query)):
                raise build_error("has a query that the seed, the samples and the key do not give")
        if not self._recording.validate_record(record):
            raise build_error("has answers that are not those in the suspect's reply")

    def _send_queries(self, queries: list[Query]) -> None:
        if self._suspect is None:
            raise CaseIntegrityError(
                f"the transcript ends in round {self._round_index}, with queries unanswered"
            )
        pending = [
            (position, query) for position, query in enumerate(queries) if position not in self._answers
        ]
        input_digests: dict[int, str] = {}
        # Failures are held back until a query succeeds, so that a run without any answer records nothing.
        held_replies: list[Reply] = []

        def build_input(index: int) -> Sample:
            sample = self._inputs.build_input(pending[index][1])
            if self._recording:
                input_digests[index] = hash_input(sample)
            return sample

        def handle_reply(reply: Reply) -> None:
            held_replies.append(reply)
            if not self._has_answer:
                if all(answer is None for answer in reply.answers):
                    return
                if self._recording:
                    self._recording.on_first_answer()
            while held_replies:
                self._store_reply(held_replies.pop(0), pending, input_digests)
            if self._progress:
                self._progress(len(self.results), self._schedule.query_count)

        try:
            self._suspect.ask(LazyInputs(len(pending), build_input), handle_reply)
        finally:
            if self._recording:
                self._recording.transcript.sync()
        if held_replies:
            cause = next((f" ({reply.error})" for reply in held_replies if reply.error), "")
            raise SslwmError(
                f"The suspect answered none of {len(pending):,} queries{cause}, so nothing was recorded. "
                "Check it with `sslwm probe`, and repeat the command."
            )

    def _store_reply(self, reply: Reply, pending: list[tuple[int, Query]], digests: dict[int, str]) -> None:
        answers = list(zip(reply.positions, reply.answers, strict=True))
        if self._recording:
            entries = tuple(
                Entry.from_query(*pending[index], digests[index], answer) for index, answer in answers
            )
            transcript = self._recording.transcript
            self._add_record(transcript.append_record(self._round_index, entries, reply.body, reply.error))
        else:
            now = datetime.now(UTC)
            self._add_results(
                QueryResult(self._round_index, *pending[index], answer, now, reply.error)
                for index, answer in answers
            )

    def _add_record(self, record: Record) -> None:
        self._add_results(
            QueryResult(record.round, entry.position, entry.query, entry.answer, record.time, record.error)
            for entry in record.queries
        )

    def _add_results(self, results: Iterable[QueryResult]) -> None:
        for result in results:
            self.results.append(result)
            self._answers[result.position] = result.answer
            self._has_answer |= result.answer is not None
