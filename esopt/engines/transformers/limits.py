"""How much the engine takes on at once: what fits, and of that only what adds speed."""

import logging
import math
from dataclasses import dataclass

import torch

from esopt.config import BatchConfig
from esopt.engines.transformers.sizes import H100, Sizes
from esopt.errors import EsoptError
from esopt.es.memory import host_cache_budget

log = logging.getLogger(__name__)

RUNTIME_BYTES = {"cuda": 600_000_000, "cpu": 1_000_000_000}  # CUDA's context; Python with its libraries
CACHE_SHARE, PREFILL_SHARE = 0.7, 0.13  # of the memory that the weights leave. The rest is slack in the cache.
PREFILL_BYTES = 500_000_000  # the activations of a pass that is large enough to fill a GPU
PRICE_OF_TIME = 36e9  # bytes: a hundredth of the time is worth 0.36 GB


@dataclass
class Limits:
    rows: int
    prefill_tokens: int
    cache_bytes: int
    step_tokens: float  # what a decode step costs before it has any rows, in tokens of prefill
    run_ahead: bool  # it costs a token too many for each reply that ends before its limit
    is_frugal: bool  # it leaves out the rows that add little speed. A cache of a size that the user chose is filled.

    @classmethod
    def within(cls, room: float, sizes: Sizes, batch: BatchConfig, device: str) -> "Limits":
        """`room` is the memory left beside the weights. Batches follow from it, so it must not vary from run to run."""
        cache_bytes = int(batch.cache_gb * 1e9 if batch.cache_gb else CACHE_SHARE * max(room, 0))
        if device == "cpu":
            return cls(batch.rows, 1024, cache_bytes, 64, run_ahead=False, is_frugal=not batch.cache_gb)
        tokens = int(min(PREFILL_BYTES, PREFILL_SHARE * room) / sizes.activation_bytes)
        step_tokens = sizes.step_seconds(H100) / sizes.token_seconds(H100)
        return cls(batch.rows, min(max(tokens, 256), 16384), cache_bytes, step_tokens, True, not batch.cache_gb)

    @classmethod
    def on(cls, device: torch.device, sizes: Sizes, batch: BatchConfig) -> "Limits":
        """For a model that is loaded there."""
        if device.type == "cpu":
            return cls.within(host_room(sizes.weight_bytes, batch), sizes, batch, "cpu")
        total = min(torch.cuda.get_device_properties(device).total_memory, (batch.memory_gb or math.inf) * 1e9)
        return cls.within(total - RUNTIME_BYTES["cuda"] - torch.cuda.memory_allocated(device), sizes, batch, "cuda")

    def useful_rows(self, prefill: float, reply: float, row_bytes: float) -> int:
        """For turns of so many tokens. More rows share each decode step's fixed cost, and do nothing for prefill.

        With R rows that cost adds a / R to the time, for a = reply * step_tokens / (prefill + reply). One more row
        saves a / R^2, and is worth its memory while that is above row_bytes / PRICE_OF_TIME.
        """
        if not self.is_frugal:
            return self.rows
        share = reply * self.step_tokens / (prefill + reply)
        worthwhile = math.sqrt(share * PRICE_OF_TIME / max(row_bytes, 1))
        return min(math.ceil(max(worthwhile, self.prefill_tokens / max(prefill, 1))), self.rows)

    def shrink(self, rows_in_use: int) -> None:
        """After running out of memory."""
        if self.rows == 1 and self.prefill_tokens <= 64:
            raise EsoptError("One episode alone runs out of memory. Lower sampling.max_context or sampling.max_tokens.")
        self.rows = max(min(self.rows, rows_in_use) // 2, 1)
        self.prefill_tokens = max(self.prefill_tokens // 2, 64)
        self.cache_bytes //= 2
        log.warning(f"Out of memory: continuing with at most {self.rows} replies at a time.")


def host_room(taken: float, batch: BatchConfig) -> float:
    """For a run on a CPU. It shares the machine, so by default it takes only a part."""
    return (
        batch.memory_gb * 1e9 - RUNTIME_BYTES["cpu"] - taken if batch.memory_gb else host_cache_budget() / CACHE_SHARE
    )
