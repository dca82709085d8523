"""Compare the queries per second to a server with 50 ms latency with the rate and concurrency limits.

Run on an idle machine: python benchmarks/throughput.py. The exit code is 1 if a row deviates by over 20%.
"""

import argparse
import asyncio
import multiprocessing
import socket
import sys
import time

import uvicorn
from fastapi import FastAPI
from reporting import print_table_header, print_table_row

from sslwm.suspects.loading import open_suspect
from sslwm.suspects.options import SuspectOptions

LATENCY_SECONDS = 0.05
RELATIVE_TOLERANCE = 0.2
# Rate limit in queries per second, concurrency and batch size.
CLIENT_SETTINGS = [
    (10, 8, 1),
    (100, 8, 1),
    (200, 8, 1),
    (200, 8, 8),
    (1e6, 1, 1),
    (1e6, 16, 1),
    (1e6, 8, 8),
    (400, 64, 1),
]


def run_server(listening_socket):
    app = FastAPI()

    @app.post("/invocations")
    async def classify_texts(body: dict):
        await asyncio.sleep(LATENCY_SECONDS)
        return {"predictions": [len(text) % 2 for text in body["inputs"]]}

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listening_socket])


def measure_throughput(url, query_count, options):
    """Return the successful queries per second, after one warm-up request."""
    suspect, replies = open_suspect(url, "text", options), []
    suspect.ask(["warm up"], lambda _reply: None)
    start_time = time.perf_counter()
    suspect.ask([f"text number {index}" for index in range(query_count)], replies.append)
    return sum(len(reply.answers) for reply in replies if not reply.error) / (
        time.perf_counter() - start_time
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="expected duration of each row")
    arguments = parser.parse_args()
    listening_socket = socket.create_server(("127.0.0.1", 0))
    listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listening_socket.getsockname()[1]}/invocations"
    multiprocessing.Process(target=run_server, args=(listening_socket,), daemon=True).start()

    print_table_header("Rate", "Concurrency", "Batch", "Expected", "Measured", "Ratio")
    ratios = []
    for rate, concurrency, batch_size in CLIENT_SETTINGS:
        expected = min(rate, concurrency * batch_size / LATENCY_SECONDS)
        options = SuspectOptions(rate=rate, concurrency=concurrency, batch_size=batch_size)
        measured = measure_throughput(url, round(expected * arguments.seconds), options)
        ratios.append(measured / expected)
        print_table_row(
            f"{rate:,.0f}", concurrency, batch_size, f"{expected:.0f}", f"{measured:.0f}", f"{ratios[-1]:.0%}"
        )
    sys.exit(any(abs(ratio - 1) > RELATIVE_TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    main()
