"""Create, time, cache and verify the marked copies that the benchmarks evaluate."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from arguments import create_model_work_directory
from huggingface_hub import snapshot_download
from reporting import print_json_line, round_p_value
from tasks import SHADOW_DATASETS, TASK_DATASETS, Task, read_dataset
from thief import BATCH_SIZE, DEVICE, load_backbone

import sslwm
from sslwm.triggers.pool import Pool

VERIFICATION_SAMPLE_COUNT = 200
# A prime, so that consecutive sample indices give unrelated stamp positions.
PLACEMENT_SEED_STRIDE = 7919
WORDS_PER_TIMED_TEXT = 20
TIMING_REPEATS = 4
KIB_PER_GIB = 2**20


class EmbedCost(NamedTuple):
    """The wall time, CPU time and peak resident memory of one `sslwm embed` process, including imports."""

    seconds: float
    cpu_seconds: float
    peak_gb: float


class BenchmarkCopy(NamedTuple):
    directory: Path
    key: sslwm.Key


def download_original(model_name: str) -> Path:
    return Path(snapshot_download(model_name, ignore_patterns=["*.bin", "*.h5", "onnx/*", "openvino/*"]))


def run_embed_command(
    model_name: str, key_path: Path, shadow_paths: list[Path], output_directory: Path, licensee: str
) -> EmbedCost:
    """Run `sslwm embed` in a child process. Its CPU time is nearly independent of the machine's load."""
    command = [sys.executable, "-m", "sslwm", "embed", model_name, f"--key={key_path}"]
    command += [f"--data={path}" for path in shadow_paths]
    command += [f"--out={output_directory}", f"--licensee={licensee}"]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(wait_status):
        sys.exit(f"sslwm embed failed for {model_name} with exit code {exit_code}.")
    return EmbedCost(
        seconds=round(time.perf_counter() - start_time, 1),
        cpu_seconds=round(usage.ru_utime + usage.ru_stime, 1),
        peak_gb=round(usage.ru_maxrss / KIB_PER_GIB, 2),
    )


def get_shadow_paths(data_directory: Path, dataset_names: list[str]) -> list[Path]:
    return [data_directory / name / "train.parquet" for name in dataset_names]


@torch.no_grad()
def measure_forward_pass_seconds(model_directory: Path, data_directory: Path, modality: str) -> float:
    """Return the CPU seconds per input: fp32, one batch of 20-word texts or photos, with preprocessing."""
    backbone = load_backbone(model_directory)
    if modality == "text":
        words = " ".join(read_dataset(data_directory, "ag_news", "test", 200).samples).split()
        starts = range(0, WORDS_PER_TIMED_TEXT * BATCH_SIZE, WORDS_PER_TIMED_TEXT)
        texts = [" ".join(words[start : start + WORDS_PER_TIMED_TEXT]) for start in starts]

        def run_forward_pass() -> None:
            backbone.model(**backbone.tokenizer(texts, padding=True, return_tensors="pt"))
    else:
        images = read_dataset(data_directory, "imagenet_sample", "train", BATCH_SIZE).samples

        def run_forward_pass() -> None:
            backbone.model(torch.stack([backbone.transform(image) for image in images]))

    durations = []
    for _ in range(TIMING_REPEATS):
        start_time = time.process_time()
        run_forward_pass()
        durations.append(time.process_time() - start_time)
    return min(durations) / BATCH_SIZE


def get_or_create_copies(arguments: argparse.Namespace, task_names: list[str]) -> list[BenchmarkCopy]:
    """Return one marked copy per key. A copy that is not in the work directory is created and timed."""
    shadow_datasets = arguments.shadow or SHADOW_DATASETS[arguments.modality]
    if overlap := {TASK_DATASETS[name] for name in task_names} & set(shadow_datasets):
        sys.exit(f"The dataset {min(overlap)} is in both a task and the shadow data. Change --shadow.")
    work_directory, copies = create_model_work_directory(arguments), []
    for key_index in range(arguments.keys):
        key_path, copy_directory = work_directory / f"{key_index}.key", work_directory / f"copy-{key_index}"
        if not copy_directory.exists():
            if not key_path.exists():
                sslwm.Key.generate("Benchmark").save(key_path)
            shadow_paths = get_shadow_paths(arguments.data, shadow_datasets)
            cost = run_embed_command(arguments.model, key_path, shadow_paths, copy_directory, "Licensee")
            fields = cost._asdict()
            if DEVICE == "cpu":
                forward_pass_seconds = measure_forward_pass_seconds(
                    download_original(arguments.model), arguments.data, arguments.modality
                )
                fields["forward_passes"] = round(cost.cpu_seconds / forward_pass_seconds)
            print_json_line(
                model=arguments.model, key=key_index, **fields, device=DEVICE, threads=torch.get_num_threads()
            )
        copies.append(BenchmarkCopy(copy_directory, sslwm.Key.load(key_path)))
    return copies


def get_live_word_pairs(key: sslwm.Key) -> list:
    """Return the text triggers that are live in the key's first copy."""
    triggers = Pool(key.derive_pool_seed("text"), "text").triggers
    return [triggers[index] for index in key.derive_live_set("text", 0)]


def verify_suspect(suspect: Callable, key: sslwm.Key, task: Task, **options) -> dict:
    """Run `sslwm.verify` on the task's test samples, and return the fields to print."""
    verdict = sslwm.verify(suspect, key, samples=task.test_samples[:VERIFICATION_SAMPLE_COUNT], **options)
    return {"outcome": verdict.outcome, "p": round_p_value(verdict.p_value), "queries": verdict.queries}
