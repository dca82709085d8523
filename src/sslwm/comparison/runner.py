"""Stream a corpus through two models, and collect the statistics of their outputs."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch

from sslwm.comparison.batching import generate_batches
from sslwm.comparison.config import DEFAULT_BATCH_SIZE, DEFAULT_WORST_COUNT, ComparisonConfig, ModelReference
from sslwm.comparison.results import EmbeddingFidelity, FidelityResult, HeadFidelity
from sslwm.comparison.retrieval import RetrievalSubset
from sslwm.comparison.statistics import EmbeddingStatistics, HeadStatistics
from sslwm.constants import Modality, Sample, TextPair
from sslwm.encoders.heads import load_with_head
from sslwm.encoders.loading import ModelOptions, open_model
from sslwm.encoders.protocol import BatchOutputs, Encoder, TextEncoder
from sslwm.errors import SslwmError, describe_error
from sslwm.prng import derive_bytes
from sslwm.samples.source import NamedSample, Samples
from sslwm.suspects.inputs import hash_input
from sslwm.training.progress import Progress
from sslwm.training.runtime import is_out_of_memory


@dataclass(frozen=True)
class ComparedModel:
    """An encoder, and its name in error messages."""

    name: str
    encoder: Encoder


@dataclass(frozen=True)
class OutputFidelity:
    """The results for each pooled output and for each output of a head, by name."""

    embeddings: dict[str, EmbeddingFidelity]
    heads: dict[str, HeadFidelity]


def compare_encoders(
    original: Encoder, copy: Encoder, samples: Sequence[Sample], batch_size: int = DEFAULT_BATCH_SIZE
) -> OutputFidelity:
    """Compare every output of two loaded encoders in float32. Inputs are named "item INDEX" in the result."""
    config = ComparisonConfig(None, b"0", DEFAULT_WORST_COUNT, batch_size, show_progress=False)
    comparison = _Comparison(ComparedModel("original", original), ComparedModel("copy", copy), config)
    inputs = (NamedSample(f"item {index}", sample) for index, sample in enumerate(samples))
    with _use_float32_inference(original.device):
        for batch in generate_batches(inputs, original, batch_size):
            comparison.add_batch(batch)
    return comparison.summarize()


def compare_models(
    original: ModelReference,
    copy: ModelReference,
    options: ModelOptions,
    corpus: Samples,
    config: ComparisonConfig,
) -> FidelityResult:
    """Load both models, and compare their outputs on the rows of `corpus` that `config` selects."""
    progress = Progress(config.show_progress)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scan = corpus.scan(config.max_rows, config.seed)
    first_input = next(scan.samples)
    options = replace(options, modality=corpus.modality)
    inputs, expected_count = chain([first_input], scan.samples), scan.selected_row_count
    with tempfile.TemporaryDirectory() as original_directory, tempfile.TemporaryDirectory() as copy_directory:
        progress.log_message("Loading the models")
        sources = [
            open_model(original, options, Path(original_directory)),
            open_model(copy, options, Path(copy_directory)),
        ]
        original_model, copy_model = (
            ComparedModel(source.name, load_with_head(source, options.trust_remote_code).encoder.to(device))
            for source in sources
        )
        _validate_modalities(original_model, copy_model, corpus.modality)
        encoder = original_model.encoder
        if isinstance(encoder, TextEncoder) and encoder.outputs_sentence_embeddings:
            inputs = chain.from_iterable(map(_split_pair, inputs))
            expected_count *= len(_split_pair(first_input))
        comparison = _Comparison(original_model, copy_model, config)
        batches = generate_batches(inputs, encoder, config.batch_size)
        compared_inputs = chain.from_iterable(map(comparison.add_batch, batches))
        with _use_float32_inference(device):
            tracked = progress.track(compared_inputs, "Comparing", total=expected_count, unit="inputs")
            input_count = sum(1 for _ in tracked)
    fidelity = comparison.summarize()
    return FidelityResult(
        original_name=original_model.name,
        copy_name=copy_model.name,
        modality=corpus.modality,
        max_tokens=encoder.max_tokens if isinstance(encoder, TextEncoder) else None,
        total_row_count=scan.total_row_count,
        selected_row_count=scan.selected_row_count,
        input_count=input_count,
        retrieval_subset_size=len(comparison.retrieval_subset),
        unreadable_count=scan.skip_log.count,
        unreadable=scan.skip_log.causes,
        embeddings=fidelity.embeddings,
        heads=fidelity.heads,
    )


class _Comparison:
    """Two models, and the statistics of each of their outputs over the batches so far."""

    def __init__(self, original: ComparedModel, copy: ComparedModel, config: ComparisonConfig) -> None:
        self._original, self._copy, self._config = original, copy, config
        self.embeddings: dict[str, EmbeddingStatistics] = defaultdict(
            lambda: EmbeddingStatistics(config.worst_count)
        )
        self.heads: dict[str, HeadStatistics] = defaultdict(lambda: HeadStatistics(config.worst_count))
        self.retrieval_subset = RetrievalSubset()

    def add_batch(self, inputs: Sequence[NamedSample]) -> Sequence[NamedSample]:
        """Run both models on `inputs`, update the statistics, and return `inputs`."""
        hashes = [int.from_bytes(derive_bytes(self._config.seed, hash_input(sample))) for _, sample in inputs]
        original, copy = (self._run_model(model, inputs, hashes) for model in (self._original, self._copy))
        if _get_output_widths(original) != _get_output_widths(copy):
            raise SslwmError(
                f"The models have different outputs: {self._original.name} has {_format_widths(original)}, "
                f"and {self._copy.name} has {_format_widths(copy)}. Give a model and a complete copy of it."
            )
        for name, vectors in original.embeddings.items():
            self.embeddings[name].add_batch(inputs, vectors, copy.embeddings[name])
        for name, logits in original.heads.items():
            self.heads[name].add_batch(inputs, logits, copy.heads[name])
        self.retrieval_subset.add_batch(hashes, original.embeddings, copy.embeddings)
        return inputs

    def summarize(self) -> OutputFidelity:
        return OutputFidelity(
            embeddings={
                name: statistics.summarize(self.retrieval_subset.compute_overlap(name))
                for name, statistics in self.embeddings.items()
            },
            heads={name: statistics.summarize() for name, statistics in self.heads.items()},
        )

    def _run_model(
        self, model: ComparedModel, inputs: Sequence[NamedSample], sample_hashes: Sequence[int]
    ) -> BatchOutputs:
        failure = f"The model {model.name} fails on the batch that holds {inputs[0].name!r}"
        try:
            outputs = model.encoder.compute_all_outputs([sample for _, sample in inputs], sample_hashes)
        except SslwmError as error:
            raise SslwmError(f"{failure}. {error}") from error
        except Exception as error:  # A model or its preprocessing can raise any exception type.
            if is_out_of_memory(error):
                raise SslwmError(
                    f"Out of memory on the {model.encoder.device.type} device. "
                    f"Lower batch_size (--batch-size), now {self._config.batch_size}."
                ) from None
            raise SslwmError(
                f"{failure} ({describe_error(error)}). Check that it runs with its own library; "
                "--batch-size 1 isolates the input."
            ) from error
        return BatchOutputs(
            {name: vectors.cpu() for name, vectors in outputs.embeddings.items()},
            {name: [logits.cpu() for logits in rows] for name, rows in outputs.heads.items()},
        )


def _validate_modalities(original: ComparedModel, copy: ComparedModel, data_modality: Modality) -> None:
    modality = original.encoder.modality
    if copy.encoder.modality != modality:
        raise SslwmError(
            f"The models have different modalities: {original.name} reads {modality}s, and {copy.name} reads "
            f"{copy.encoder.modality}s. Give a model and a copy of it."
        )
    if data_modality != modality:
        raise SslwmError(f"The models read {modality}s, but --data has {data_modality}s. Give {modality}s.")


def _get_output_widths(outputs: BatchOutputs) -> dict[str, int]:
    widths = {name: vectors.shape[1] for name, vectors in outputs.embeddings.items()}
    return widths | {name: logits[0].shape[1] for name, logits in outputs.heads.items()}


def _format_widths(outputs: BatchOutputs) -> str:
    return ", ".join(f"{name} of width {width}" for name, width in _get_output_widths(outputs).items())


def _split_pair(named_sample: NamedSample) -> list[NamedSample]:
    """Return the two texts of a pair, which a sentence encoder embeds separately, or else the sample."""
    name, sample = named_sample
    if not isinstance(sample, TextPair):
        return [named_sample]
    return [
        NamedSample(f"{name}, first text", sample.text),
        NamedSample(f"{name}, second text", sample.text_pair),
    ]


@contextmanager
def _use_float32_inference(device: torch.device) -> Iterator[None]:
    """Disable gradients, a caller's autocast, and the TensorFloat-32 that cuDNN uses by default."""
    with (
        torch.inference_mode(),
        torch.autocast(device.type, enabled=False),
        torch.backends.flags(fp32_precision="ieee"),
    ):
        yield
