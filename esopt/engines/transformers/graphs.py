"""CUDA graphs of decode steps, in which launching a thousand small kernels would take longer than running them."""

import gc
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from esopt.engines.transformers.batch import Batch, Chunk
from esopt.engines.transformers.cache import SPARE

Layers = Callable[[Tensor, Batch], Tensor]

FILLER = Chunk(0, [0], [SPARE], array("i", [SPARE]), SPARE, SPARE)
STEPS_BEFORE_RECORDING = 1  # the first compiles kernels, and a size that comes only once is not worth a graph


def filled(chunks: Sequence[Chunk]) -> list[Chunk]:
    """The chunks of a decode step, made up to one of a few sizes: 8, 16, 32, 64, 128, 192, 256, ..."""
    size = min(max(1 << (len(chunks) - 1).bit_length(), 8), -(-len(chunks) // 64) * 64)
    return [*chunks, *[FILLER] * (size - len(chunks))]


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    batch: Batch
    output: Tensor


class Graphs:
    """Graphs hold addresses, so these are to be replaced when a tensor that the layers read moves."""

    def __init__(self) -> None:
        self._steps: dict[int, int] = {}
        self._recordings: dict[int, Recording] = {}

    def run(self, layers: Layers, hidden: Tensor, batch: Batch) -> Tensor:
        """layers(hidden, batch), to the bit. The result lasts until the next call."""
        size, slots = len(batch.table), len(batch.contexts)
        self._steps[size] = self._steps.get(size, 0) + 1
        if self._steps[size] <= STEPS_BEFORE_RECORDING:
            return layers(hidden, batch)
        recording = self._recordings.get(size)
        if recording and slots <= len(recording.batch.contexts):
            recording.hidden.copy_(hidden)
            recording.batch.numbers.copy_(batch.numbers)
            recording.batch.contexts[:slots].copy_(batch.contexts)
        else:
            batch.contexts = pad(batch.contexts, (0, 3 * slots + 2**16))  # room for them to grow
            recording = self._recordings[size] = self._record(layers, hidden, batch)
        recording.graph.replay()
        return recording.output

    def _record(self, layers: Layers, hidden: Tensor, batch: Batch) -> Recording:
        graph = torch.cuda.CUDAGraph()
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        collecting = gc.isenabled()
        gc.disable()  # freeing another engine's graphs in the middle would spoil this one
        try:
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                return Recording(graph, hidden, batch, layers(hidden, batch))
        finally:
            if collecting:
                gc.enable()
