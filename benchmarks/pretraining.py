"""Pre-train an example's encoder with random keys, and compare each copy with an unmarked control.

python -m benchmarks.pretraining image --data DATA --keys 4

The control has the same seed and data. Each result is one JSON line on stdout.
"""

import argparse
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

import sslwm
from benchmarks.reporting import print_json_line, round_p_value
from examples import pretrain_images, pretrain_texts
from sslwm.audit.task import Task, read_task
from sslwm.encoders.protocol import Encoder
from sslwm.samples.source import open_samples
from sslwm.training.classifier import Classifier
from sslwm.training.downstream import DownstreamConfig, compute_accuracy, train_classifier, train_downstream
from sslwm.training.runtime import Runtime
from sslwm.triggers.pool import Pool
from sslwm.triggers.text import insert_words


class BenchmarkConfig(NamedTuple):
    """`pretraining_datasets` are also the shadow data. `task_datasets` are disjoint from them."""

    example: ModuleType
    pretraining_datasets: list[str]
    task_datasets: list[str]


CONFIGS = {
    "image": BenchmarkConfig(pretrain_images, ["tiny_imagenet", "imagenet_sample"], ["cifar10", "gtsrb"]),
    "text": BenchmarkConfig(pretrain_texts, ["wikitext", "imdb", "snli"], ["ag_news", "sst2"]),
}
SAMPLES_PER_DATASET, MAX_IMAGE_SIZE = 3000, 64
TRAIN_LIMIT, TEST_LIMIT = 2000, 1000
LINEAR_PROBE_CONFIG = DownstreamConfig(learning_rate=2e-2, epochs=40, frozen=True, batch_size=128)
FINE_TUNING_CONFIG = DownstreamConfig(learning_rate=1e-3, epochs=3)


class DownstreamModel(NamedTuple):
    name: str
    task: Task
    classifier: Classifier


class ExampleEncoderAdapter(Encoder):
    """Adapts an example's model to the `Encoder` protocol."""

    def __init__(self, model, modality):
        super().__init__(model)
        self.modality = modality

    def prepare(self, samples):
        return {"inputs": self.model.preprocess(samples)}

    def forward(self, batch):
        return {"features": self.model(batch["inputs"])}


def train_downstream_models(model, modality, tasks):
    """For each task, train a linear probe, and a clone of it with all layers fine-tuned."""
    runtime = Runtime()
    runtime.dtype = torch.float32
    downstream_models = []
    for name, task in tasks.items():
        encoder = ExampleEncoderAdapter(model, modality)
        probe = train_downstream(
            encoder, task.train, task.train_labels, task.class_count, LINEAR_PROBE_CONFIG, runtime
        )
        fine_tuned = train_classifier(probe.clone(), task.train, task.train_labels, FINE_TUNING_CONFIG)
        downstream_models += [
            DownstreamModel(f"{name}, frozen", task, probe),
            DownstreamModel(f"{name}, fine-tuned", task, fine_tuned),
        ]
    return downstream_models


def compute_single_word_flip_rate(classifier, texts, key):
    """Return the fraction of predictions that change when one word of a live pair is inserted."""
    triggers = Pool(key.derive_pool_seed("text"), "text").triggers
    live_pairs = [triggers[index] for index in key.derive_live_set("text", 0)]
    words = [word for pair in live_pairs for word in (pair.first, pair.second)]
    edited_texts = [insert_words(text, words[index % len(words)], index) for index, text in enumerate(texts)]
    return 1 - compute_accuracy(classifier.predict(edited_texts), torch.tensor(classifier.predict(texts)))


def print_results(encoder_name, downstream_models, key=None, pool_names=(), **extra_fields):
    """Print each model's accuracy, and its p-value with each of the key's pools in `pool_names`."""
    for name, task, classifier in downstream_models:
        row = {"accuracy": round(compute_accuracy(classifier.predict(task.test), task.test_labels), 3)}
        for pool_name in pool_names:
            verdict = sslwm.verify(classifier.predict, key, task.test, reserve=pool_name == "reserve")
            row[pool_name] = round_p_value(verdict.p_value)
        if key and task.modality == "text":
            row["single_word_flip_rate"] = round(compute_single_word_flip_rate(classifier, task.test, key), 3)
        print_json_line(encoder=encoder_name, task=name, **row, **extra_fields)


def run_benchmark(arguments, work_directory):
    modality, config = arguments.modality, CONFIGS[arguments.modality]
    shadow_data = [
        open_samples(arguments.data / name / "train.parquet").draw(
            SAMPLES_PER_DATASET, b"0", max_side=MAX_IMAGE_SIZE
        )
        for name in config.pretraining_datasets
    ]
    corpus = [sample for domain in shadow_data for sample in domain]
    task_names = [arguments.task] if arguments.task else config.task_datasets
    tasks = {name: read_task(arguments.data / name, TRAIN_LIMIT, TEST_LIMIT) for name in task_names}

    def pretrain_and_transfer(key):
        torch.manual_seed(0)
        start_time = time.process_time()
        model = config.example.pretrain_encoder(corpus, work_directory / "encoder.pt", key, shadow_data)
        cpu_seconds = round(time.process_time() - start_time)
        return train_downstream_models(model, modality, tasks), cpu_seconds

    print_results("random", train_downstream_models(config.example.Encoder(), modality, tasks))
    control_models, control_seconds = pretrain_and_transfer(None)
    for key_index in range(arguments.keys):
        key = sslwm.Key.generate("Benchmark")
        key.save(work_directory / f"{key_index}.key")
        marked_models, marked_seconds = pretrain_and_transfer(key)
        print_results("unmarked", control_models, key, ["main"], cpu_seconds=control_seconds)
        print_results("marked", marked_models, key, ["main", "reserve"], cpu_seconds=marked_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modality", choices=CONFIGS)
    parser.add_argument("--data", type=Path, required=True, help="directory of datasets")
    parser.add_argument("--keys", type=int, default=4, help="number of keys")
    parser.add_argument("--task", help="one downstream dataset that replaces the default two")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(arguments, Path(temporary_directory))


if __name__ == "__main__":
    main()
