"""Refusing to mark a model that is already a copy of the same key. It would carry two licensees' marks."""

import hashlib
from collections.abc import Iterable

from torch import Tensor

from sslwm.embedding.pipeline import StagedCopy
from sslwm.encoders.protocol import Encoder
from sslwm.encoders.source import ModelSource
from sslwm.keys.ledger import Ledger
from sslwm.training.checkpoints import CheckpointStore, make_checkpoint_name


def record_changed_tensors(staged: StagedCopy, store: CheckpointStore) -> None:
    """Save digests of the copy's changed weight matrices, which stay the same in any format and dtype."""
    state = staged.encoder.state_dict()
    tensor_digests = _hash_matrices(state[name] for name in staged.result.changed_tensors)
    store.save(_get_entry_name(staged.result.digests), sorted(tensor_digests))


def reject_marked_model(
    source: ModelSource, encoder: Encoder, ledger: Ledger, store: CheckpointStore
) -> None:
    """Raise SslwmError if the model has a recorded copy's weight files, or all of its changed matrices."""
    finished_copies = [copy for copy in ledger.list_copies() if copy.digests]
    if not finished_copies:
        return
    ledger.reject_marked_model(source.compute_file_digests().values())
    tensor_digests = _hash_matrices(encoder.state_dict().values())
    for copy in finished_copies:
        recorded_digests = store.load(_get_entry_name(copy.digests))
        if recorded_digests and tensor_digests.issuperset(recorded_digests):
            ledger.reject_marked_model(copy.digests.values())


def _get_entry_name(file_digests: dict[str, str]) -> str:
    return make_checkpoint_name("tensor-digests", sorted(file_digests.values()))


def _hash_matrices(tensors: Iterable[Tensor]) -> set[str]:
    """Hash the sign bits of each matrix, which a cast to float16 or bfloat16 preserves.

    Biases are skipped, because a changed one may belong to a head that was removed from the copy.
    """
    return {
        hashlib.sha256(tensor.signbit().cpu().contiguous().numpy().data).hexdigest()
        for tensor in tensors
        if tensor.ndim > 1
    }
