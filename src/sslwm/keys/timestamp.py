"""Request and verify RFC 3161 timestamps: an authority's signature that a message existed at a given time.

A `token` is the authority's whole TimeStampResp, verbatim. It is parsed as BER, since authorities send
certificate sets that are not in DER order.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sslwm.errors import MissingExtraError, SslwmError, describe_error

MAX_TOKEN_BYTES = 2**16
_REQUEST_TIMEOUT_SECONDS = 30
_IMPRINT_ALGORITHM = "sha512"
_NONCE_BITS = 64
# RFC 3161, section 2.4.2: a response holds a token with either status.
_GRANTED_STATUSES = ("granted", "granted_with_mods")
# SHA-1 signatures stay acceptable, as they are to `openssl ts -verify`: a stored token cannot be renewed.
_REJECTED_SIGNATURE_HASHES = ("md2", "md5")

# pyHanko logs a traceback for each failure that is reported here as an SslwmError.
logging.getLogger("pyhanko").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class _ParsedToken:
    """`signed_data` is an asn1crypto SignedData. `time` is in UTC, truncated to whole seconds."""

    signed_data: Any
    time: datetime
    nonce: int | None


def request_timestamp(message: bytes, authority: str) -> bytes:
    """Return a token for `message` from the URL `authority`, which receives only the message's digest."""
    with _require_extra():
        from asn1crypto import tsp

    nonce = secrets.randbits(_NONCE_BITS)
    imprint = {
        "hash_algorithm": {"algorithm": _IMPRINT_ALGORITHM},
        "hashed_message": hashlib.new(_IMPRINT_ALGORITHM, message).digest(),
    }
    request = tsp.TimeStampReq({"version": 1, "message_imprint": imprint, "nonce": nonce, "cert_req": True})
    token = _post_request(request.dump(), authority)
    if _parse_token(token, message, "The authority's reply", "Try another authority.").nonce != nonce:
        raise SslwmError(
            "The authority's reply answers another request: its nonce differs. Try another authority."
        )
    return token


def read_claimed_time(token: bytes, message: bytes, *, name: str, remedy: str) -> datetime:
    """Return the time in a token for `message`, without verifying its signature.

    An error message starts with `name` and ends with `remedy`.
    """
    return _parse_token(token, message, name, remedy).time


def verify_timestamp(token: bytes, message: bytes, root: Path) -> datetime:
    """Return the time in a token for `message`, if its signer chains to a certificate in the PEM file `root`.

    Certificates must be valid at the token's time, not now. Revocation is not checked: that needs a network.
    """
    with _require_extra():
        from pyhanko.keys import load_certs_from_pemder_data
        from pyhanko.sign.validation.generic_cms import validate_tst_signed_data
        from pyhanko.sign.validation.status import TimestampSignatureStatus
        from pyhanko_certvalidator import ValidationContext

    try:
        roots = [
            certificate
            for certificate in load_certs_from_pemder_data(root.read_bytes())
            if certificate.native
        ]
    except OSError as error:
        raise SslwmError(
            f"Cannot read the root certificate {root}: {error.strerror}. Check the path."
        ) from None
    except ValueError, TypeError:
        roots = []
    if not roots:
        raise SslwmError(f"{root} holds no PEM certificate. Give the authority's root in PEM form.")
    parsed = _parse_token(token, message, "The case's timestamp", "Do not rely on it.")

    async def validate_signature() -> None:
        context = ValidationContext(
            trust_roots=roots,
            moment=parsed.time,
            allow_fetching=False,
            weak_hash_algos=_REJECTED_SIGNATURE_HASHES,
        )
        fields = await validate_tst_signed_data(
            parsed.signed_data, context, lambda algorithm: hashlib.new(algorithm, message).digest()
        )
        status = TimestampSignatureStatus(**fields)
        if not (status.intact and status.valid):
            raise ValueError("the signature does not match the token's content")
        if not status.trusted:
            raise ValueError(f"its signer has no chain that is valid at {parsed.time.isoformat()}")
        signer = status.signing_cert
        # RFC 3161, section 2.3. pyHanko does not require the extension to be critical.
        if (
            "extended_key_usage" not in signer.critical_extensions
            or "time_stamping" not in signer.extended_key_usage_value.native
        ):
            raise ValueError("its signer lacks the critical extended key usage timeStamping")

    try:
        # In a thread, because the caller's thread may already run an event loop, as in a notebook.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(asyncio.run, validate_signature()).result()
    # asn1crypto parses lazily, so a malformed certificate or attribute can raise any type here.
    except Exception as error:
        raise SslwmError(
            f"The timestamp's signature does not lead to {root} ({describe_error(error)}). "
            "Check that this is the authority's root."
        ) from None
    return parsed.time


def _post_request(request: bytes, authority: str) -> bytes:
    import httpx

    token = b""
    try:
        with httpx.stream(
            "POST",
            authority,
            content=request,
            headers={"Content-Type": "application/timestamp-query", "Accept-Encoding": "identity"},
            timeout=_REQUEST_TIMEOUT_SECONDS,
        ) as response:
            if not response.is_success:
                raise SslwmError(f"The authority answered HTTP {response.status_code}. Check its URL.")
            for chunk in response.iter_raw():
                token += chunk
                if len(token) > MAX_TOKEN_BYTES:
                    raise SslwmError(
                        f"The authority's reply is over {MAX_TOKEN_BYTES:,} bytes, "
                        "too large for a timestamp. Check its URL."
                    )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SslwmError(f"Cannot reach the authority ({describe_error(error)}). Check its URL.") from None
    return token


def _parse_token(token: bytes, message: bytes, name: str, remedy: str) -> _ParsedToken:
    """Parse `token`, and check its status and that it is for `message`."""
    with _require_extra():
        from asn1crypto import core, tsp

    try:
        # Parsed first and alone: asn1crypto's TimeStampResp cannot represent a rejection, which has no token.
        status_info = tsp.PKIStatusInfo.load(core.Sequence.load(token, strict=True).contents)
        if (status := status_info["status"].native) not in _GRANTED_STATUSES:
            raise ValueError(f"the request was not granted: its status is {status}")
        signed_data = tsp.TimeStampResp.load(token)["time_stamp_token"]["content"]
        if not signed_data["certificates"]:
            raise ValueError("it lacks the authority's certificate")
        token_info = signed_data["encap_content_info"]["content"].parsed
        algorithm = token_info["message_imprint"]["hash_algorithm"]["algorithm"].native
        digest = token_info["message_imprint"]["hashed_message"].native
        time = token_info["gen_time"].native
        if time.tzinfo is None:
            raise ValueError("its time has no time zone")
        parsed = _ParsedToken(
            signed_data, time.astimezone(UTC).replace(microsecond=0), token_info["nonce"].native
        )
    # asn1crypto raises ValueError, TypeError, KeyError and others on malformed input.
    except Exception as error:
        raise SslwmError(f"{name} is not a usable timestamp ({describe_error(error)}). {remedy}") from None
    if (algorithm, digest) != (_IMPRINT_ALGORITHM, hashlib.new(_IMPRINT_ALGORITHM, message).digest()):
        raise SslwmError(f"{name} is a timestamp of something other than this key's commitment. {remedy}")
    return parsed


@contextmanager
def _require_extra() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise MissingExtraError("A timestamp", "timestamps") from None
