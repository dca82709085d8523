"""Measure the time and peak memory of the commands and public functions that do not train.

    python benchmarks/commands.py [--rows 10000] [--repeats 3] [--demo]
    python benchmarks/commands.py --fidelity CORPUS [CORPUS ...] [--repeats 3]

A large source has 10 times the rows, and the large ledger has the maximum number of copies. A command is
timed as a whole process, and a function after its imports. Times are CPU seconds, and the minimum over the
repeats. The suspect has no latency.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from reporting import print_table_header, print_table_row
from synthetic_sources import SOURCE_WRITERS

import sslwm
from sslwm.constants import MAX_COPIES
from sslwm.keys.records import Copy
from sslwm.samples.source import open_samples

SUSPECT_MODULE = """
from itertools import cycle, islice
LABELS = cycle("abcdefg")
def predict(inputs):
    return list(islice(LABELS, len(inputs)))
def predict_deterministic(texts):
    return [len(text) % 2 for text in texts]
"""
# A child process inherits its parent's peak memory, so it is started from this minimal parent.
LAUNCHER_SCRIPT = """
import json, resource, subprocess, sys
child = subprocess.run(sys.argv[1:], capture_output=True, text=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
cost = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
print(json.dumps([child.returncode, *cost, child.stdout, child.stderr]))
"""
SHADOW_SAMPLING_SCRIPT = """
import sys, time
from sslwm.embedding.shadow_data import open_shadow_data, sample_shadow_data
start_time = time.process_time()
sample_shadow_data(open_shadow_data(sys.argv[1], None, None), b"seed")
print(time.process_time() - start_time)
"""
VERIFY_COMMAND = "verify suspect:predict --key small.key --samples"
EXIT_CODE_NOT_DETECTED = 3
LARGE_SOURCE_FACTOR = 10
PRETRAINING_BATCH_SIZES = (64, 1024)
FEATURE_DIMENSION = 2048
# It is compared with itself, which takes as long as with a marked copy.
FIDELITY_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# In a command, this argument is replaced by the next of UNUSED_PATHS.
NEW_PATH = "NEW"
UNUSED_PATHS = (f"new-{index}" for index in count())


class ProcessResult(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float
    stdout: str


def measure_process(python_arguments, repeat_count):
    """Run Python with `python_arguments` `repeat_count` times, and return the fastest run."""
    results = []
    for _ in range(repeat_count):
        command = [next(UNUSED_PATHS) if argument == NEW_PATH else argument for argument in python_arguments]
        launcher = subprocess.run(
            [sys.executable, "-Sc", LAUNCHER_SCRIPT, sys.executable, *command],
            capture_output=True,
            check=True,
        )
        exit_code, cpu_seconds, peak_megabytes, stdout, stderr = json.loads(launcher.stdout)
        if exit_code not in (0, EXIT_CODE_NOT_DETECTED):
            sys.exit(f"{command} failed with exit code {exit_code}:\n{stderr}")
        results.append(ProcessResult(cpu_seconds, peak_megabytes, stdout))
    return min(results)


def measure_command(command_line, repeat_count):
    return measure_process(["-m", "sslwm", *command_line.split()], repeat_count)


def measure_function(function, repeat_count):
    """Return the minimum CPU seconds of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return min(durations)


def fill_ledger(key):
    """Replace the key's empty ledger with one of MAX_COPIES finished copies."""
    template = Copy(
        index=0,
        licensee="Licensee",
        model="example/encoder",
        modality="text",
        started=datetime.now(UTC),
        digests={"weights": "0" * 64},
    )
    key.ledger.path.unlink()
    key.ledger.create([template.model_copy(update={"index": index}) for index in range(MAX_COPIES)])


def benchmark_commands(repeat_count):
    verify_commands = {
        "texts": f"{VERIFY_COMMAND} texts.csv",
        "images": f"{VERIFY_COMMAND} images",
        "large": f"{VERIFY_COMMAND} texts.csv --budget 21000",
    }
    command_lines = [
        "--help",
        f"keygen --owner Acme --out {NEW_PATH}",
        "commit --key small.key",
        "copies --key small.key",
        "copies --key full.key",
        # `probe` rejects a suspect whose answer to a repeated input changes.
        "probe suspect:predict_deterministic --samples texts.csv",
        f"{verify_commands['texts']} --dry-run",
        f"{verify_commands['texts'].replace('small.key', 'full.key')} --out {NEW_PATH}",
    ]
    for name, verify_command in verify_commands.items():
        measure_command(f"{verify_command} --out {name}.case", repeat_count=1)
        command_lines += [
            f"{verify_command} --out {NEW_PATH}",
            f"recheck {name}.case --key small.key",
            f"export {name}.case --out {NEW_PATH}",
        ]
    print_table_header("sslwm ...", "Seconds", "Peak MB")
    for command_line in command_lines:
        result = measure_command(command_line, repeat_count)
        print_table_row(f"`{command_line}`", f"{result.cpu_seconds:.2f}", f"{result.peak_megabytes:.0f}")


def benchmark_functions(repeat_count):
    sys.path.insert(0, ".")
    key, texts = sslwm.Key.load("small.key"), Path("texts.txt").read_text().splitlines()
    large_texts = [f"{prefix} {text}" for prefix in range(LARGE_SOURCE_FACTOR) for text in texts]
    # Resolved here, so that the lazy imports are not timed.
    verify, recheck = partial(sslwm.verify, "suspect:predict", key), sslwm.recheck
    print_table_header("Python", "Seconds")
    public_names = ("Key", "verify", "recheck", "embed", "StampedLoader")
    for statement in ("import sslwm", *(f"from sslwm import {name}" for name in public_names)):
        result = measure_process(["-c", statement], repeat_count)
        print_table_row(f"`{statement}`, with interpreter startup", f"{result.cpu_seconds:.2f}")
    functions = {
        "`Key.generate` and `save`": lambda: sslwm.Key.generate("Acme").save(next(UNUSED_PATHS)),
        "`Key.load` and `get_attributions`, full ledger": lambda: sslwm.Key.load(
            "full.key"
        ).get_attributions(),
        f"`verify`, a list of {len(texts):,} texts": partial(verify, texts),
        f"`verify`, a list of {len(large_texts):,} texts": partial(verify, large_texts),
        "`verify`, 100,000 queries": partial(verify, texts, 100_000),
        "`recheck`": partial(recheck, "texts.case", key),
    }
    for name, function in functions.items():
        print_table_row(name, f"{measure_function(function, repeat_count):.3f}")


def benchmark_pretraining(repeat_count):
    import torch

    def run_backward(loss_function, *inputs):
        loss_function(*inputs).backward()

    key, texts = sslwm.Key.load("small.key"), Path("texts.txt").read_text().splitlines()
    print_table_header("Milliseconds per step", *(f"Batch of {size:,}" for size in PRETRAINING_BATCH_SIZES))
    durations = {}
    for batch_size in PRETRAINING_BATCH_SIZES:
        text_loader = sslwm.StampedLoader(texts, key, batch_size=batch_size)
        image_loader = sslwm.StampedLoader("images", key, batch_size=batch_size)
        features = torch.randn(batch_size, FEATURE_DIMENSION, requires_grad=True)
        _, roles = text_loader[0]
        functions = {
            "texts": partial(text_loader.__getitem__, 0),
            "images": partial(image_loader.__getitem__, 0),
            "loss": partial(run_backward, sslwm.WatermarkLoss(), features),
            "keyed loss": partial(run_backward, sslwm.WatermarkLoss(key), features, roles),
        }
        for name, function in functions.items():
            durations.setdefault(name, []).append(measure_function(function, repeat_count))
    for name, row in durations.items():
        print_table_row(name, *(f"{1000 * seconds:.1f}" for seconds in row))


def benchmark_source_scaling(repeat_count):
    def format_growth(small_value, large_value):
        return f"{small_value:.3g}, {large_value:.3g} ({large_value / small_value:.2f}x)"

    print_table_header("Source", "`verify`, s", "MB", "Sampling shadow data, s", "MB")
    for name in SOURCE_WRITERS:
        paths = (name, f"large/{name}")
        verify_runs = [
            measure_command(f"{VERIFY_COMMAND} {path} --out {NEW_PATH}", repeat_count) for path in paths
        ]
        sampling_runs = [
            measure_process(["-c", SHADOW_SAMPLING_SCRIPT, path], repeat_count=1) for path in paths
        ]
        print_table_row(
            name,
            format_growth(*(run.cpu_seconds for run in verify_runs)),
            format_growth(*(run.peak_megabytes for run in verify_runs)),
            format_growth(*(float(run.stdout) for run in sampling_runs)),
            format_growth(*(run.peak_megabytes for run in sampling_runs)),
        )


def benchmark_fidelity(corpus_paths, repeat_count):
    from sentence_transformers import SentenceTransformer

    models = (FIDELITY_MODEL, FIDELITY_MODEL)

    def encode_with_both_models(texts):
        for model in models:
            SentenceTransformer(model).encode(texts)

    compare = partial(sslwm.fidelity, *models, progress=False)
    # Run once, so that the lazy imports are not timed.
    compare(["a text"])
    print_table_header("Corpus", "Texts", "Baseline, s", "`sslwm.fidelity`, s", "Command, s", "Peak MB")
    for path in corpus_paths:
        texts = [text for _, text in open_samples(path).scan(None, b"").samples]
        durations = [
            measure_function(function, repeat_count)
            for function in (partial(encode_with_both_models, texts), partial(compare, path))
        ]
        command = measure_process(["-m", "sslwm", "fidelity", *models, "--data", path], repeat_count)
        cells = (f"{seconds:.1f}" for seconds in (*durations, command.cpu_seconds))
        print_table_row(path, f"{len(texts):,}", *cells, f"{command.peak_megabytes:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000, help="rows in each small source")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each measurement")
    parser.add_argument("--demo", action="store_true", help="also time `sslwm demo`, once")
    parser.add_argument(
        "--fidelity", nargs="+", metavar="CORPUS", help="time only `fidelity`, on these texts"
    )
    arguments = parser.parse_args()
    if arguments.fidelity:
        benchmark_fidelity(arguments.fidelity, arguments.repeats)
        return

    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        Path("suspect.py").write_text(SUSPECT_MODULE)
        Path("large").mkdir()
        for name, write_source in SOURCE_WRITERS.items():
            write_source(Path(name), arguments.rows)
            write_source(Path("large", name), LARGE_SOURCE_FACTOR * arguments.rows)
        for key_path in ("small.key", "full.key"):
            sslwm.Key.generate("Acme").save(key_path)
        fill_ledger(sslwm.Key.load("full.key"))
        for benchmark in (
            benchmark_commands,
            benchmark_functions,
            benchmark_source_scaling,
            benchmark_pretraining,
        ):
            benchmark(arguments.repeats)
            print()
        if arguments.demo:
            result = measure_command(f"demo --out {NEW_PATH}", repeat_count=1)
            print(f"`sslwm demo`: {result.cpu_seconds:.0f} seconds, {result.peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
