"""A real timestamp authority: `openssl ts` with a temporary certificate chain."""

import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from asn1crypto import cms, parser, tsp
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on PATH")

TIME_STAMPING = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.TIME_STAMPING])
_SEQUENCE_TAG = 16
_CONFIG = """
[tsa]
default_tsa = signer
[signer]
serial = serial
signer_cert = leaf.pem
signer_key = leaf.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha512
clock_precision_digits = 6
"""


class Authority:
    """`root` is the path of the root certificate. Certificates are valid for 30 days from `valid_from`."""

    def __init__(self, directory, *, use_rsa=False, intermediate_count=0, valid_from=None):
        directory.mkdir()
        self._directory, self.root = directory, directory / "root.pem"
        self._use_rsa = use_rsa
        self._valid_from = valid_from or datetime.now(UTC) - timedelta(days=1)
        self._issued = {}
        (directory / "openssl.cnf").write_text(_CONFIG)
        issuer, intermediates = "root", [f"intermediate-{index}" for index in range(intermediate_count)]
        for name in ("root", *intermediates):
            self.issue_certificate(name, issuer, x509.BasicConstraints(ca=True, path_length=None))
            issuer = name
        self.issue_certificate("leaf", issuer, TIME_STAMPING)
        chain = b"".join((directory / f"{name}.pem").read_bytes() for name in intermediates)
        (directory / "chain.pem").write_bytes(chain)
        self._chain_option = "-chain chain.pem" if chain else ""

    def issue_certificate(self, name, issuer, extension, critical=True):
        """Write NAME.pem and NAME.key."""
        key = (
            rsa.generate_private_key(65537, 2048)
            if self._use_rsa
            else ec.generate_private_key(ec.SECP256R1())
        )
        self._issued[name] = key
        certificate = (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string(f"CN={issuer}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(self._valid_from)
            .not_valid_after(self._valid_from + timedelta(days=30))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(extension, critical)
            .sign(self._issued[issuer], hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        (self._directory / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
        (self._directory / f"{name}.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )

    def reply(self, request):
        (self._directory / "request").write_bytes(request)
        return self._run_openssl(f"ts -reply -config openssl.cnf -queryfile request {self._chain_option}")

    def create_token(self, message):
        (self._directory / "message").write_bytes(message)
        return self.reply(self._run_openssl("ts -query -data message -sha512 -cert"))

    def resign_token(self, token, options="", *, signer="leaf", time=None):
        """Sign the token's TSTInfo again with `openssl cms`, which has more options than `openssl ts`."""
        token_info = get_signed_data(token)["encap_content_info"]["content"].parsed
        if time:
            token_info["gen_time"] = time
        (self._directory / "info").write_bytes(token_info.dump())
        content = self._run_openssl(
            "cms -sign -binary -nodetach -cades -nosmimecap -econtent_type id-smime-ct-TSTInfo -in info "
            f"-outform DER -signer {signer}.pem -inkey {signer}.key {options}"
        )
        return encode_response("granted", content)

    def verifies_with_openssl(self, token, message):
        (self._directory / "message").write_bytes(message)
        (self._directory / "token").write_bytes(token)
        try:
            self._run_openssl("ts -verify -data message -in token -CAfile root.pem")
        except subprocess.CalledProcessError:
            return False
        return True

    def _run_openssl(self, arguments):
        command = ["openssl", *arguments.split()]
        return subprocess.run(command, cwd=self._directory, capture_output=True, check=True).stdout


def get_signed_data(token) -> cms.SignedData:
    return tsp.TimeStampResp.load(token)["time_stamp_token"]["content"]


def encode_response(status, content):
    """Return a TimeStampResp around the encoded ContentInfo `content`, which is not re-encoded."""
    return parser.emit(0, 1, _SEQUENCE_TAG, tsp.PKIStatusInfo({"status": status}).dump() + content)


def replace_status(token, status):
    return encode_response(status, tsp.TimeStampResp.load(token)["time_stamp_token"].dump())


def reverse_certificate_order(token):
    """Return `token` with its certificates in descending order, where DER requires ascending order."""
    certificates = [certificate.dump() for certificate in get_signed_data(token)["certificates"]]
    assert len(certificates) > 1 and b"".join(certificates) in token
    return token.replace(b"".join(certificates), b"".join(sorted(certificates, reverse=True)))
