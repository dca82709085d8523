"""Measure the time and peak memory of sampling from synthetic sources of two sizes.

    python benchmarks/reading.py [--rows 10000] [--count 175]

The large sources have 100 times as many rows: a million by default, which takes about 1 GB of disk space.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

from reporting import print_table_header, print_table_row
from synthetic_sources import SOURCE_WRITERS

from sslwm.samples.source import open_samples

LARGE_SOURCE_FACTOR = 100


def read_peak_megabytes():
    # Linux only. Unlike getrusage, VmHWM does not include the parent's peak.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure_sampling(path, sample_count):
    """Return the number of samples drawn, the wall time in seconds, and the added peak memory in MB."""
    initial_megabytes, start_time = read_peak_megabytes(), time.perf_counter()
    samples = open_samples(path).draw(sample_count, b"benchmark")
    return len(samples), time.perf_counter() - start_time, read_peak_megabytes() - initial_megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000, help="rows in each small source")
    parser.add_argument("--count", type=int, default=175, help="samples to draw")
    arguments = parser.parse_args()
    print_table_header("Source", "Rows", "Drawn", "Seconds", "Peak memory added, MB")
    for name, write_source in SOURCE_WRITERS.items():
        for row_count in (arguments.rows, LARGE_SOURCE_FACTOR * arguments.rows):
            # A new process for each measurement, because peak memory never decreases.
            with (
                tempfile.TemporaryDirectory() as temporary_directory,
                multiprocessing.get_context("spawn").Pool(1) as worker_pool,
            ):
                path = Path(temporary_directory, name)
                write_source(path, row_count)
                sample_count, seconds, megabytes = worker_pool.apply(
                    measure_sampling, (path, arguments.count)
                )
            print_table_row(name, f"{row_count:,}", sample_count, f"{seconds:.2f}", f"{megabytes:.0f}")


if __name__ == "__main__":
    main()
