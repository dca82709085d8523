"""The output directory, which is created by one rename after the copy has passed the release check.

This module does not import torch, so the command line can validate a path at once.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

from filelock import FileLock

from sslwm.errors import SslwmError

_STAGING_PREFIX = ".unfinished-"
# Held while a staging directory is in use. The operating system releases it when the process dies.
_LOCK_NAME = "sslwm.lock"
# Created after the lock is taken, so that a directory which is still being set up never looks abandoned.
_MARKER_NAME = "sslwm.staging"


def validate_output_directory(directory: Path, model: object = None) -> None:
    """Raise SslwmError if `directory` exists, or is inside `model` when that is a path."""
    if directory.exists() or directory.is_symlink():
        raise SslwmError(
            f"{directory} already exists and is never overwritten. Pass a new directory as --out."
        )
    if isinstance(model, str | PathLike) and directory.resolve().is_relative_to(
        Path(model).expanduser().resolve()
    ):
        raise SslwmError(f"{directory} is inside the model's own directory. Pass one outside it as --out.")


def prepare_parent_directory(output_directory: Path) -> None:
    """Check that the parent is writable, and delete the staging directories that killed runs left in it."""
    with open_staging_directory(output_directory):
        pass
    for marker in list(output_directory.parent.glob(f"{_STAGING_PREFIX}*/{_MARKER_NAME}")):
        # A lock that is held raises filelock.Timeout, which is an OSError.
        with suppress(OSError):
            with FileLock(marker.with_name(_LOCK_NAME), blocking=False):
                pass
            shutil.rmtree(marker.parent)


@contextmanager
def open_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory that can be renamed to `output_directory`. It is deleted unless it was."""
    parent = output_directory.parent
    with ExitStack() as cleanup:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            container = tempfile.TemporaryDirectory(
                prefix=_STAGING_PREFIX, dir=parent, ignore_cleanup_errors=True
            )
            root = Path(cleanup.enter_context(container))
            cleanup.enter_context(FileLock(root / _LOCK_NAME))
            (root / _MARKER_NAME).touch()
            (staging_directory := root / "copy").mkdir()
        except OSError as error:
            raise SslwmError(
                f"Cannot write beside {output_directory}: {error.strerror}. Pass another directory as --out."
            ) from None
        yield staging_directory
