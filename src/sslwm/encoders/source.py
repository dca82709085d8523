"""A model on disk, with the loader that its users open it with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sslwm.encoders.model_files import ModelFiles
from sslwm.encoders.protocol import Encoder
from sslwm.errors import SslwmError, describe_error
from sslwm.files import hash_file

type Loader = Callable[[Path], Encoder]


@dataclass(frozen=True)
class ModelSource:
    """`name` identifies the model in messages and in the ledger. For a Hub model it ends in "@REVISION"."""

    name: str
    directory: Path
    files: ModelFiles
    loader: Loader

    def load(self, directory: Path | None = None) -> Encoder:
        """Load the model, or the copy of it in `directory`, in float32 on the CPU."""
        with translate_loading_errors(self.name):
            return self.loader(directory or self.directory)

    def compute_file_digests(self) -> dict[str, str]:
        """Map the relative path of each file that the loaders use to its SHA-256, in hexadecimal."""
        return {path.as_posix(): hash_file(self.directory / path).hex() for path in self.files.loader_files}


@contextmanager
def translate_loading_errors(model_name: str) -> Iterator[None]:
    """Convert a library's exception to an SslwmError that names the model."""
    try:
        yield
    except SslwmError, MemoryError:
        raise
    except Exception as error:
        raise SslwmError(
            f"Cannot load the model {model_name} ({describe_error(error)}). "
            "Check that it loads with its own library, and that its files are complete."
        ) from error
