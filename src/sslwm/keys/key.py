"""The key, its file, and every derivation from its secret."""

import hashlib
import secrets
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from sslwm.constants import LIVE_SIZE, POOL_SIZE, Modality, PoolName
from sslwm.errors import SslwmError
from sslwm.files import ensure_absent, open_atomic, read_record, serialize_record
from sslwm.keys.attribution import Attribution
from sslwm.keys.ledger import Ledger
from sslwm.keys.validation import validate_name
from sslwm.prng import HmacPrng, derive_bytes

SECRET_BYTES = 32
_MAX_FILE_BYTES = 2**14
_RESTORE_REMEDY = "Restore it from a backup."
# Part of the key format: changing one changes every derivation.
_SCRYPT_PARAMETERS = {"n": 2**14, "r": 8, "p": 1, "dklen": 32}
_TRAINING_SEED_BOUND = 2**62


class _KeyFile(BaseModel):
    format: Literal["sslwm-key"]
    version: Literal[1]
    owner: str
    secret: str = Field(pattern="^[0-9a-f]{64}$", repr=False)
    commitment: str


@dataclass(unsafe_hash=True)
class Key:
    """An owner's name and a random secret, from which all triggers and live sets are derived.

    `path` is the file that the key was loaded from or first saved to, or None.
    """

    owner: str
    secret: bytes = field(repr=False)
    path: Path | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if len(self.secret) != SECRET_BYTES:
            raise SslwmError(
                f"`secret` must have {SECRET_BYTES} bytes, not {len(self.secret)}. Use Key.generate."
            )

    @classmethod
    def generate(cls, owner: str) -> Self:
        """Return an unsaved key with a new random secret."""
        normalized_owner = unicodedata.normalize("NFC", validate_name(owner, "owner"))
        return cls(normalized_owner, secrets.token_bytes(SECRET_BYTES))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a key file and verify its checksum."""
        # Resolved, so that the ledger is found through a symlink and after a change of directory.
        key_path = Path(path).expanduser().resolve()
        if not key_path.exists():
            raise SslwmError(f"There is no key at {path}. Check the path, or make one with `sslwm keygen`.")
        stored = read_record(
            key_path, _KeyFile, description="key", remedy=_RESTORE_REMEDY, max_bytes=_MAX_FILE_BYTES
        )
        key = cls(stored.owner, bytes.fromhex(stored.secret), key_path)
        if key.commitment != stored.commitment:
            raise SslwmError(
                f"The key {path} is damaged: it does not match its own checksum. {_RESTORE_REMEDY}"
            )
        return key

    def save(self, path: str | PathLike[str]) -> None:
        """Write the key with mode 0600, and its ledger beside it. Nothing is ever overwritten.

        A key that already has a `path` keeps it, and the new file gets all records of its copies.
        """
        key_path = Path(path).expanduser().resolve()
        ledger = Ledger(key_path, self.commitment)
        ensure_absent(key_path)
        ensure_absent(ledger.path)
        # Fidelity reports do not identify their key, so another key's would count as this key's copies.
        if self.path is None and any(record.source == "report" for record in ledger.read_records()):
            raise SslwmError(
                f"{ledger.work_directory} holds fidelity reports of an earlier key. "
                "Move it away, or choose another path."
            )
        stored = _KeyFile(
            format="sslwm-key",
            version=1,
            owner=self.owner,
            secret=self.secret.hex(),
            commitment=self.commitment,
        )
        try:
            # The key file is renamed into place last, so that no failure leaves it without its ledger.
            with open_atomic(key_path, overwrite=False) as file:
                file.write(serialize_record(stored))
                file.flush()
                if self.path is None:
                    ledger.create()
                else:
                    self.ledger.replicate_to(ledger)
        except OSError as error:
            raise SslwmError(f"Cannot write the key {path}: {error.strerror}. Choose another path.") from None
        self.path = self.path or key_path

    @property
    def ledger(self) -> Ledger:
        if self.path is None:
            raise SslwmError(
                "This key was never saved, so its marks would be lost. Call key.save(path) first."
            )
        return Ledger(self.path, self.commitment)

    @property
    def commitment(self) -> str:
        """The SHA-256 hex digest of the secret and the owner, which is safe to publish."""
        return hashlib.sha256(b"sslwm-commitment-v1\0" + self.secret + self.owner.encode()).hexdigest()

    def get_attributions(self) -> dict[int, Attribution]:
        """Return the attribution of each recorded copy index. It is empty if the key was never saved."""
        return {} if self.path is None else self.ledger.get_attributions()

    def get_marked_modality(self) -> Modality | None:
        """Return the modality of the recorded copies, or None if there are none or both kinds."""
        copies = [] if self.path is None else self.ledger.list_copies()
        modalities = {copy.modality for copy in copies if copy.modality}
        return modalities.pop() if len(modalities) == 1 else None

    def derive_pool_seed(self, modality: Modality) -> bytes:
        """Return the 32-byte seed of both pools' triggers. It reveals nothing about any live set."""
        return derive_bytes(self._root_key, f"pools/{modality}")

    def derive_live_set(self, modality: Modality, index: int, pool: PoolName = "main") -> list[int]:
        """Return the LIVE_SIZE trigger indices in `pool` that copy `index` responds to, in slot order."""
        prng = HmacPrng(self._root_key, f"live/{modality}/{pool}/{index}")
        return prng.sample_indices(POOL_SIZE, LIVE_SIZE)

    def derive_training_seed(self, purpose: str) -> int:
        """Return a 62-bit seed for choices that verification never needs, such as targets and batches."""
        return HmacPrng(self._root_key, f"training/{purpose}").next_int(_TRAINING_SEED_BOUND)

    @cached_property
    def _root_key(self) -> bytes:
        return hashlib.scrypt(self.secret, salt=self.owner.encode(), **_SCRYPT_PARAMETERS)
