"""`sslwm.fidelity`: validate the arguments, open the data, and run the comparison."""

from typing import Any

from sslwm.comparison.config import DEFAULT_BATCH_SIZE, DEFAULT_WORST_COUNT, ComparisonConfig, ModelReference
from sslwm.comparison.results import FidelityResult
from sslwm.errors import SslwmError
from sslwm.samples.source import Samples, SampleSources, open_sources


def fidelity(
    original: ModelReference,
    copy: ModelReference,
    data: SampleSources,
    *,
    limit: int | None = None,
    seed: int = 0,
    worst: int = DEFAULT_WORST_COUNT,
    column: str | None = None,
    pair_column: str | None = None,
    encoding: str | None = None,
    architecture: str | None = None,
    prefix: str | None = None,
    preprocess: Any = None,
    trust_remote_code: bool = False,
    batch_size: int = DEFAULT_BATCH_SIZE,
    progress: bool = True,
) -> FidelityResult:
    """Measure how closely a copy's outputs match the original's on every input of a corpus, in float32.

    Args:
        original: A Hub id, a directory, a checkpoint file or a module in memory. It is not modified.
        copy: The same, for the model to compare with it.
        data: A path, a list of samples, or a list of either.
        limit: Compare a random sample of this many rows, not all of them.
        seed: Selects that sample, the retrieval subset, the masked words and the synthetic queries.
        worst: How many of the worst inputs to name for each output.
        column: The table column that holds the inputs.
        pair_column: The column of second texts, for a sentence-pair task.
        encoding: The encoding of text files, if it is not UTF-8.
        architecture: The timm architecture of a checkpoint file.
        prefix: The state-dict prefix of the network to use, in a checkpoint with several.
        preprocess: For a module: its tokenizer, its processor, or a function from a PIL image to a tensor.
        trust_remote_code: Run the Python code that comes with the models.
        batch_size: The largest number of inputs in one forward pass. Lower it if memory runs out.
        progress: Show progress on stderr.

    Raises:
        SslwmError: If an argument is invalid, the data has no readable input, or the models differ in their
            modality or in the names or widths of their outputs.
    """
    for parameter, value, minimum in (
        ("limit", limit, 1),
        ("worst", worst, 0),
        ("batch_size", batch_size, 1),
    ):
        if value is not None and value < minimum:
            option = f"--{parameter.replace('_', '-')}"
            raise SslwmError(f"{parameter} ({option}) must be at least {minimum}, not {value}.")
    config = ComparisonConfig(limit, str(seed).encode(), worst, batch_size, progress)
    corpus = Samples.concatenate(
        open_sources(data, column=column, pair_column=pair_column, encoding=encoding)
    )

    # Imported after the data is opened, because importing torch takes seconds.
    from sslwm.comparison.runner import compare_models
    from sslwm.encoders.loading import ModelOptions

    options = ModelOptions(architecture, prefix, preprocess, trust_remote_code)
    return compare_models(original, copy, options, corpus, config)
