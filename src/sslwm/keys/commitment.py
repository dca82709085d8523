"""The commitment statement that an owner publishes before any dispute, and its timestamp file."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from sslwm.errors import SslwmError
from sslwm.files import write_atomically
from sslwm.keys.key import Key
from sslwm.keys.timestamp import MAX_TOKEN_BYTES, read_claimed_time, request_timestamp


class StoredTimestamp(NamedTuple):
    """An authority's verbatim reply, and the time in it. Its signature has not been verified."""

    token: bytes
    time: datetime


def format_commitment(key: Key) -> bytes:
    """Return the statement that is timestamped. It depends on the key alone, so `recheck` can derive it."""
    return f"sslwm-commitment 1\nowner: {key.owner}\ncommitment: {key.commitment}\n".encode()


def get_commitment_path(key: Key) -> Path:
    if key.path is None:
        raise SslwmError("This key was never saved, so there is nothing to commit to. Call key.save(path).")
    return key.path.with_name(f"{key.path.name}.commitment.txt")


def get_timestamp_path(key: Key) -> Path:
    return get_commitment_path(key).with_suffix(".tsr")


def read_timestamp(key: Key) -> StoredTimestamp | None:
    """Return the timestamp stored beside the key, or None if there is none."""
    if key.path is None or not (path := get_timestamp_path(key)).exists():
        return None
    with path.open("rb") as file:
        token = file.read(MAX_TOKEN_BYTES)
    time = read_claimed_time(token, format_commitment(key), name=str(path), remedy="Restore or remove it.")
    return StoredTimestamp(token, time)


def write_commitment(key: Key, authority: str | None = None) -> None:
    """Write the statement and, if `authority` is a URL, its timestamp. A timestamp is never replaced."""
    path, statement = get_commitment_path(key), format_commitment(key)
    if path.exists() and path.read_text("utf-8-sig", "replace").split() != statement.decode().split():
        raise SslwmError(f"{path} is not this key's commitment. Move it away and run the command again.")
    # Always rewritten: an editor may have changed the line endings, and a timestamp covers exact bytes.
    write_atomically(path, statement)
    if authority is None:
        return
    timestamp_path = get_timestamp_path(key)
    if timestamp_path.exists():
        raise SslwmError(
            f"{timestamp_path} already exists, and the earliest timestamp is the strongest evidence. "
            "Move it away to request another."
        )
    write_atomically(timestamp_path, request_timestamp(statement, authority), overwrite=False)
