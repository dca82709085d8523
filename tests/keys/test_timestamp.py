import asyncio
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from hypothesis import given, settings
from hypothesis import strategies as st

from sslwm.errors import SslwmError
from sslwm.keys.timestamp import read_claimed_time, request_timestamp, verify_timestamp
from tests.cases.server import serve_bytes
from tests.keys.authority import (
    TIME_STAMPING,
    Authority,
    get_signed_data,
    needs_openssl,
    replace_status,
    reverse_certificate_order,
)

pytestmark = needs_openssl

MESSAGE = b"commitment"
PAST = datetime(2020, 1, 1, tzinfo=UTC)
PSS = "-keyopt rsa_padding_mode:pss"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ec") / "authority", intermediate_count=2)


@pytest.fixture(scope="module")
def rsa_authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("rsa") / "authority", use_rsa=True)


@pytest.fixture(scope="module")
def token(authority):
    return authority.create_token(MESSAGE)


def get_signed_time(token):
    return get_signed_data(token)["encap_content_info"]["content"].parsed["gen_time"].native


def assert_verifies(token, authority):
    """Cases store the time in whole seconds, so a fraction must be truncated."""
    assert verify_timestamp(token, MESSAGE, authority.root) == get_signed_time(token).replace(microsecond=0)


def assert_rejected(token, authority):
    with pytest.raises(SslwmError, match="does not lead to"):
        verify_timestamp(token, MESSAGE, authority.root)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda token: token, id="intermediates"),
        pytest.param(reverse_certificate_order, id="certificates not in DER order"),
        pytest.param(lambda token: replace_status(token, "granted_with_mods"), id="grantedWithMods"),
    ],
)
def test_a_reply_that_openssl_accepts_is_returned_verbatim_and_verifies(authority, transform):
    replies = []

    def reply(request):
        replies.append(transform(authority.reply(request)))
        return replies[-1]

    with serve_bytes(reply) as url:
        token = request_timestamp(MESSAGE, url)
    assert replies == [token]
    assert authority.verifies_with_openssl(token, MESSAGE)
    assert_verifies(token, authority)


@pytest.mark.parametrize(
    "options", ["-md sha256", "-md sha1", "-md sha512", PSS, "-keyid", "-stream", "-certfile root.pem"]
)
def test_rsa_signature_variants_verify_and_fail_once_altered(rsa_authority, options):
    token = rsa_authority.resign_token(rsa_authority.create_token(MESSAGE), options)
    assert_verifies(token, rsa_authority)
    signature = get_signed_data(token)["signer_infos"][0]["signature"].native
    assert_rejected(token.replace(signature, signature[:-1] + bytes([signature[-1] ^ 1])), rsa_authority)


def test_certificates_must_be_valid_at_the_token_time_not_now(token, tmp_path):
    expired = Authority(tmp_path / "expired", valid_from=PAST)
    assert_verifies(expired.resign_token(token, time=PAST + timedelta(days=1)), expired)
    for days in (-1, 31):
        assert_rejected(expired.resign_token(token, time=PAST + timedelta(days=days)), expired)


def test_a_backdated_token_is_rejected(authority, token):
    signed_time = get_signed_time(token)
    original, backdated = (
        f"{time:%Y%m%d%H%M%S}".encode() for time in (signed_time, signed_time - timedelta(hours=1))
    )
    assert original in token
    assert_rejected(token.replace(original, backdated), authority)


def test_a_token_that_carries_its_own_root_is_rejected(authority, token, tmp_path):
    forger = Authority(tmp_path / "forger")
    forged = forger.resign_token(token, "-certfile root.pem")
    assert_verifies(forged, forger)
    assert_rejected(forged, authority)


@pytest.mark.parametrize(
    ("issuer", "extension", "critical"),
    [
        pytest.param("root", x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), True, id="TLS certificate"),
        pytest.param("root", x509.BasicConstraints(False, None), True, id="no extended key usage"),
        pytest.param("root", TIME_STAMPING, False, id="non-critical extended key usage"),
        pytest.param("leaf", TIME_STAMPING, True, id="issuer is not a CA"),
    ],
)
def test_a_signer_without_authority_to_timestamp_is_rejected(token, tmp_path, issuer, extension, critical):
    authority = Authority(tmp_path / "authority")
    authority.issue_certificate("other", issuer, extension, critical)
    assert_rejected(authority.resign_token(token, "-certfile leaf.pem", signer="other"), authority)


def test_a_missing_intermediate_is_rejected(authority, token):
    assert_verifies(authority.resign_token(token, "-certfile chain.pem"), authority)
    assert_rejected(authority.resign_token(token), authority)


@pytest.mark.parametrize("status", ["rejection", "waiting", "revocation_warning"])
def test_any_other_status_is_named_in_the_error(token, status):
    with pytest.raises(SslwmError, match=f"its status is {status}"):
        read_claimed_time(replace_status(token, status), MESSAGE, name="The token", remedy="Discard it.")


def test_a_missing_root_file_is_named_in_the_error(token, tmp_path):
    with pytest.raises(SslwmError, match=r"Cannot read the root certificate .*missing\.pem"):
        verify_timestamp(token, MESSAGE, tmp_path / "missing.pem")


def test_verification_works_inside_a_running_event_loop(authority, token):
    async def verify():
        assert_verifies(token, authority)

    asyncio.run(verify())


def test_a_rejection_prints_no_traceback(rsa_authority, token, tmp_path):
    (tmp_path / "token").write_bytes(token)
    script = f"""
import pathlib, sys
from sslwm.errors import SslwmError
from sslwm.keys.timestamp import verify_timestamp
token, root = map(pathlib.Path, sys.argv[1:])
try:
    verify_timestamp(token.read_bytes(), {MESSAGE!r}, root)
except SslwmError:
    print("rejected")
"""
    command = [sys.executable, "-c", script, tmp_path / "token", rsa_authority.root]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("rejected\n", "")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(0, 9999), st.integers(0, 3), st.binary(max_size=2))
def test_corrupt_bytes_give_the_signed_time_or_an_sslwm_error(authority, token, offset, length, replacement):
    offset %= len(token)
    with suppress(SslwmError):
        time = verify_timestamp(
            token[:offset] + replacement + token[offset + length :], MESSAGE, authority.root
        )
        assert time == get_signed_time(token).replace(microsecond=0)
