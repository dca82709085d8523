import errno
import os
import stat
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.errors import SslwmError
from sslwm.keys.commitment import format_commitment
from sslwm.keys.key import Key
from tests.keys.helpers import (
    SECRET,
    create_key,
    create_saved_key,
    disable_hard_links,
    json_values,
    replace_bytes,
    update_json_fields,
)


def load_key_or_error(path):
    """Return the key, or the error message after asserting that it is one line and omits the secret."""
    try:
        return Key.load(path)
    except SslwmError as error:
        assert "\n" not in str(error)
        traceback_text = "".join(traceback.format_exception(error))
        assert not any(SECRET.hex()[offset : offset + 8] in traceback_text for offset in range(0, 64, 8))
        return str(error)


def test_a_key_round_trips_through_a_file_with_mode_0600(tmp_path):
    key, umask = Key.generate("  Acme\u0301 "), os.umask(0)
    try:
        key.save(tmp_path / "new/acme.key")
    finally:
        os.umask(umask)
    loaded = Key.load(tmp_path / "new/acme.key")
    assert (loaded, loaded.owner, loaded.ledger.list_copies()) == (key, "Acmé", [])
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()} == {0o600}


def test_each_new_key_has_its_own_secret_and_omits_it_from_repr():
    key = Key.generate("Acme")
    assert len(key.secret) == 32
    assert key.secret != Key.generate("Acme").secret
    assert key.secret.hex() not in f"{key} {key!r}"
    assert repr(key.secret) not in f"{key} {key!r}"


@pytest.mark.parametrize("owner", ["", "  ", "a" * 201, "two\nlines", "\x1b[2J", "\ud800"])
def test_an_invalid_owner_is_rejected(owner):
    with pytest.raises(SslwmError, match="owner's name"):
        Key.generate(owner)


@pytest.mark.parametrize("existing_name", ["acme.key", "acme.key.ledger.json"])
def test_nothing_is_overwritten(tmp_path, existing_name):
    (tmp_path / existing_name).write_text("existing")
    with pytest.raises(SslwmError, match="never overwritten"):
        create_saved_key(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing"]


def test_saving_needs_no_hard_links(tmp_path, monkeypatch):
    disable_hard_links(monkeypatch)
    key = create_saved_key(tmp_path)
    assert sorted(tmp_path.iterdir()) == [key.path, key.ledger.path]
    assert Key.load(key.path).ledger.reserve_index("Globex", "model", "text").index == 0
    with pytest.raises(SslwmError, match="never overwritten"):
        Key.generate("Other").save(key.path)
    assert Key.load(key.path) == key


@pytest.mark.parametrize("failing_name", ["acme.key", "acme.key.ledger.json"])
def test_a_failure_without_hard_links_leaves_no_key_file(tmp_path, monkeypatch, failing_name):
    original_rename = os.rename

    def rename(source, destination):
        if os.fspath(destination).endswith(failing_name):
            raise OSError(errno.EIO, "Input/output error")
        original_rename(source, destination)

    disable_hard_links(monkeypatch)
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(SslwmError, match="Input/output error"):
        create_saved_key(tmp_path)
    assert not (tmp_path / "acme.key").exists()


def test_a_path_that_cannot_be_written_leaves_the_key_unsaved(tmp_path):
    (tmp_path / "file").touch()
    key = create_key()
    with pytest.raises(SslwmError, match="Cannot write"):
        key.save(tmp_path / "file/acme.key")
    with pytest.raises(SslwmError, match="never saved"):
        key.ledger.list_copies()
    assert key.get_attributions() == {}


def test_a_key_with_a_bom_and_crlf_loads(tmp_path):
    file = create_saved_key(tmp_path).path
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert Key.load(file) == create_key()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"owner": "Acme Labs"}, "checksum"),
        ({"secret": SECRET.hex()[:-1] + "0"}, "checksum"),
        ({"secret": SECRET.hex()[:-1]}, "damaged"),
        ({"version": 2}, "Upgrade sslwm"),
        ({"version": 2, "format": "renamed"}, "Upgrade sslwm"),
        ({"version": "1"}, "damaged"),
        ({"format": "other"}, "not a key"),
        ({"padding": "x" * 20_000}, "too large"),
    ],
)
def test_an_altered_key_is_rejected_with_the_cause(tmp_path, fields, cause):
    file = create_saved_key(tmp_path).path
    update_json_fields(file, **fields)
    assert cause in load_key_or_error(file)


def test_other_files_are_rejected(tmp_path):
    (tmp_path / "nested").write_text("[" * 10_000)
    assert "sslwm keygen" in load_key_or_error(tmp_path / "missing")
    assert "Cannot read" in load_key_or_error(tmp_path)
    assert "not a key" in load_key_or_error(tmp_path / "nested")
    assert "not a key" in load_key_or_error(create_saved_key(tmp_path).ledger.path)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(0, 300), st.binary(max_size=3))
def test_corrupt_bytes_never_give_another_key(tmp_path_factory, offset, length, replacement):
    file = create_saved_key(tmp_path_factory.mktemp("key")).path
    replace_bytes(file, offset, length, replacement)
    result = load_key_or_error(file)
    assert isinstance(result, str) or result == create_key()


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["format", "version", "owner", "secret", "commitment"]), json_values)
def test_a_changed_field_never_gives_another_key(tmp_path_factory, field, value):
    file = create_saved_key(tmp_path_factory.mktemp("key")).path
    update_json_fields(file, **{field: value})
    result = load_key_or_error(file)
    assert isinstance(result, str) or result == create_key()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.characters(), max_size=12))
def test_any_owner_is_rejected_or_round_trips(tmp_path_factory, owner):
    try:
        key = Key.generate(owner)
    except SslwmError as error:
        assert "owner's name" in str(error)
        return
    key.save(tmp_path_factory.mktemp("key") / "acme.key")
    assert Key.load(key.path) == key
    assert len(format_commitment(key).decode().splitlines()) == 3
