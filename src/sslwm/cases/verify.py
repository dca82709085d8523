"""`sslwm.verify`: run the line-up on a suspect and reach a verdict, optionally keeping a case."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from sslwm.cases import schema
from sslwm.cases.attempts import AttemptLog
from sslwm.cases.identity import confirm_identity, hash_credentials
from sslwm.cases.ledger_entries import read_ledger_entries
from sslwm.cases.query_runner import ProgressCallback, QueryInputs, Recording, apply_diagnostics, run_lineup
from sslwm.cases.recheck import recheck
from sslwm.cases.report import hash_report_template, render_report
from sslwm.cases.schedule import BudgetConfig, Schedule, draw_samples
from sslwm.cases.schema import CaseIntegrityError, CaseOptions, CaseSettings, Verdict
from sslwm.cases.transcript import Record, Transcript
from sslwm.cases.verdict import compute_verdict
from sslwm.cases.writer import (
    create_or_resume_case,
    has_records,
    lock_case,
    read_existing_settings,
    seal_case,
)
from sslwm.constants import LINEUP_VERSION, POOL_SIZE, PoolName
from sslwm.errors import SslwmError
from sslwm.files import hash_bytes
from sslwm.keys.key import Key
from sslwm.keys.validation import validate_name
from sslwm.lineup.plan import DEFAULT_BUDGET
from sslwm.samples.source import Samples, SampleSource, open_samples
from sslwm.samples.synthetic import SAMPLE_PICKER, SyntheticSamples
from sslwm.suspects.inputs import hash_input
from sslwm.suspects.loading import Target, open_encoder_suspect, open_suspect
from sslwm.suspects.manual import ManualSuspect
from sslwm.suspects.options import SuspectOptions
from sslwm.suspects.protocol import Suspect
from sslwm.suspects.services.service import ServiceSuspect
from sslwm.triggers.pool import Pool

_SEED_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class VerifyConfig:
    """The options of a verification, as `verify` documents them. `case_directory` is its `out`."""

    budget: BudgetConfig
    suspect: SuspectOptions
    case_directory: Path | None = None
    reserve: bool = False
    picked_by: str | None = None
    seed: bytes | int | None = None
    same_suspect: bool = False
    bonferroni_factor: int = 1

    @property
    def pool_name(self) -> PoolName:
        return "reserve" if self.reserve else "main"


def verify(
    suspect: Target,
    key: Key,
    samples: SampleSource | None = None,
    budget: int | None = None,
    out: str | PathLike[str] | None = None,
    *,
    reserve: bool = False,
    cover: float = 0.0,
    fresh: bool = False,
    picked_by: str | None = None,
    column: str | None = None,
    pair_column: str | None = None,
    encoding: str | None = None,
    seed: bytes | int | None = None,
    same_suspect: bool = False,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Verdict:
    """Test whether `suspect` is built on an encoder that was marked with `key`.

    Args:
        suspect: A URL, a model directory or Hub id, an ONNX file, `module:function`, a callable or a Suspect.
        key: The owner's key.
        samples: Unlabelled inputs of the suspect's domain, as a path or a sequence. Without them,
            a local model's encoder is tested on generated ones.
        budget: The maximum number of queries.
        out: The directory that keeps the case. The same call continues it.
        reserve: Use the key's second pool of triggers, which is kept for an arbiter's repeat.
        cover: The fraction of each stamped round that is clean cover traffic.
        fresh: Use each sample only once, for a suspect that answers near-duplicates from a cache.
        picked_by: Who picked the samples, for the report.
        column, pair_column, encoding: How to read `samples`.
        seed: Makes the run repeatable. The report discloses that it was chosen.
        same_suspect: Continue the case in `out` without replaying recorded queries to confirm the suspect.
        progress: Called with the number of queries answered and the number planned.
        options: Fields of SuspectOptions.
    """
    config = VerifyConfig(
        budget=BudgetConfig(DEFAULT_BUDGET if budget is None else budget, cover, fresh),
        suspect=SuspectOptions(**options),
        case_directory=None if out is None else Path(out).expanduser(),
        reserve=reserve,
        picked_by=picked_by,
        seed=seed,
        same_suspect=same_suspect,
    )
    if samples is None:
        suspect, source = open_without_samples(suspect, key, config.suspect)
    else:
        source = open_samples(samples, column=column, pair_column=pair_column, encoding=encoding)
    return run_verification(suspect, key, source, config, progress)


def open_without_samples(target: Target, key: Key, options: SuspectOptions) -> tuple[Suspect, Samples]:
    """Return the encoder of a local model, and generated samples of its modality."""
    suspect = open_encoder_suspect(target, options, key.get_marked_modality())
    return suspect, SyntheticSamples(suspect.modality)


def run_verification(
    target: Target, key: Key, source: Samples, config: VerifyConfig, progress: ProgressCallback | None = None
) -> Verdict:
    directory = config.case_directory
    existing = read_existing_settings(directory) if directory else None
    seed = _resolve_seed(config.seed, existing)
    lineup_version = LINEUP_VERSION
    if directory and existing and has_records(directory):
        lineup_version = existing.choices.lineup_version
    samples = draw_samples(source, config.budget, seed)
    schedule = Schedule(config.budget, len(samples), seed)
    # A damaged ledger must fail before the queries are paid for.
    key.get_attributions()
    suspect = open_suspect(target, source.modality, config.suspect, samples)
    pool = Pool(key.derive_pool_seed(source.modality), source.modality, config.pool_name, lineup_version)
    inputs = QueryInputs(samples, pool)
    if directory is None:
        run = apply_diagnostics(run_lineup(inputs, schedule, suspect, progress=progress), schedule)
        return compute_verdict(
            run.ranking, key, source.modality, config.pool_name, bonferroni_factor=config.bonferroni_factor
        )

    picked_by = SAMPLE_PICKER if isinstance(source, SyntheticSamples) else config.picked_by
    options = CaseOptions(
        owner=key.owner,
        commitment=key.commitment,
        suspect=suspect.settings(),
        modality=source.modality,
        pool=config.pool_name,
        lineup_version=lineup_version,
        budget=config.budget.budget,
        cover=config.budget.cover,
        fresh=config.budget.fresh,
        seed=seed.hex(),
        seed_chosen=config.seed is not None,
        picked_by=None if picked_by is None else validate_name(picked_by, "sample picker"),
        bonferroni_factor=config.bonferroni_factor,
        samples=tuple(map(hash_input, samples)),
    )
    credentials = hash_credentials(suspect, key, seed)
    with lock_case(directory):
        settings = create_or_resume_case(directory, key, options, credentials, samples)
        sealed_verdict = recheck(directory, key) if (directory / schema.MANIFEST_FILE).exists() else None
        with _open_transcript(directory, writable=sealed_verdict is None) as transcript:
            records = list(transcript.read_records())
        _validate_records(directory, settings, records, inputs)
        if not config.same_suspect:
            confirm_identity(suspect, settings, credentials, records, inputs)
        if sealed_verdict:
            return sealed_verdict
        _restore_suspect_state(suspect, records, inputs)
        return _finish_case(directory, settings, key, inputs, suspect, progress)


def _resolve_seed(requested: bytes | int | None, existing: CaseSettings | None) -> bytes:
    if requested is None:
        if existing and not existing.choices.seed_chosen:
            return bytes.fromhex(existing.choices.seed)
        return secrets.token_bytes(_SEED_BYTES)
    if requested == b"":
        raise SslwmError("The seed is empty. Leave it out for a random one.")
    return requested if isinstance(requested, bytes) else str(requested).encode()


@contextmanager
def _open_transcript(directory: Path, writable: bool) -> Iterator[Transcript]:
    settings_digest = hash_bytes((directory / schema.SETTINGS_FILE).read_bytes())
    with (directory / schema.TRANSCRIPT_FILE).open("r+b" if writable else "rb") as file:
        yield Transcript(file, settings_digest)


def _validate_records(
    directory: Path, settings: CaseSettings, records: Sequence[Record], inputs: QueryInputs
) -> None:
    """Refuse records whose inputs cannot be built, and answers that an earlier release misread."""
    queries = (entry.query for record in records for entry in record.queries)
    if not all(
        query.sample in range(len(inputs.samples)) and (query.trigger or 0) in range(POOL_SIZE)
        for query in queries
    ):
        raise CaseIntegrityError("the transcript refers to a sample or a trigger that does not exist")
    if not all(record.matches_body(settings.choices, schema.CASE_VERSION) for record in records):
        raise SslwmError(
            f"The answers recorded in {directory} are not those that this release reads in the stored "
            "responses, so the case cannot be continued. Choose a new directory."
        )


def _restore_suspect_state(suspect: Suspect, records: Sequence[Record], inputs: QueryInputs) -> None:
    """Tell `suspect` how it answered earlier, so that its consistency checks span all runs of the case."""
    if isinstance(suspect, ManualSuspect):
        suspect.register_labels(entry.label for record in records for entry in record.queries if entry.label)
    elif isinstance(suspect, ServiceSuspect):
        successes = (record for record in records if record.error is None)
        if (first := next(successes, None)) and first.body is not None:
            sample = inputs.build_input(first.queries[0].query)
            suspect.set_reference_response(first.body, len(first.queries), sample)


def _finish_case(
    directory: Path,
    settings: CaseSettings,
    key: Key,
    inputs: QueryInputs,
    suspect: Suspect,
    progress: ProgressCallback | None,
) -> Verdict:
    options, schedule = settings.choices, settings.choices.build_schedule()
    attempt_log = AttemptLog(key, options, directory)
    with _open_transcript(directory, writable=True) as transcript:
        recording = Recording(transcript, on_first_answer=lambda: attempt_log.record_attempt(settings))
        run = apply_diagnostics(run_lineup(inputs, schedule, suspect, recording, progress), schedule)
    verdict = compute_verdict(
        run.ranking, key, options.modality, options.pool, bonferroni_factor=options.bonferroni_factor
    )
    ledger_entries = read_ledger_entries(key, verdict)
    report = render_report(settings, run, verdict, ledger_entries)
    seal_case(directory, transcript.head, verdict, ledger_entries, report, hash_report_template())
    return verdict
