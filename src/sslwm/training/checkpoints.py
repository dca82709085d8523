"""Storage for checkpoints and cached results, all of which can be recomputed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from sslwm.files import open_atomic
from sslwm.training.runtime import is_out_of_memory

_DIGEST_LENGTH = 16


def make_checkpoint_name(label: str, inputs: object) -> str:
    """Return `label` followed by a digest of `inputs`, whose repr must identify all that the entry uses."""
    return f"{label}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:_DIGEST_LENGTH]}"


@dataclass(frozen=True)
class CheckpointStore:
    """Named entries in one directory, each written atomically and readable only by its owner.

    An entry holds tensors and built-in containers and scalars. Loading one never executes code.

    Attributes:
        directory: Created by the first `save`.
        writable: If False, `save` and `delete` do nothing. Set it in only one of several processes.
    """

    directory: Path
    writable: bool = True

    def __contains__(self, name: str) -> bool:
        return self.get_path(name).exists()

    def get_path(self, name: str) -> Path:
        return self.directory / f"{name}.pt"

    def save(self, name: str, state: object) -> None:
        if self.writable:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open_atomic(self.get_path(name)) as file:
                torch.save(state, file)

    def load(self, name: str, *, mmap: bool = False) -> Any:
        """Return the entry with its tensors on the CPU, or None if it is missing or corrupt.

        With `mmap`, a tensor is read from disk only when it is accessed.
        """
        try:
            return torch.load(self.get_path(name), map_location="cpu", weights_only=True, mmap=mmap)
        # torch.load raises many exception types for a corrupt file.
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None

    def delete(self, name: str) -> None:
        if self.writable:
            self.get_path(name).unlink(missing_ok=True)

    def get_or_compute[Result](
        self, name: str, schema: type[Result], compute: Callable[[], Result]
    ) -> Result:
        """Return the entry as an instance of `schema`, after computing and saving it if it is missing."""
        adapter = TypeAdapter(schema)
        if (state := self.load(name)) is not None:
            return adapter.validate_python(state)
        result = compute()
        self.save(name, adapter.dump_python(result))
        return result
