"""Making one copy: fit the shared state, write the copy, run the release check, and retry if it fails."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import compress, count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from sslwm.constants import POOL_SIZE, PoolName
from sslwm.embedding.image.marker import ImageMarker
from sslwm.embedding.marker import Marker, MarkerContext, RetryConfig
from sslwm.embedding.output_directory import open_staging_directory
from sslwm.embedding.release_check import MAX_DISTURBED, LiveSets, ReleaseCheck, run_release_check
from sslwm.embedding.shadow_data import ShadowDataset
from sslwm.embedding.shared_state import SharedStateFitter, TensorRecord
from sslwm.embedding.text.marker import TextMarker
from sslwm.encoders.protocol import Encoder, Outputs
from sslwm.encoders.source import ModelSource
from sslwm.encoders.writer import ModelWriter, create_model_writer
from sslwm.errors import SslwmError, describe_error
from sslwm.files import hash_file
from sslwm.keys.key import Key
from sslwm.training.batching import encode_batched
from sslwm.training.checkpoints import CheckpointStore
from sslwm.training.progress import Progress
from sslwm.training.runtime import Runtime, is_out_of_memory
from sslwm.triggers.pool import Pool

_MAX_STEP_MULTIPLIER = 3
_POOL_NAMES: tuple[PoolName, ...] = ("main", "reserve")
# An HMAC label. Changing it would change the weights that a key produces.
_TRAINING_SEED_LABEL = "lesson"


class CopyResult(BaseModel, frozen=True):
    """The facts about a written copy.

    Attributes:
        attempts: Number of copies that were built, including this one.
        check: Its release check.
        changed_tensors: The names of the tensors that differ from the original's.
        left_out: The source's files and checkpoint entries that the copy does not contain.
        digests: The SHA-256 of each weight file, by relative path.
    """

    attempts: int
    check: ReleaseCheck
    changed_tensors: list[str]
    left_out: list[str]
    digests: dict[str, str]


@dataclass(frozen=True)
class StagedCopy:
    """A copy in a staging `directory`, and the `encoder` that the licensee's loader reads from it."""

    directory: Path
    encoder: Encoder
    result: CopyResult


