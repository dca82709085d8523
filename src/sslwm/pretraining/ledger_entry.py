"""A pre-training run's entry in the ledger. In distributed training, only rank 0 writes it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from torch import distributed

from sslwm.constants import Modality
from sslwm.errors import SslwmError
from sslwm.files import hash_file
from sslwm.keys.ledger import Copy, Ledger
from sslwm.keys.validation import validate_name

# Stored as the entry's `model`, by which a pre-training run is recognized on resuming.
_MODEL_NAME = "pre-trained with WatermarkLoss"


@dataclass(frozen=True)
class LedgerEntry:
    ledger: Ledger
    copy: Copy

    def record_weights(self, weight_paths: Sequence[str | PathLike[str]]) -> None:
        """Finish the copy with each file's digest, under its path relative to the files' common directory."""
        if get_process_rank() != 0:
            return
        paths = [Path(path).expanduser().absolute() for path in weight_paths]
        missing_paths = [str(path) for path in paths if not path.is_file()]
        if missing_paths or not paths:
            raise SslwmError(
                f"The weight files were not found ({', '.join(missing_paths) or 'no path was given'}). "
                "Save the encoder, then pass each file's path."
            )
        common_directory = os.path.commonpath([path.parent for path in paths])
        digests = {path.relative_to(common_directory).as_posix(): hash_file(path).hex() for path in paths}
        for copy in self.ledger.list_copies():
            if (copy.index, copy.started) == (self.copy.index, self.copy.started):
                _ensure_unfinished(copy)
        self.ledger.finish_copy(self.copy, digests)


def get_process_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def open_ledger_entry(
    ledger: Ledger, modality: Modality, licensee: str | None, resume_index: int | None
) -> LedgerEntry:
    """Reserve a new index, or find the unfinished run with `resume_index`, and share it with all ranks."""
    licensee = None if licensee is None else validate_name(licensee, "licensee")
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and not distributed.is_initialized():
        raise SslwmError(
            f"WORLD_SIZE is {world_size} and torch.distributed is not initialized, so each process would "
            "reserve its own index. Create the loader after the process group, or the Accelerator."
        )
    # Rank 0 also broadcasts a failure, so that the other ranks do not wait forever.
    broadcast_buffer: list[Copy | str | None] = [None]
    if get_process_rank() == 0:
        try:
            if resume_index is None:
                broadcast_buffer = [ledger.reserve_index(licensee, _MODEL_NAME, modality)]
            else:
                broadcast_buffer = [_find_resumable_copy(ledger, resume_index, modality, licensee)]
        except (SslwmError, OSError) as error:
            broadcast_buffer = [str(error)]
    if distributed.is_initialized():
        distributed.broadcast_object_list(broadcast_buffer)
    [result] = broadcast_buffer
    if not isinstance(result, Copy):
        raise SslwmError(result)
    return LedgerEntry(ledger, result)


def _find_resumable_copy(ledger: Ledger, index: int, modality: Modality, licensee: str | None) -> Copy:
    expected = (index, _MODEL_NAME, modality, licensee)
    for copy in ledger.list_copies():
        if (copy.index, copy.model, copy.modality, copy.licensee) == expected:
            _ensure_unfinished(copy)
            if conflict := ledger.get_attributions()[index].conflict:
                raise SslwmError(
                    f"Cannot continue with resume={index}: {conflict}. "
                    "Resolve the conflict that `sslwm copies` lists, or start a new copy."
                )
            return copy
    raise SslwmError(
        f"The ledger has no pre-training run with index {index!r}, licensee {licensee!r} and modality "
        f"{modality!r}. Resume with the run's own key, index and licensee."
    )


def _ensure_unfinished(copy: Copy) -> None:
    if copy.digests:
        raise SslwmError(
            f"Copy {copy.index} is finished, and an index is never used twice. Start a new copy."
        )
