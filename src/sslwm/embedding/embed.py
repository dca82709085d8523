"""`sslwm.embed`: mark one copy of an encoder, check it, and record it in the ledger."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from sslwm.embedding.marked_models import record_changed_tensors, reject_marked_model
from sslwm.embedding.output_directory import prepare_parent_directory, validate_output_directory
from sslwm.embedding.pipeline import CopyResult, EmbeddingPipeline, StagedCopy
from sslwm.embedding.shadow_data import ShadowData, open_shadow_data, sample_shadow_data
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.protocol import Encoder
from sslwm.files import write_record
from sslwm.keys.key import Key
from sslwm.keys.ledger import Copy, Ledger
from sslwm.training.checkpoints import CheckpointStore
from sslwm.training.progress import Progress
from sslwm.training.runtime import DEFAULT_BATCH_SIZE, Runtime

type ModelReference = str | PathLike[str] | nn.Module

# An HMAC label. Changing it would change the weights that a key produces.
_SHADOW_SEED_LABEL = "shadow"
_UNCHECKED_SHADOW_SEED = b"thief"


class FidelityReport(CopyResult, frozen=True):
    """The owner's private record of a copy. It is stored beside the key, never in the copy."""

    format: Literal["sslwm-fidelity"] = "sslwm-fidelity"
    index: int
    licensee: str | None
    model: str


@dataclass(frozen=True)
class MarkedCopy:
    """The result of `embed`.

    Attributes:
        model: The copy, as the licensee's loader returns it.
        path: The output directory, or None if there is none.
        report: The release check's results and the weight files' digests.
        report_path: Where `report` is stored.
    """

    model: Any
    path: Path | None
    report: FidelityReport
    report_path: Path

    @property
    def index(self) -> int:
        return self.report.index


@dataclass(frozen=True)
class EmbedConfig:
    """The options of `embed`, whose docstring describes them."""

    licensee: str | None
    output_directory: Path | None
    index: int | None
    column: str | None
    encoding: str | None
    model_options: ModelOptions
    force_training: bool
    batch_size: int
    show_progress: bool


def embed(
    model: ModelReference,
    key: Key,
    data: ShadowData,
    licensee: str | None = None,
    out: str | PathLike[str] | None = None,
    *,
    index: int | None = None,
    column: str | None = None,
    encoding: str | None = None,
    architecture: str | None = None,
    prefix: str | None = None,
    preprocess: Any = None,
    trust_remote_code: bool = False,
    include: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    train: bool = False,
    batch_size: int = DEFAULT_BATCH_SIZE,
    progress: bool = True,
) -> MarkedCopy | None:
    """Make a marked copy of an encoder, and record it in the key's ledger.

    Args:
        model: A Hub id, a directory, a checkpoint file or a module in memory. It is not modified.
        key: A saved key.
        data: Unlabelled shadow data: a path, a list of samples, or a list of either with one per domain.
        licensee: Who will receive the copy.
        out: A new directory for the copy. Without it, the copy exists only in memory.
        index: The copy's index. It is needed only if the ledger is lost.
        column: The table column that holds the samples.
        encoding: The encoding of text files, if it is not UTF-8.
        architecture: The timm architecture of a checkpoint file.
        prefix: The state-dict prefix of the network to mark, in a checkpoint with several.
        preprocess: For a module: its tokenizer, its processor, or a function from a PIL image to a tensor.
        trust_remote_code: Run the Python code that comes with the model.
        include: Further files of the model's directory to ship: relative paths, directories or globs.
        train: Mark a text encoder by training, even if its attention heads could be edited in closed form.
        batch_size: The largest number of inputs in one forward pass. Lower it if memory runs out.
        progress: Show progress on stderr.

    Returns:
        The copy. Under Accelerate, every process but the main one gets None.

    Raises:
        SslwmError: If an argument is invalid, the model cannot be marked or is already a copy of this key,
            or the copy fails the release check.
    """
    patterns = [include] if isinstance(include, str | PathLike) else include
    model_options = ModelOptions(
        architecture=architecture,
        prefix=prefix,
        preprocess=preprocess,
        trust_remote_code=trust_remote_code,
        include=tuple(fspath(pattern) for pattern in patterns),
    )
    config = EmbedConfig(
        licensee=licensee,
        output_directory=None if out is None else Path(out).expanduser(),
        index=index,
        column=column,
        encoding=encoding,
        model_options=model_options,
        force_training=train,
        batch_size=batch_size,
        show_progress=progress,
    )
    return _embed_copy(model, key, data, config)


