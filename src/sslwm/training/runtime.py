"""The device, the compute precision and the processes that Accelerate has started."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, reduce
from torch import nn

from sslwm.errors import SslwmError

DEFAULT_BATCH_SIZE = 32
MIN_BATCH_SIZE = 4


class Runtime:
    """Where and in what precision models run.

    Attributes:
        batch_size: The largest number of inputs in one forward pass.
        rank: This process's index. The main process has rank 0.
        process_count: The number of data-parallel processes.
        device: This process's CUDA device, or the CPU.
        dtype: bfloat16 if the device supports it natively, otherwise float32.
        accumulation_steps: Micro-batches per process that add up to DEFAULT_BATCH_SIZE inputs per step.
    """

    def __init__(self, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        if batch_size < MIN_BATCH_SIZE:
            raise SslwmError(
                f"batch_size (--batch-size) must be at least {MIN_BATCH_SIZE}, not {batch_size}."
            )
        self.batch_size = batch_size
        state = PartialState(cpu=not torch.cuda.is_available())
        self.rank: int = state.process_index
        self.process_count: int = state.num_processes
        self.device: torch.device = state.device if state.device.type == "cuda" else torch.device("cpu")
        self.dtype = torch.bfloat16 if _has_native_bfloat16(self.device) else torch.float32
        self.accumulation_steps = math.ceil(DEFAULT_BATCH_SIZE / (batch_size * self.process_count))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        """Return a context in which operations run in `dtype`."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def read_clock(self) -> float:
        """Return seconds of processor time on a CPU, which other programs do not inflate, else wall time."""
        return time.process_time() if self.device.type == "cpu" else time.monotonic()

    def broadcast[Value](self, value: Value | None) -> Value:
        """Return the main process's `value` in every process."""
        [main_value] = broadcast_object_list([value]) if self.process_count > 1 else [value]
        return cast(Value, main_value)

    def run_on_main[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in the main process, and broadcast its result or its SslwmError."""
        return self.broadcast(self.run_on_main_only(function))

    def run_on_main_only[Result](self, function: Callable[[], Result]) -> Result | None:
        """Like `run_on_main`, but broadcast only an error: the other processes get None."""
        if not self.is_main:
            error: SslwmError | None = self.broadcast(None)
            if error:
                raise error
            return None
        try:
            result = function()
        except SslwmError as main_error:
            self.broadcast(main_error)
            raise
        self.broadcast(None)
        return result

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each gradient with its mean over all processes."""
        if self.process_count > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            averaged = reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
            means = averaged.split([gradient.numel() for gradient in gradients])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view_as(gradient))

    @contextmanager
    def translate_out_of_memory(self) -> Iterator[None]:
        """Turn an allocation failure into an SslwmError that names the batch size."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise SslwmError(
                    f"Out of memory on the {self.device.type} device. Lower --batch-size, now "
                    f"{self.batch_size} (at least {MIN_BATCH_SIZE}); "
                    "training continues from its last checkpoint."
                ) from None
            raise


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, which only its message identifies.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 does not count, because it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
