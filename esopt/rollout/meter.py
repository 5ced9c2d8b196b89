"""Time and memory, measured the same way for every method."""

import sys
import threading
import time

import psutil

from esopt.engines.protocol import Engine


class Meter:
    """Measures its `with` block. Host memory is this process's resident size, sampled every 20 ms."""

    def __init__(self, engine: Engine) -> None:
        self._peaks_elsewhere = engine.peaks

    def __enter__(self) -> "Meter":
        self._peaks_elsewhere()
        torch = sys.modules.get("torch")
        self._cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
        if self._cuda:
            self._cuda.reset_peak_memory_stats()
        self._host_peak = 0
        self._over = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._start = time.perf_counter()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._cuda:
            self._cuda.synchronize()
        seconds = time.perf_counter() - self._start
        self._over.set()
        self._sampler.join()
        self.peaks = {
            "peak_memory_bytes": self._cuda.max_memory_allocated() if self._cuda else self._host_peak,
            "peak_host_memory_bytes": self._host_peak,
        } | ({} if error else self._peaks_elsewhere())
        self.readings = {"seconds": round(seconds, 4)} | self.peaks

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            self._host_peak = max(self._host_peak, process.memory_info().rss)
            if self._over.wait(0.02):
                return