# The caller may have disabled gradients.
@torch.inference_mode(False)
@torch.enable_grad()
def embed_unchecked(model: ModelReference, options: ModelOptions, data: ShadowData, key: Key) -> Encoder:
    """Return `model` with the mark of `key`'s copy 0, as a thief would add it: no ledger, no release check.

    `key` need not be saved, and no file remains.
    """
    shadow = sample_shadow_data(open_shadow_data(data, None, None), _UNCHECKED_SHADOW_SEED)
    with tempfile.TemporaryDirectory() as model_directory, tempfile.TemporaryDirectory() as copy_directory:
        source = open_model(model, options, Path(model_directory))
        store = CheckpointStore(Path(model_directory), writable=False)
        pipeline = EmbeddingPipeline.create(
            source, source.load(), shadow, key, store, Runtime(), Progress(enabled=False)
        )
        pipeline.write_unchecked_copy(0, Path(copy_directory))
        return source.load(Path(copy_directory))


# The caller may have disabled gradients.
@torch.inference_mode(False)
@torch.enable_grad()
def _embed_copy(model: ModelReference, key: Key, data: ShadowData, config: EmbedConfig) -> MarkedCopy | None:
    """Validate every input, and only then reserve an index, which can never be used again."""
    ledger, runtime, output_directory = key.ledger, Runtime(config.batch_size), config.output_directory
    store = CheckpointStore(ledger.work_directory, writable=runtime.is_main)
    progress = Progress(enabled=config.show_progress and runtime.is_main)
    if output_directory:
        runtime.run_on_main(lambda: validate_output_directory(output_directory, model))
    runtime.run_on_main(lambda: ledger.get_next_index(config.index))
    shadow_sources = open_shadow_data(data, config.column, config.encoding)
    with tempfile.TemporaryDirectory() as temporary_directory, runtime.translate_out_of_memory():
        source = open_model(model, config.model_options, Path(temporary_directory))
        encoder = source.load()
        runtime.run_on_main(lambda: reject_marked_model(source, encoder, ledger, store))
        shadow_seed = key.derive_training_seed(_SHADOW_SEED_LABEL).to_bytes(8, "big")
        shadow = sample_shadow_data(shadow_sources, shadow_seed)
        pipeline = EmbeddingPipeline.create(
            source, encoder, shadow, key, store, runtime, progress, config.force_training
        )
        destination = output_directory or Path(temporary_directory, "copy")
        runtime.run_on_main(lambda: prepare_parent_directory(destination))
        entry = runtime.run_on_main(
            lambda: ledger.reserve_index(config.licensee, source.name, shadow.modality, config.index)
        )
        with pipeline.stage_copy(entry.index, destination) as staged:
            return _release_copy(staged, entry, ledger, store, output_directory) if staged else None


def _release_copy(
    staged: StagedCopy, entry: Copy, ledger: Ledger, store: CheckpointStore, output_directory: Path | None
) -> MarkedCopy:
    """Record the copy and then move it into place, so that no copy exists without its records."""
    if output_directory:
        # Something else may have created it during training.
        validate_output_directory(output_directory)
    record_changed_tensors(staged, store)
    report = FidelityReport(
        index=entry.index, licensee=entry.licensee, model=entry.model, **dict(staged.result)
    )
    report_path = ledger.get_report_path(entry.index)
    write_record(report_path, report, overwrite=False)
    ledger.finish_copy(entry, report.digests)
    if output_directory:
        staged.directory.rename(output_directory)
    return MarkedCopy(staged.encoder.model, output_directory, report, report_path)
