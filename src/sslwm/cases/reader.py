"""Reading an untrusted case from a directory or a zip, within size limits. A zip is never extracted."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import AliasPath, BaseModel, Field, StrictInt, ValidationError

from sslwm.cases.schema import (
    DIGEST_PLACEHOLDER,
    IMAGES_DIRECTORY,
    MANIFEST_FILE,
    REPORT_FILE,
    SETTINGS_FILE,
    CaseIntegrityError,
    CaseManifest,
    CaseSettings,
)
from sslwm.constants import LINEUP_VERSION, MIN_LINEUP_VERSION
from sslwm.errors import SslwmError, describe_error
from sslwm.files import hash_bytes, reject_later_version

MAX_CASE_BYTES = 2**33
MAX_ZIP_DIRECTORY_BYTES = 2**21
MAX_JSON_STRUCTURE_BYTES = 2**21
_MAX_JSON_STRINGS = 2**20
_MAX_FILE_BYTES = 2**23
_MAX_RECORD_BYTES = 2**20
_MAX_FIELD_PATH_LENGTH = 100
_CHUNK_BYTES = 2**16
_ZIP_ENCRYPTED_FLAG = 1
# The closing quote is optional, or an unclosed string would be scanned again from each quote in it.
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


class _LineupHeader(BaseModel):
    """The part of `case.json` that every version of sslwm has written."""

    lineup_version: StrictInt = Field(validation_alias=AliasPath("choices", "lineup_version"))


@dataclass(frozen=True)
class CaseReader:
    """`sizes` maps each file's name to its size in bytes."""

    path: Path
    sizes: dict[str, int]
    _open_member: Callable[[str], IO[bytes]]

    def __post_init__(self) -> None:
        if SETTINGS_FILE not in self.sizes:
            raise SslwmError(f"{self.path} has no {SETTINGS_FILE}, so it is not a case. Check the path.")
        if sum(self.sizes.values()) > MAX_CASE_BYTES:
            raise SslwmError(f"{self.path} holds over {MAX_CASE_BYTES:,} bytes, too much for a case.")

    def open_file(self, name: str) -> IO[bytes]:
        if name not in self.sizes:
            raise CaseIntegrityError(f"{name} is missing")
        return self._open_member(name)

    def read_file(self, name: str, max_bytes: int = _MAX_FILE_BYTES) -> bytes:
        with self.open_file(name) as file:
            if self.sizes[name] > max_bytes:
                raise CaseIntegrityError(f"{name} is over the limit of {max_bytes:,} bytes")
            return b"".join(iter(lambda: file.read(_CHUNK_BYTES), b""))

    def read_settings(self) -> CaseSettings:
        """Parse `case.json`. An unsupported line-up version is reported as such, and not as damage."""
        with suppress(ValidationError):
            content = self.read_file(SETTINGS_FILE, _MAX_RECORD_BYTES)
            version = _LineupHeader.model_validate_json(content).lineup_version
            if not MIN_LINEUP_VERSION <= version <= LINEUP_VERSION:
                remedy = (
                    "Upgrade sslwm"
                    if version > LINEUP_VERSION
                    else "Use the preview that wrote it (0.2.0 or earlier)"
                )
                raise SslwmError(
                    f"{self.path} has line-up version {version}, and this release implements versions "
                    f"{MIN_LINEUP_VERSION} to {LINEUP_VERSION}, so the case was not checked. {remedy}."
                )
        return self._parse_record(SETTINGS_FILE, CaseSettings)

    def read_manifest(self) -> CaseManifest:
        self.ensure_finished()
        return self._parse_record(MANIFEST_FILE, CaseManifest)

    def read_report(self, manifest: CaseManifest) -> bytes:
        """Return the report as it was hashed, with the placeholder for the case digest."""
        report = self.read_file(REPORT_FILE)
        hashed_report = report.replace(self.compute_case_digest().encode(), DIGEST_PLACEHOLDER)
        if DIGEST_PLACEHOLDER in report or hash_bytes(hashed_report) != manifest.report:
            raise CaseIntegrityError(f"{REPORT_FILE} and {MANIFEST_FILE} do not belong together")
        return hashed_report

    def compute_case_digest(self) -> str:
        return hash_bytes(self.read_file(MANIFEST_FILE))

    def ensure_finished(self) -> None:
        if MANIFEST_FILE not in self.sizes:
            raise SslwmError(
                f"{self.path} has no {MANIFEST_FILE}: it is unfinished or altered. "
                "Finish it by repeating its `sslwm verify` command."
            )

    def _parse_record[Record: BaseModel](self, name: str, schema: type[Record]) -> Record:
        try:
            return schema.model_validate_json(self.read_file(name, _MAX_RECORD_BYTES))
        except ValidationError as error:
            reject_later_version(error, self.path)
            first = error.errors(include_input=False)[0]
        field = ".".join(map(str, first["loc"]))[:_MAX_FIELD_PATH_LENGTH]
        raise CaseIntegrityError(f"{name} cannot be read ({field and field + ': '}{first['msg']})")


