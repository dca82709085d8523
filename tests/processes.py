"""The command line in a subprocess, which may be killed, interrupted or limited in memory."""

import io
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from sslwm.cli.app import main
from sslwm.keys.key import Key
from tests.cases.simulated import predict_marked_text

# Forked from a process that has done the imports, and has no threads.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "sslwm.cli.app", "sslwm.cases.verify"])

FAULTS = {
    "kill -9": lambda: signal.raise_signal(signal.SIGKILL),
    "Ctrl-C": lambda: signal.raise_signal(signal.SIGINT),
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
}


def predict_with_audit_event(texts):
    """A suspect whose every call is a step."""
    sys.audit("test.ask", len(texts))
    return predict_marked_text(texts)


def add_ledger_entry():
    """What `embed` does to the ledger, without its minute of training."""
    ledger = Key.load("acme.key").ledger
    try:
        ledger.finish_copy(ledger.reserve_index("Late", "model", "text"), {"model.safetensors": "00"})
    except OSError, KeyboardInterrupt:
        sys.exit(1)
    sys.exit(0)


class Fault:
    """Injects a fault at step `step`: the start, each query, and just before a written file gets its name."""

    def __init__(self, name, step):
        self._name, self._step = name, step
        self._steps, self._query_count = CONTEXT.RawValue("i", 0), CONTEXT.RawValue("i", 0)

    def __call__(self):
        # A shell's background jobs start with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.dont_write_bytecode = True
        sys.addaudithook(self._handle_audit_event)

    def _handle_audit_event(self, event, arguments):
        if event in ("tempfile.mkstemp", "os.rename", "os.link", "test.ask") and (
            event != "tempfile.mkstemp" or not self._steps.value
        ):
            self._steps.value += 1
            if self._steps.value == self._step + 1:
                FAULTS[self._name]()
            self._query_count.value += arguments[0] if event == "test.ask" else 0

    @property
    def was_injected(self):
        return self._steps.value > self._step

    @property
    def query_count(self):
        return self._query_count.value


def limit_memory(extra=300 * 2**20):
    pages_in_use = int(Path("/proc/self/statm").read_text().split()[5])
    cap = pages_in_use * resource.getpagesize() + extra
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def run_in_subprocess(arguments, prepare, program=main):
    """The exit status and the output of a process that calls `prepare` first. A crash gives no output."""
    receiver, sender = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_run, args=(Path.cwd(), arguments, prepare, program, sender))
    process.start()
    process.join()
    return process.exitcode, receiver.recv() if receiver.poll() else ""


def _run(directory, arguments, prepare, program, sender):
    os.chdir(directory)
    sys.argv, output = ["sslwm", *arguments.split()], io.StringIO()
    prepare()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            program()
    except SystemExit:
        sender.send(output.getvalue()[-5000:])
        raise
