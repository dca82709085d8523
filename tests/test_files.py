import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Barrier
from typing import Literal

import pytest
from pydantic import BaseModel

from sslwm.errors import SslwmError
from sslwm.files import ensure_absent, read_record, write_atomically
from tests.keys.helpers import disable_hard_links


@pytest.fixture(params=[None, errno.EPERM, errno.ENOTSUP], ids=["hard links", "EPERM", "ENOTSUP"])
def directory(request, tmp_path, monkeypatch):
    """A directory on a file system with or without hard links."""
    if request.param:
        disable_hard_links(monkeypatch, request.param)
    return tmp_path


def test_a_file_is_replaced_only_with_overwrite(directory):
    path = directory / "file"
    write_atomically(path, b"old", overwrite=False)
    write_atomically(path, b"new")
    with pytest.raises(FileExistsError):
        write_atomically(path, b"newer", overwrite=False)
    assert (path.read_bytes(), list(directory.iterdir())) == (b"new", [path])


def test_a_broken_symbolic_link_is_not_overwritten(directory):
    path = directory / "link"
    path.symlink_to(directory / "missing")
    with pytest.raises(FileExistsError):
        write_atomically(path, b"new", overwrite=False)
    with pytest.raises(SslwmError, match="already exists"):
        ensure_absent(path)
    assert path.is_symlink() and not path.exists()


def test_exactly_one_concurrent_writer_succeeds(directory):
    writer_count = 4
    barrier = Barrier(writer_count)

    def try_write(path, content):
        barrier.wait()
        with suppress(FileExistsError):
            write_atomically(path, content, overwrite=False)
            return content
        return None

    with ThreadPoolExecutor(writer_count) as executor:
        for path in (directory / str(index) for index in range(10)):
            contents = executor.map(try_write, [path] * writer_count, [b"a", b"b", b"c", b"d"])
            assert [content for content in contents if content] == [path.read_bytes()]


def test_a_failed_rename_without_hard_links_leaves_no_file_and_can_be_retried(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = tmp_path / "file"
    disable_hard_links(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupt)
        write_atomically(path, b"first", overwrite=False)
    assert not path.exists()
    write_atomically(path, b"second", overwrite=False)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"second", [path])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_content_and_no_temporary_file(tmp_path, monkeypatch, error):
    def raise_error(descriptor):
        raise error

    path = tmp_path / "file"
    write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", raise_error)
    with pytest.raises(type(error)):
        write_atomically(path, b"new")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


class ExampleRecord(BaseModel):
    format: Literal["example"]
    version: Literal[2, 3]
    value: int


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"format": "example", "version": 4}', "version 4, and this release reads version 2 or 3. Upgrade"),
        ('{"format": "example", "version": 1}', "version 1, .* Open it with the earlier release"),
        ('{"format": "example", "version": 2, "old_value": 1}', "from a release that stored other fields"),
        ('{"format": "example", "version": 0, "value": 1}', "is damaged or is not a record"),
        ('{"format": "other", "version": 2, "value": 1}', "is damaged or is not a record"),
        ('{"format": "example", "version": 2, "val', "is damaged or is not a record"),
    ],
)
def test_the_error_distinguishes_other_releases_from_damage(tmp_path, content, expected):
    (tmp_path / "record").write_text(content)
    with pytest.raises(SslwmError, match=expected):
        read_record(tmp_path / "record", ExampleRecord, description="record", remedy="", max_bytes=100)