def check_json_size(content: bytes) -> bytes:
    """Return `content`, or raise ValueError if too much is outside strings: parsed, that grows 150x."""
    if len(content) > MAX_JSON_STRUCTURE_BYTES:
        outside_strings = _JSON_STRING.sub(b"", content, count=_MAX_JSON_STRINGS)
        if len(outside_strings) > MAX_JSON_STRUCTURE_BYTES:
            raise ValueError("too many values")
    return content


def open_case_directory(path: Path) -> CaseReader:
    # A symlink could point outside the case, such as to the key, so it counts as missing.
    images = path / IMAGES_DIRECTORY
    directories = [path] if images.is_symlink() else [path, images]
    sizes = {
        file.relative_to(path).as_posix(): file.stat().st_size
        for directory in directories
        for file in directory.glob("[!.]*")
        if file.is_file() and not file.is_symlink()
    }
    return CaseReader(path, sizes, lambda name: (path / name).open("rb"))


class _SizeLimitedFile(io.FileIO):
    """zipfile loads the central directory with one read, and then needs ten times that memory."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_ZIP_DIRECTORY_BYTES:
            raise zipfile.BadZipFile(
                f"its list of files is over the limit of {MAX_ZIP_DIRECTORY_BYTES:,} bytes"
            )
        return super().read(size)


@contextmanager
def open_case(path: Path) -> Iterator[CaseReader]:
    if path.is_dir():
        yield open_case_directory(path)
        return
    if not path.is_file():
        raise SslwmError(f"There is no case at {path}. Give its directory, or a file from `sslwm export`.")
    try:
        with _SizeLimitedFile(path) as file, zipfile.ZipFile(file) as archive:
            members = _list_members(archive)
            sizes = {name: member.file_size for name, member in members.items()}
            yield CaseReader(path, sizes, lambda name: archive.open(members[name]))
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise SslwmError(
            f"{path} is damaged or is not an exported case ({describe_error(error)}). Get an intact copy."
        ) from None


def _list_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return the files that are not hidden, by path relative to the directory that holds `case.json`."""
    members, names = archive.infolist(), archive.namelist()
    # Other methods decompress without a bound, and tools disagree about duplicate names.
    if len(set(names)) < len(names) or any(
        member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        or member.flag_bits & _ZIP_ENCRYPTED_FLAG
        for member in members
    ):
        raise zipfile.BadZipFile("it has repeated names, a password or unusual compression")
    roots = [name.removesuffix(SETTINGS_FILE) for name in names if f"/{name}".endswith(f"/{SETTINGS_FILE}")]
    root = min(roots, key=len, default="")
    return {
        name.removeprefix(root) if name.startswith(root) else f"../{name}": member
        for name, member in zip(names, members, strict=True)
        if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
    }
