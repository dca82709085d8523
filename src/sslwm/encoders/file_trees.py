"""List and read a model's files in the same way, whether they are in a local directory or on the Hub."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from sslwm.errors import SslwmError, describe_error

# Every supported model has one of these small files. Downloading them resolves the repository's revision.
_ENTRY_POINT_FILES = ("config.json", "modules.json", "open_clip_config.json")


@dataclass(frozen=True)
class FileTree:
    """The files under `root`. All paths in arguments and results are relative to it."""

    root: Path

    def list_entries(self, directory: Path) -> set[Path]:
        """Return the files and subdirectories in `directory`, or nothing if it does not exist."""
        if not (self.root / directory).is_dir():
            return set()
        return {directory / entry.name for entry in (self.root / directory).iterdir()}

    def is_file(self, path: Path) -> bool:
        return (self.root / path).is_file()

    def find_files(self, pattern: str) -> set[Path]:
        """Return the files that match the glob `pattern`. Wildcards do not match hidden names."""
        matches = glob.iglob(pattern, root_dir=self.root, recursive=True)  # noqa: PTH207 (Path.glob would)
        return set(filter(self.is_file, map(Path, matches)))

    def download_files(self, paths: Iterable[Path]) -> None:
        """Ensure that `paths` exist under `root`. Local files already do."""

    def read_bytes(self, path: Path) -> bytes:
        self.download_files([path])
        return (self.root / path).read_bytes()


@dataclass(frozen=True)
class HubFileTree(FileTree):
    """One revision of a Hub repository. `root` is its snapshot in the cache, filled on demand."""

    repository: str
    paths: frozenset[Path]

    def list_entries(self, directory: Path) -> set[Path]:
        return {
            directory / path.relative_to(directory).parts[0]
            for path in self.paths
            if directory in path.parents
        }

    def is_file(self, path: Path) -> bool:
        return path in self.paths

    def find_files(self, pattern: str) -> set[Path]:
        expression = re.compile(glob.translate(pattern, recursive=True, seps="/"))
        return {path for path in self.paths if expression.match(path.as_posix())}

    def download_files(self, paths: Iterable[Path]) -> None:
        if patterns := [glob.escape(path.as_posix()) for path in paths if not (self.root / path).exists()]:
            with _translate_hub_errors(self.repository):
                snapshot_download(self.repository, revision=self.root.name, allow_patterns=patterns)


def open_hub_repository(repository: str, revision: str | None = None) -> FileTree:
    """List `revision` of `repository`, or its default branch, without downloading its weights."""
    with _translate_hub_errors(f"{repository}@{revision}" if revision else repository):
        snapshot = Path(
            snapshot_download(repository, revision=revision, allow_patterns=list(_ENTRY_POINT_FILES))
        )
        try:
            files = get_cached_repo_tree(repository, revision=snapshot.name)
        except CachedRepoTreeNotFoundError:
            # The Hub is unreachable, and another library cached the model without its listing.
            return FileTree(snapshot)
    return HubFileTree(snapshot, repository, frozenset(Path(file.path) for file in files))


@contextmanager
def _translate_hub_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SslwmError(
            f"{model_name!r} is neither a directory nor a Hub model that can be downloaded "
            f"({describe_error(error)}). Check the name, the network and the free disk space."
        ) from error
