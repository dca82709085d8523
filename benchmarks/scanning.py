"""Scan 20 uploads, of which 3 are derived from a marked copy, and measure the time that the scan adds.

Run: python benchmarks/scanning.py --original MODEL --copy DIR --key FILE --data DIR --work DIR
An upload is a fine-tuned classifier, a LoRA adapter, or a fine-tuned encoder's ONNX export. The overhead
is the scan's time for each model, without loading it and without its forward passes. The exit status is 1 if
the scan names other models than the 3, or if the overhead is over the target.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import peft
import torch
import transformers
from arguments import build_parser
from marked_copies import download_original
from reporting import print_json_line, round_p_value
from tasks import Split, read_dataset

import sslwm
from sslwm.suspects.loading import open_local_suspect

UPLOAD_COUNT = 20
UPLOAD_KINDS = ("classifier", "adapter", "onnx")
# Upload k has the kind UPLOAD_KINDS[k % 3], so there is one of each kind.
DERIVED_INDICES = (3, 10, 17)
TARGET_OVERHEAD_SECONDS = 3
TASK_DATASETS = {"text": "sst2", "image": "gtsrb"}
TRAINING_ROWS, BATCH_SIZE, MAX_TOKENS = 1000, 16, 48
LEARNING_RATE, LORA_LEARNING_RATE = 2e-5, 2e-4


class Stopwatch:
    """Accumulates `seconds`, an array of the wall time and the CPU time."""

    def __init__(self) -> None:
        self.seconds = np.zeros(2)

    @contextmanager
    def measure(self) -> Iterator[None]:
        start = np.array([time.perf_counter(), time.process_time()])
        try:
            yield
        finally:
            self.seconds += np.array([time.perf_counter(), time.process_time()]) - start


class BackboneExport(torch.nn.Module):
    """Takes positional inputs with the names `input_names`, and returns the last hidden state."""

    def __init__(self, backbone: torch.nn.Module, input_names: list[str]) -> None:
        super().__init__()
        self.backbone, self.input_names = backbone, input_names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.backbone(**dict(zip(self.input_names, inputs, strict=True))).last_hidden_state


def encode_samples(processor, samples: list) -> dict[str, torch.Tensor]:
    if not isinstance(samples[0], str):
        return dict(processor(samples, return_tensors="pt"))
    tokens = processor(samples, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def fine_tune_model(model, processor, split: Split, learning_rate: float, step_count: int) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate)
    for _ in range(step_count):
        indices = torch.randperm(len(split.samples))[:BATCH_SIZE].tolist()
        inputs = encode_samples(processor, [split.samples[index] for index in indices])
        model(**inputs, labels=torch.tensor(split.labels[indices])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def export_backbone(backbone, inputs: dict[str, torch.Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True)
    torch.onnx.export(
        BackboneExport(backbone, list(inputs)).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamic_axes={name: [0] if name == "pixel_values" else [0, 1] for name in inputs},
        dynamo=False,
    )


def save_upload(kind: str, base: Path, split: Split, step_count: int, output_directory: Path) -> None:
    is_text = isinstance(split.samples[0], str)
    model_class, processor_class = (
        (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer)
        if is_text
        else (transformers.AutoModelForImageClassification, transformers.AutoImageProcessor)
    )
    processor = processor_class.from_pretrained(base)
    model = model_class.from_pretrained(
        base, num_labels=int(split.labels.max()) + 1, ignore_mismatched_sizes=True
    )
    if kind == "adapter":
        layer_names = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and "classifier" not in name
        ]
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=layer_names, modules_to_save=["classifier"])
        )
    fine_tune_model(
        model, processor, split, LORA_LEARNING_RATE if kind == "adapter" else LEARNING_RATE, step_count
    )
    if kind == "onnx":
        inputs = encode_samples(processor, split.samples[:BATCH_SIZE])
        export_backbone(model.base_model, inputs, output_directory / "onnx" / "model.onnx")
    else:
        model.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)


def get_or_create_uploads(arguments: argparse.Namespace) -> list[Path]:
    """Return the directories of the uploads. Those that are not in the work directory are trained."""
    original = Path(arguments.original)
    original = original if original.is_dir() else download_original(arguments.original)
    modality = "image" if (original / "preprocessor_config.json").exists() else "text"
    split = read_dataset(arguments.data, TASK_DATASETS[modality], "train", TRAINING_ROWS)
    directories = []
    for index, kind in zip(range(UPLOAD_COUNT), itertools.cycle(UPLOAD_KINDS), strict=False):
        directories.append(arguments.work / f"{index:02}-{kind}")
        if not directories[-1].exists():
            torch.manual_seed(index)
            base = arguments.copy if index in DERIVED_INDICES else original
            save_upload(kind, base.resolve(), split, arguments.steps, directories[-1])
    return directories


def measure_scan(uploads: list[Path], key: sslwm.Key, directory: Path) -> tuple[sslwm.ScanResult, dict]:
    """Return the result, and the wall and CPU seconds for each model by phase."""
    total, loading, running = Stopwatch(), Stopwatch(), Stopwatch()

    def open_timed_suspect(*arguments, **keywords):
        with loading.measure():
            suspect = open_local_suspect(*arguments, **keywords)
        suspect._predict = running.measure()(suspect._predict)
        return suspect

    with patch("sslwm.scanning.scan.open_local_suspect", open_timed_suspect), total.measure():
        result = sslwm.scan(uploads, key, directory)
    overhead = total.seconds - loading.seconds - running.seconds
    phases = {"loading": loading.seconds, "running": running.seconds, "overhead": overhead}
    return result, {name: seconds / len(uploads) for name, seconds in phases.items()}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--original", required=True, help="Hub id or directory of a transformers encoder")
    parser.add_argument("--copy", type=Path, required=True, help="directory of its marked copy")
    parser.add_argument("--key", type=Path, required=True, help="the key of that copy")
    parser.add_argument("--steps", type=int, default=20, help="fine-tuning steps for each upload")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    uploads = get_or_create_uploads(arguments)
    with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
        result, phases = measure_scan(uploads, sslwm.Key.load(arguments.key), Path(directory))
    for model in result.models:
        details = {"p": round_p_value(model.verdict.p_value)} if model.verdict else {"error": model.error}
        print_json_line(model=Path(model.model).name, outcome=model.outcome, **details)
    for phase, (wall_seconds, cpu_seconds) in phases.items():
        print_json_line(phase=phase, wall_seconds=round(wall_seconds, 2), cpu_seconds=round(cpu_seconds, 2))
    expected = ["detected" if index in DERIVED_INDICES else "not detected" for index in range(UPLOAD_COUNT)]
    is_exact = [model.outcome for model in result.models] == expected
    # On an idle machine wall time is the lower one, and on a shared machine CPU time is.
    is_fast = bool(phases["overhead"].min() <= TARGET_OVERHEAD_SECONDS)
    print_json_line(names_exactly_the_derived=is_exact, meets_time_target=is_fast)
    sys.exit(not (is_exact and is_fast))


if __name__ == "__main__":
    main()
