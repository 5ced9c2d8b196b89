"""The device that a plan is for."""

import math
import os
import time
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from esopt.engines.transformers.limits import RUNTIME_BYTES
from esopt.engines.transformers.sizes import H100, Rates
from esopt.es.memory import host_memory

LAZY_BYTES = 250_000_000  # the parts of the libraries that load when a run first needs them


@dataclass(frozen=True)
class Machine:
    device: str
    memory: float  # the bytes of one device that a run may take
    processes: int = 1  # each with a device
    runtime: float = 0  # the host memory of Python and its libraries

    @classmethod
    def of(cls, device: str, gb: float | None, processes: int | None = None) -> "Machine":
        """With a device of `gb` gigabytes. Without, it has this machine's."""
        resident = _libraries_bytes()
        if gb:
            memory = gb * 1e9
        else:
            memory = (
                torch.cuda.get_device_properties().total_memory
                if device == "cuda"
                else host_memory()[1] + psutil.Process().memory_info().rss
            )
        return cls(device, memory, processes or int(os.environ.get("WORLD_SIZE", 1)), resident + LAZY_BYTES)

    @property
    def usable(self) -> float:
        return self.memory - RUNTIME_BYTES["cuda"] if self.device == "cuda" else self.memory

    def rates(self, itemsize: int) -> Rates:
        """Any GPU counts as an H100, and a CPU is timed. Float32 has no tensor cores."""
        if self.device == "cpu":
            return _cpu_rates(torch.float32 if itemsize == 4 else torch.bfloat16)
        return H100 if itemsize == 2 else H100._replace(flops=H100.flops / 10)


@cache
def _libraries_bytes() -> int:
    """The process's size when it first plans, by which time it has imported torch and transformers."""
    return psutil.Process().memory_info().rss


@cache
def _cpu_rates(dtype: torch.dtype) -> Rates:
    matrix, best, deadline = torch.ones(768, 768, dtype=dtype), math.inf, time.perf_counter() + 0.2
    while (start := time.perf_counter()) < deadline:
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    # A layer does more than multiply. The other two rates matter only to small batches.
    return Rates(flops=0.6 * 2 * 768**3 / best, bandwidth=20e9, layer_seconds=8e-4)
