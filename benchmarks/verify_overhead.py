"""Measure the CPU time per query of `sslwm.verify`, excluding the suspect's, with and without a case.

Run: python benchmarks/verify_overhead.py
It includes sampling, stamping, ranking, the verdict and the report. The suspect has no latency.
"""

import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from reporting import print_table_header, print_table_row

import sslwm

TARGET_MILLISECONDS = {"text": 1, "image": 5}
REPEAT_COUNT = 3
SAMPLE_COUNT = 200
WORDS_PER_TEXT = 20
# The vector count is prime, so that the cycle of answers does not align with the query rounds.
VECTOR_COUNT, VECTOR_DIMENSION = 997, 768
NOISE_AMPLITUDE = 16
KEY = sslwm.Key("Benchmark", bytes(32))


def generate_texts(rng):
    words = np.array(["film", "plot", "was", "rather", "slow", "but", "the", "cast", "is", "good"])
    return [" ".join(rng.choice(words, WORDS_PER_TEXT)) for _ in range(SAMPLE_COUNT)]


def generate_images(rng, width, height):
    """Return upsampled random colors with pixel noise, which cost about as much to compress as photos."""

    def generate_image():
        thumbnail = Image.fromarray(rng.integers(0, 256 - NOISE_AMPLITUDE, (12, 16, 3), np.uint8))
        noise = rng.integers(0, NOISE_AMPLITUDE, (height, width, 3), np.uint8)
        return Image.fromarray(np.asarray(thumbnail.resize((width, height))) + noise)

    return [generate_image() for _ in range(SAMPLE_COUNT)]


def build_cycling_suspect(answers):
    answer_cycle = itertools.cycle(answers)
    return lambda inputs: list(itertools.islice(answer_cycle, len(inputs)))


def measure_milliseconds_per_query(compute_verdict):
    start_time = time.process_time()
    query_count = compute_verdict().queries
    return 1000 * (time.process_time() - start_time) / query_count


def measure_overheads(suspect, samples):
    """Return the milliseconds per query of `verify` without a case, `verify` with one, and `recheck`."""
    verify = partial(sslwm.verify, suspect, KEY, samples)
    # The system's temporary directory may be in memory, which would hide the cost of fsync.
    with tempfile.TemporaryDirectory(dir=".") as temporary_directory:
        case_directory = Path(temporary_directory, "case")
        calls = (verify, partial(verify, out=case_directory), partial(sslwm.recheck, case_directory, KEY))
        return [measure_milliseconds_per_query(call) for call in calls]


def main():
    rng = np.random.default_rng(0)
    label_suspect = build_cycling_suspect("abcdefg")
    vector_suspect = build_cycling_suspect(rng.normal(size=(VECTOR_COUNT, VECTOR_DIMENSION)))
    print_table_header("Milliseconds per query", "No case", "With a case", "Recheck", "Target")
    for name, modality, suspect, samples in [
        ("20-word texts, labels", "text", label_suspect, generate_texts(rng)),
        ("20-word texts, vectors of 768", "text", vector_suspect, generate_texts(rng)),
        ("224 x 224 images, labels", "image", label_suspect, generate_images(rng, 224, 224)),
        ("597 x 448 images, labels", "image", label_suspect, generate_images(rng, 597, 448)),
    ]:
        medians = np.median([measure_overheads(suspect, samples) for _ in range(REPEAT_COUNT)], axis=0)
        print_table_row(name, *(f"{median:.2f}" for median in medians), TARGET_MILLISECONDS[modality])


if __name__ == "__main__":
    main()
