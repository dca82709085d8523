"""A key with fixed derivations, and functions that corrupt files or restrict the file system."""

import errno
import json
import os

from hypothesis import strategies as st

from sslwm.keys.key import Key

OWNER = "Acmé Labs"
SECRET = bytes(range(32))

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


def create_key():
    return Key(OWNER, SECRET)


def create_saved_key(directory):
    key = create_key()
    key.save(directory / "acme.key")
    return key


def get_licensees(key):
    return {index: attribution.licensee for index, attribution in key.get_attributions().items()}


def update_json_fields(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))


def replace_bytes(path, offset, length, replacement):
    content = path.read_bytes()
    offset %= len(content)
    path.write_bytes(content[:offset] + replacement + content[offset + length :])


def disable_hard_links(monkeypatch, error_number=errno.EPERM):
    """Make `os.link` fail. link(2) documents EPERM for a file system without hard links."""

    def raise_error(*args, **kwargs):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "link", raise_error)
