import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import sslwm
from sslwm import SslwmError
from sslwm.keys.commitment import (
    format_commitment,
    get_commitment_path,
    get_timestamp_path,
    read_timestamp,
    write_commitment,
)
from sslwm.keys.timestamp import verify_timestamp
from tests.cases.server import serve_bytes
from tests.cases.simulated import KEY, OTHER_KEY, TEXTS, predict_innocent, save_key
from tests.keys.authority import Authority, needs_openssl

pytestmark = needs_openssl


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def key(tmp_path):
    return save_key(tmp_path)


@pytest.fixture
def timestamped_key(key, authority):
    with serve_bytes(authority.reply) as url:
        write_commitment(key, url)
    return key


def test_the_statement_is_fixed():
    assert format_commitment(KEY) == (
        b"sslwm-commitment 1\nowner: Acme\n"
        b"commitment: 0dde805a41a73480f8a987531209815fe773c2735297732d8b3a4cd00a04ea6e\n"
    )


def test_a_reformatted_statement_is_restored_and_a_different_one_is_preserved(key):
    file = get_commitment_path(key)
    file.write_bytes(b"\xef\xbb\xbf" + format_commitment(key).replace(b"\n", b" \r\n").rstrip())
    write_commitment(key)
    assert file.read_bytes() == format_commitment(key)
    file.write_bytes(format_commitment(OTHER_KEY))
    with pytest.raises(SslwmError, match="not this key's commitment"):
        write_commitment(key)
    assert file.read_bytes() == format_commitment(OTHER_KEY)


def test_a_timestamp_verifies_with_sslwm_and_with_openssl(timestamped_key, authority):
    time = verify_timestamp(
        read_timestamp(timestamped_key).token, format_commitment(timestamped_key), authority.root
    )
    assert abs(time - datetime.now(UTC)) < timedelta(hours=1)
    arguments = [
        "-data",
        get_commitment_path(timestamped_key),
        "-in",
        get_timestamp_path(timestamped_key),
        "-CAfile",
        authority.root,
    ]
    assert subprocess.run(["openssl", "ts", "-verify", *arguments], capture_output=True).returncode == 0


def test_another_root_key_or_signature_is_rejected(timestamped_key, authority, tmp_path):
    token = read_timestamp(timestamped_key).token
    with pytest.raises(SslwmError, match="does not lead to"):
        verify_timestamp(token, format_commitment(timestamped_key), Authority(tmp_path / "other").root)
    with pytest.raises(SslwmError, match="does not lead to"):
        verify_timestamp(
            token[:-1] + bytes([token[-1] ^ 1]), format_commitment(timestamped_key), authority.root
        )
    with pytest.raises(SslwmError, match="something other than"):
        verify_timestamp(token, format_commitment(OTHER_KEY), authority.root)
    with pytest.raises(SslwmError, match="no PEM certificate"):
        verify_timestamp(token, format_commitment(timestamped_key), get_commitment_path(timestamped_key))


def test_a_timestamp_is_never_replaced(timestamped_key, authority):
    before = read_timestamp(timestamped_key)
    with serve_bytes(authority.reply) as url, pytest.raises(SslwmError, match="earliest"):
        write_commitment(timestamped_key, url)
    assert read_timestamp(timestamped_key) == before


def test_invalid_replies_are_not_stored(key, authority):
    replayed = authority.create_token(format_commitment(key))
    for reply, status, message in [
        (b"<html>", 200, "not a usable timestamp"),
        (authority.reply(b"not a request"), 200, "not a usable timestamp"),
        (replayed, 200, "another request"),
        (bytes(70_000), 200, "too large"),
        (b"", 503, "HTTP 503"),
    ]:
        with (
            serve_bytes(lambda _, reply=reply: reply, status) as url,
            pytest.raises(SslwmError, match=message),
        ):
            write_commitment(key, url)
    assert read_timestamp(key) is None


def test_a_missing_extra_names_the_install_command(key, authority, monkeypatch):
    monkeypatch.setitem(sys.modules, "asn1crypto", None)
    with (
        serve_bytes(authority.reply) as url,
        pytest.raises(SslwmError, match=r'pip install "\.\[timestamps\]"'),
    ):
        write_commitment(key, url)


def test_a_case_includes_the_timestamp(timestamped_key, authority, tmp_path):
    case = tmp_path / "case"
    verdict = sslwm.verify(predict_innocent, timestamped_key, TEXTS, 20, case)
    assert sslwm.recheck(case, KEY, root=authority.root) == verdict
    with pytest.raises(SslwmError, match="does not lead to"):
        sslwm.recheck(case, KEY, root=Authority(tmp_path / "other").root)
    (case / "commitment.tsr").write_bytes(b"another")
    with pytest.raises(SslwmError, match="altered"):
        sslwm.recheck(case, KEY)


def test_recheck_with_a_root_fails_without_a_timestamp(key, authority, tmp_path):
    sslwm.verify(predict_innocent, key, TEXTS, 20, tmp_path / "case")
    with pytest.raises(SslwmError, match="no timestamp"):
        sslwm.recheck(tmp_path / "case", key, root=authority.root)