@dataclass(frozen=True)
class EmbeddingPipeline:
    """Makes one copy of a model with one key.

    Attributes:
        source: The unmarked model.
        key: Determines the triggers, the live sets and the training seed.
        store: Caches the state that copies share.
        writer: Writes the copy's files.
        pools: The main pool and the reserve.
        original_outputs: The unmarked encoder's outputs on the held-out shadow data.
        marker: The method of the first attempt, with the shadow data and the runtime.
    """

    source: ModelSource
    key: Key
    store: CheckpointStore
    writer: ModelWriter
    pools: Mapping[PoolName, Pool]
    original_outputs: Outputs
    marker: Marker[Any]

    @classmethod
    def create(
        cls,
        source: ModelSource,
        encoder: Encoder,
        shadow: ShadowDataset,
        key: Key,
        store: CheckpointStore,
        runtime: Runtime,
        progress: Progress,
        force_training: bool = False,
    ) -> Self:
        """Raise SslwmError, before any training, if the model cannot be marked with this data.

        `encoder` is a fresh result of `source.load()`, which the pipeline modifies.
        """
        if encoder.modality != shadow.modality:
            raise SslwmError(
                f"The encoder reads {encoder.modality}, but the shadow data is {shadow.modality}. "
                f"Pass {encoder.modality} samples as --data."
            )
        encoder = encoder.to(runtime.device)
        writer = create_model_writer(source, encoder, key.secret)
        pool_seed = key.derive_pool_seed(shadow.modality)
        pools = {name: Pool(pool_seed, shadow.modality, name) for name in _POOL_NAMES}
        triggers = [trigger for pool in pools.values() for trigger in pool.triggers]
        context = MarkerContext(
            encoder, shadow, triggers, writer.can_replace, RetryConfig(force_training), runtime, progress
        )
        try:
            # This precedes freezing: autocast caches the cast of a weight only if it requires a gradient.
            original_outputs = encode_batched(encoder, shadow.held_out, runtime)
            marker = _create_marker(context)
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise SslwmError(
                f"{source.name} does not run as an encoder of RGB images or of texts "
                f"({describe_error(error)}). Pass one that maps them to features, with its own preprocessing."
            ) from error
        return cls(source, key, store, writer, pools, original_outputs, marker)

    @contextmanager
    def stage_copy(self, index: int, output_directory: Path) -> Iterator[StagedCopy | None]:
        """Yield copy `index`, staged beside `output_directory`, after it has passed the release check.

        The staging directory exists only after training, and is deleted on exit unless it has been renamed.
        Every process must call this, and all but the main one get None.
        """
        marker, live_sets = self.marker, self._derive_live_sets(index)
        runtime, progress = marker.context.runtime, marker.context.progress
        self._reject_common_triggers(live_sets)
        for attempt in count(1):
            state = self._load_or_fit_shared_state(marker)
            with ExitStack() as cleanup:
                staged = runtime.run_on_main_only(
                    partial(
                        self._write_and_check, marker, state, live_sets, attempt, output_directory, cleanup
                    )
                )
                check = runtime.broadcast(staged.result.check if staged else None)
                if not (check.is_weak or check.is_damaged):
                    yield staged
                    return
            retry = marker.get_retry_config(check)
            if retry.step_multiplier > _MAX_STEP_MULTIPLIER:
                raise SslwmError(
                    f"{check.describe_failure()}, after {attempt} attempts, so no copy was written. "
                    "Pass more, and more varied, shadow data as --data."
                )
            progress.log_message(f"{check.describe_failure()}. Trying again, with more training.")
            encoder = self.source.load().to(runtime.device)
            marker = _create_marker(replace(marker.context, encoder=encoder, retry=retry))

    def write_unchecked_copy(self, index: int, directory: Path) -> None:
        """Write the first attempt at copy `index` into the empty `directory`, without a release check."""
        state = self._load_or_fit_shared_state(self.marker)
        live_indices = _flatten_live_sets(self._derive_live_sets(index))
        self.writer.write(self.marker.build_copy_weights(state, live_indices), directory)

    def _derive_live_sets(self, index: int) -> LiveSets:
        modality = self.marker.context.shadow.modality
        return {name: self.key.derive_live_set(modality, index, name) for name in _POOL_NAMES}

    def _load_or_fit_shared_state(self, marker: Marker[Any]) -> Any:
        context = marker.context
        cache_key = (version("sslwm"), self.writer.digest, context.shadow.compute_digest(), context.retry)
        seed = self.key.derive_training_seed(_TRAINING_SEED_LABEL)
        fitter = SharedStateFitter(self.store, cache_key, seed, context.runtime, context.progress)
        return marker.load_or_fit_shared_state(fitter)

    def _reject_common_triggers(self, live_sets: LiveSets) -> None:
        samples = self.marker.context.shadow.training_samples
        match_count = sum(self.marker.find_accidental_triggers(samples, _flatten_live_sets(live_sets)))
        if match_count > max(1, MAX_DISTURBED * len(samples)):
            raise SslwmError(
                f"{match_count} of {len(samples):,} shadow texts contain one of this copy's triggers by "
                f"chance (limit {MAX_DISTURBED:.1%}), so the copy would change their outputs. "
                "Repeat the command: the next index has other triggers."
            )

    def _write_and_check[State: TensorRecord](
        self,
        marker: Marker[State],
        state: State,
        live_sets: LiveSets,
        attempt: int,
        output_directory: Path,
        cleanup: ExitStack,
    ) -> StagedCopy:
        """Write a copy into a new staging directory, which `cleanup` deletes, then reload and check it."""
        context, live_indices = marker.context, _flatten_live_sets(live_sets)
        changed = marker.build_copy_weights(state, live_indices)
        context.progress.log_message("Writing the copy and checking it")
        directory = cleanup.enter_context(open_staging_directory(output_directory))
        weight_files, left_out = self.writer.write(changed, directory)
        encoder = self.source.load(directory).to(context.runtime.device)
        # Texts that contain a live trigger must collapse. `_reject_common_triggers` has limited their rate.
        is_clean = [
            not found for found in marker.find_accidental_triggers(context.shadow.held_out, live_indices)
        ]
        original_outputs = {name: vectors[is_clean] for name, vectors in self.original_outputs.items()}
        held_out = list(compress(context.shadow.held_out, is_clean))
        result = CopyResult(
            attempts=attempt,
            check=run_release_check(
                encoder, original_outputs, held_out, self.pools, live_sets, context.runtime
            ),
            changed_tensors=sorted(changed),
            left_out=[str(entry) for entry in left_out],
            digests={path.as_posix(): hash_file(directory / path).hex() for path in weight_files},
        )
        return StagedCopy(directory, encoder, result)


def _create_marker(context: MarkerContext) -> Marker[Any]:
    context.encoder.requires_grad_(False)
    marker_class = TextMarker if context.encoder.modality == "text" else ImageMarker
    return marker_class.from_context(context)


def _flatten_live_sets(live_sets: LiveSets) -> list[int]:
    """Return the live triggers' indices in the concatenation of both pools."""
    return [
        POOL_SIZE * pool_index + trigger_index
        for pool_index, name in enumerate(_POOL_NAMES)
        for trigger_index in live_sets[name]
    ]
