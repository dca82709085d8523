"""Atomic file writes, SHA-256 digests, and JSON files validated by pydantic schemas."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EEXIST
from pathlib import Path
from typing import IO

from pydantic import BaseModel, ValidationError

from sslwm.errors import SslwmError

_HEADER_FIELDS = {"format", "version"}


@contextmanager
def open_atomic(path: Path, *, overwrite: bool = True) -> Iterator[IO[bytes]]:
    """Yield a temporary file with mode 0600, and rename it to `path` if the block succeeds.

    A crash leaves the old content or the new. With `overwrite=False`, an existing `path` raises
    FileExistsError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            temporary_path.replace(path)
        else:
            _publish_exclusively(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _publish_exclusively(source: Path, destination: Path) -> None:
    """Give the file `source` the name `destination`, or raise FileExistsError if that name exists."""
    try:
        # A hard link, unlike a rename, fails atomically on an existing name.
        os.link(source, destination)
    except FileExistsError:
        raise
    # FAT, exFAT and many network mounts lack hard links, and the errno that they report varies.
    except OSError:
        _rename_under_lock(source, destination)


def _rename_under_lock(source: Path, destination: Path) -> None:
    """Rename if `destination` is absent, under a lock that excludes other sslwm processes.

    Claiming the name with O_EXCL instead would leave an empty key or timestamp after a crash.
    """
    from filelock import FileLock

    lock_path = destination.with_name(f".{destination.name}.lock")
    try:
        with FileLock(lock_path):
            if os.path.lexists(destination):
                raise FileExistsError(EEXIST, os.strerror(EEXIST), str(destination))
            source.rename(destination)
    finally:
        # Once `destination` exists, every other writer fails with or without the lock.
        if os.path.lexists(destination):
            with suppress(OSError):
                lock_path.unlink()


def write_atomically(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    with open_atomic(path, overwrite=overwrite) as file:
        file.write(content)


def ensure_absent(path: Path) -> None:
    """Raise SslwmError if `path` exists, even as a broken symbolic link."""
    if os.path.lexists(path):
        raise SslwmError(f"{path} already exists and is never overwritten. Choose another path.")


def hash_bytes(content: bytes) -> str:
    """Return the SHA-256 digest in hex."""
    return hashlib.sha256(content).hexdigest()


def hash_file(path: Path) -> bytes:
    """Return the 32-byte SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def serialize_record(record: BaseModel) -> bytes:
    return record.model_dump_json(indent=2).encode() + b"\n"


def write_record(path: Path, record: BaseModel, *, overwrite: bool = True) -> None:
    write_atomically(path, serialize_record(record), overwrite=overwrite)


def read_record[Record: BaseModel](
    path: Path, schema: type[Record], *, description: str, remedy: str, max_bytes: int
) -> Record:
    """Parse the JSON file `path` as `schema`, or raise SslwmError.

    The message calls the file a `description` and ends with `remedy`. It never quotes the content, which may
    be a secret.
    """
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise SslwmError(f"Cannot read the {description} {path}: {error.strerror}. Check the path.") from None
    if len(content) > max_bytes:
        raise SslwmError(
            f"{path} is over {max_bytes:,} bytes, too large for a {description}. Check the path."
        )
    try:
        return schema.model_validate_json(content.decode("utf-8-sig", errors="replace"))
    except ValidationError as error:
        reject_later_version(error, path)
        problems = error.errors(include_input=False)
    # The location is empty if the content is not a JSON object.
    invalid_fields = [problem["loc"][0] if problem["loc"] else None for problem in problems]
    field_prefix = f"{invalid_fields[0]}: " if invalid_fields[0] in schema.model_fields else ""
    has_valid_header = "format" in schema.model_fields and not {None, *_HEADER_FIELDS} & {*invalid_fields}
    # Releases before 0.3.0 changed some files' fields without changing their version.
    alternative = (
        f"is a {description} from a release that stored other fields"
        if has_valid_header
        else f"is not a {description}"
    )
    raise SslwmError(f"{path} is damaged or {alternative} ({field_prefix}{problems[0]['msg']}). {remedy}")


def reject_later_version(error: ValidationError, path: Path) -> None:
    """Raise SslwmError if `error` is about a valid `version` that the schema's Literal does not list.

    Such a file comes from another release and is not damaged, whichever other fields fail.
    """
    for problem in error.errors():
        version = problem["input"]
        if (problem["loc"], problem["type"], type(version)) != (("version",), "literal_error", int):
            continue
        supported = problem["ctx"]["expected"]
        if version > max(map(int, re.findall(r"\d+", supported))):
            remedy = "Upgrade sslwm."
        elif version >= 1:
            remedy = "Open it with the earlier release that wrote it."
        else:
            continue
        raise SslwmError(
            f"{path} has format version {version}, and this release reads version {supported}. {remedy}"
        ) from None
