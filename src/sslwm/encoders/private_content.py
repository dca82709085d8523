"""Recognize the owner's private records, whatever they are named: keys, ledgers, cases and queries."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

_CHUNK_BYTES = 16 * 2**20
# Longer than any signature, so that one is found even where it crosses a chunk boundary.
_CHUNK_OVERLAP_BYTES = 4096
# Each starts with a literal, which keeps the search fast.
_RECORD_SIGNATURES = {
    "a key": re.compile(rb"sslwm-key(?![\w/.-])"),
    "a ledger": re.compile(rb"sslwm-ledger(?![\w/.-])"),
    "a record of a case, an audit or a copy": re.compile(
        rb"sslwm-(?:case|verdict|fidelity|audit|journal|origin|attempt-\d+)(?![\w/.-])"
    ),
    "a case's transcript": re.compile(rb'"previous":\s?"[0-9a-f]{64}"'),
    "a case or audit report": re.compile(rb"<title>Watermark (?:verification|audit)"),
}
# The files that `verify --by-hand` writes, such as b1a2b3c4-00001.txt.
_QUERY_FILE_NAME = re.compile(r"b[0-9a-f]{7}-\d{5,}\..+")
_KEY_COMPANION_SUFFIXES = (".ledger.json", ".ledger.lock", ".attempts.txt")
_WORKSPACE_SUFFIX = ".work"
# A directory with one of these holds a case, or a round of `--by-hand` queries.
_QUERY_DIRECTORY_FILES = ("transcript.jsonl", "answers.csv")


def classify_private_bytes(content: bytes, secret: bytes) -> str | None:
    """Describe the private record in `content`, or return None. `secret` is the key's secret."""
    # Without its NUL bytes, ASCII text reads the same in UTF-8, UTF-16 and UTF-32.
    text = content.replace(b"\0", b"")
    encoded_secrets = (
        secret.hex().encode(),
        secret.hex().upper().encode(),
        base64.b64encode(secret).rstrip(b"="),
    )
    if secret in content or any(encoded in text for encoded in encoded_secrets):
        return "the key's secret"
    return next((name for name, signature in _RECORD_SIGNATURES.items() if signature.search(text)), None)


def classify_private_file(path: Path, model_directory: Path, secret: bytes) -> str | None:
    """Describe the private record that the file at `path` is, links to or contains, or return None."""
    target = path.resolve()
    if _QUERY_FILE_NAME.fullmatch(target.name):
        return "a verification query"
    if target.name.endswith(_KEY_COMPANION_SUFFIXES):
        return "a key's ledger or attempt log"
    model_directory = model_directory.resolve()
    # The model directory and its ancestors say nothing about one file.
    for directory in (parent for parent in target.parents if not model_directory.is_relative_to(parent)):
        if directory.name.endswith(_WORKSPACE_SUFFIX):
            return "a file of a key's workspace"
        if any((directory / name).exists() for name in _QUERY_DIRECTORY_FILES):
            return "a file of a case or of its queries"
    return next(filter(None, (classify_private_bytes(chunk, secret) for chunk in iterate_chunks(path))), None)


def iterate_chunks(path: Path) -> Iterator[bytes]:
    """Yield the content of a file in overlapping chunks, for a substring search in bounded memory."""
    with path.open("rb") as file:
        overlap = b""
        while chunk := file.read(_CHUNK_BYTES):
            yield overlap + chunk
            overlap = chunk[-_CHUNK_OVERLAP_BYTES:]
