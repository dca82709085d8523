"""`sslwm.scan`: identify each model, register it, test it in a case of its own, and collect the verdicts."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from pathlib import Path

from sslwm.cases.reader import open_case_directory
from sslwm.cases.recheck import recheck
from sslwm.cases.schedule import BudgetConfig
from sslwm.cases.schema import MANIFEST_FILE, Verdict
from sslwm.cases.verify import VerifyConfig, run_verification
from sslwm.errors import SslwmError, describe_error
from sslwm.files import hash_bytes, write_record
from sslwm.keys.key import Key
from sslwm.lineup.plan import DEFAULT_BUDGET, MIN_SAMPLES
from sslwm.reports.escaping import escape_control_characters
from sslwm.samples.source import Samples, SampleSource, open_samples
from sslwm.samples.synthetic import SyntheticSamples
from sslwm.scanning.index import (
    INDEX_FILE,
    MAX_MODELS,
    ModelEntry,
    ScanItem,
    ScanOptions,
    open_index,
)
from sslwm.scanning.results import RESULTS_FILE, ModelResult, ScanResult
from sslwm.suspects.inputs import hash_input
from sslwm.suspects.loading import open_local_suspect
from sslwm.suspects.local_suspect import ModelLocation, hash_model_files, locate_base_model, locate_model
from sslwm.suspects.options import SuspectOptions

type ModelName = str | PathLike[str]
# Called before each test with the model's name, its number from 1, and the number of models to test.
type ScanProgress = Callable[[str, int, int], None]

# A draw with this seed identifies a source of samples.
_FINGERPRINT_SEED = b"scan"
# Errors quote names and files of uploads.
_MAX_ERROR_LENGTH = 2000


@dataclass(frozen=True, kw_only=True)
class ScanConfig:
    """The options of a scan, as `scan` documents them. `directory` is its `out`."""

    directory: Path
    budget: BudgetConfig
    suspect: SuspectOptions
    samples: Samples | None = None


def scan(
    models: ModelName | Iterable[ModelName],
    key: Key,
    out: str | PathLike[str],
    *,
    samples: SampleSource | None = None,
    budget: int | None = None,
    column: str | None = None,
    encoding: str | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    progress: ScanProgress | None = None,
) -> ScanResult:
    """Test which of `models` are built on an encoder that was marked with `key`. Their code is never run.

    A model that cannot be tested gets a result with an `error`, and the scan continues.

    Args:
        models: Model directories, LoRA adapters, ONNX files, and Hub ids with an optional "@REVISION".
        key: The owner's key.
        out: The directory that keeps the cases. The same call continues the scan, with any further models.
        samples: Inputs for the models of their modality. The others get generated ones.
        budget: The maximum number of queries for each model.
        column, encoding: How to read `samples`.
        image_size: The side in pixels, for an ONNX graph that declares none.
        batch_size: Inputs for each forward pass.
        progress: Called before each test with the model's name, its number and the number to test.
    """
    config = ScanConfig(
        directory=Path(out).expanduser(),
        budget=BudgetConfig(DEFAULT_BUDGET if budget is None else budget),
        suspect=SuspectOptions(image_size=image_size, batch_size=batch_size),
        samples=None if samples is None else open_samples(samples, column=column, encoding=encoding),
    )
    names = [models] if isinstance(models, str | PathLike) else models
    return run_scan(list(dict.fromkeys(fspath(name) for name in names)), key, config, progress)


def run_scan(
    names: Sequence[str], key: Key, config: ScanConfig, progress: ScanProgress | None = None
) -> ScanResult:
    """Register the new models among `names`, and test each one that has no finished case."""
    if not 0 < len(names) <= MAX_MODELS:
        raise SslwmError(f"A scan takes 1 to {MAX_MODELS:,} models, not {len(names):,}.")
    # A damaged ledger must fail once, and not for each model.
    key.get_attributions()
    directory = config.directory
    options = ScanOptions(
        commitment=key.commitment, budget=config.budget.budget, samples=_hash_samples(config.samples)
    )
    with open_index(directory, options) as stored_index:
        entries, failures = _identify_models(names)
        index = stored_index.add_models(entries)
        write_record(directory / INDEX_FILE, index)
        items, requested = index.list_items(), {entry.identity for entry in entries}
        results = {
            item: _catch_failure(item, partial(_read_result, item, key, directory))
            for item in items
            if (directory / item.case_path / MANIFEST_FILE).exists()
        }
        pending = [item for item in items if item.entry.identity in requested and item not in results]
        # Models that were started before go last, so that one which kills the process cannot block the rest.
        pending.sort(key=lambda item: (directory / item.case_path).exists())
        outdated_items = _find_outdated_items(items, entries)

        def save_results() -> ScanResult:
            rows = (
                results[item].model_copy(update={"is_outdated": item in outdated_items})
                for item in items
                if item in results
            )
            result = ScanResult(models=(*rows, *failures))
            write_record(directory / RESULTS_FILE, result)
            return result

        for number, item in enumerate(pending, start=1):
            if progress:
                progress(item.entry.name, number, len(pending))
            results[item] = _catch_failure(item, partial(_test_model, item, key, config))
            # A model's reference cycles would keep its weights in memory while the next one loads.
            gc.collect()
            save_results()
        return save_results()


def _find_outdated_items(items: Sequence[ScanItem], current_entries: Sequence[ModelEntry]) -> set[ScanItem]:
    """Return the `items` whose digest is not the last one seen for their source."""
    entries = [*(item.entry for item in items), *current_entries]
    latest_digests = {entry.source: entry.digest for entry in entries}
    return {item for item in items if item.entry.digest != latest_digests[item.entry.source]}


def _hash_samples(source: Samples | None) -> str | None:
    if source is None:
        return None
    samples = source.draw(MIN_SAMPLES, _FINGERPRINT_SEED)
    if len(samples) < MIN_SAMPLES:
        raise SslwmError(
            f"--samples has {len(samples)} different samples, and a test needs at least {MIN_SAMPLES}. "
            "Give 200 or more, or leave it out."
        )
    return hash_bytes("".join(map(hash_input, samples)).encode())


def _identify_models(names: Iterable[str]) -> tuple[list[ModelEntry], list[ModelResult]]:
    """Return an entry for each name that resolves, and a failed result for each other."""
    entries, failures = [], []
    for name in names:
        try:
            entries.append(_identify_model(name))
        except Exception as error:  # An upload's files can make a parser raise any type.
            failures.append(_build_failure(name, error))
    return entries, failures


def _identify_model(name: str) -> ModelEntry:
    """Resolve a Hub model to its commit, without downloading its weights, or hash a local model's files."""
    location = locate_model(name)
    source = location.canonical_name
    try:
        f"{name}{source}".encode()
    except UnicodeEncodeError:
        raise SslwmError("Its path is not valid Unicode, so no case can record it. Rename it.") from None
    if location.repository:
        return ModelEntry(name=source, source=source, digest=None)
    return ModelEntry(name=name, source=source, digest=_hash_local_model(location))


