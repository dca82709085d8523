"""Create model files, and write a copy of a model without training by changing one tensor directly."""

import json

import torch

from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.writer import create_model_writer

# The secret of the `saved_key` fixture.
SECRET = bytes(range(32))


def assert_close(actual, expected):
    """Compare outputs up to the rounding that padding and batch size cause."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def load_encoder(directory, **options):
    return open_model(directory, ModelOptions(**options)).load()


def write_copy(model, output_directory, temporary_directory=None, **options):
    """Write `model` with 1 added to its last matrix, check that it reloads, and return what was excluded."""
    source = open_model(model, ModelOptions(**options), temporary_directory)
    encoder = source.load()
    writer = create_model_writer(source, encoder, SECRET)
    state_dict = encoder.state_dict()
    name = [name for name, tensor in state_dict.items() if tensor.ndim > 1 and writer.can_replace(name)][-1]
    output_directory.mkdir()
    result = writer.write({name: state_dict[name] + 1}, output_directory)
    reloaded = source.load(output_directory).state_dict()
    torch.testing.assert_close(reloaded[name], state_dict[name] + 1, atol=0.01, rtol=0)
    return set(result.excluded)


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def write_files(directory, contents):
    """Create a file for each relative path in `contents`, whose values are text or bytes."""
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