def _hash_local_model(location: ModelLocation) -> str:
    digest = hash_model_files(location)
    if not location.is_adapter:
        return digest
    base = locate_base_model(location)
    return hash_bytes(
        f"{digest} {base.canonical_name if base.repository else hash_model_files(base)}".encode()
    )


def _catch_failure(item: ScanItem, compute_result: Callable[[], ModelResult]) -> ModelResult:
    try:
        return compute_result()
    except Exception as error:  # An upload's files can make its library raise any type.
        return _build_failure(item.entry.name, error)


def _build_failure(name: str, error: Exception) -> ModelResult:
    message = str(error) if isinstance(error, SslwmError) else describe_error(error)
    return ModelResult(
        model=escape_control_characters(name), error=escape_control_characters(message, _MAX_ERROR_LENGTH)
    )


def _test_model(item: ScanItem, key: Key, config: ScanConfig) -> ModelResult:
    case_directory = config.directory / item.case_path
    case_directory.mkdir(parents=True, exist_ok=True)
    samples = config.samples
    tower = samples.modality if samples else key.get_marked_modality()
    # The encoder's vectors show a mark on any input. A head's labels do so only within its own domain.
    suspect = open_local_suspect(item.entry.source, config.suspect, tower, use_head=False)
    if samples is None or samples.modality != suspect.modality:
        samples = SyntheticSamples(suspect.modality)
    case_config = VerifyConfig(
        budget=config.budget,
        suspect=config.suspect,
        case_directory=case_directory,
        bonferroni_factor=item.bonferroni_factor,
    )
    return _build_result(item, run_verification(suspect, key, samples, case_config), case_directory)


def _read_result(item: ScanItem, key: Key, directory: Path) -> ModelResult:
    """Return the result of a finished case. One that accuses a model is rechecked first."""
    case_directory = directory / item.case_path
    verdict = open_case_directory(case_directory).read_manifest().verdict
    return _build_result(item, recheck(case_directory, key) if verdict.copies else verdict, case_directory)


def _build_result(item: ScanItem, verdict: Verdict, case_directory: Path) -> ModelResult:
    base = open_case_directory(case_directory).read_settings().choices.suspect.get("base")
    return ModelResult(
        model=item.entry.name, verdict=verdict, case=case_directory, base=str(base) if base else None
    )
