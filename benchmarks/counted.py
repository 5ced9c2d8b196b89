"""python -m benchmarks.counted: the memory of the paper-scale workloads, counted on a CPU.

The real rollout, scheduler and cache run with an H100's limits, and with no network. So the cache's bytes, the tokens
and the passes are exact. The bytes of activations and the seconds come from `Sizes`, and are estimates.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

import esopt
from esopt.engines.transformers.batch import Chunk
from esopt.engines.transformers.cache import Cache
from esopt.engines.transformers.engine import MEMBERS_PER_BATCH
from esopt.engines.transformers.limits import RUNTIME_BYTES, Limits
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.scheduler import Scheduler
from esopt.engines.transformers.sizes import H100, Sizes
from esopt.planning.engine import WORKSPACE_BYTES
from experiments.command import ROOT
from experiments.efficiency import models
from experiments.efficiency.protocol import SCALES, Workload
from experiments.efficiency.scripts import ScriptedTask
from experiments.results import provenance

H100_GB = 85.0
WORKLOADS = ("sudoku", "sudoku_12gb", "sudoku_static_first", "math_part", "math_part_24gb", "27B")


class CountingEngine(esopt.Engine):
    """It is also the scheduler's network."""

    def __init__(self, workload: Workload) -> None:
        model, tokenizer = models.load(workload.model, "meta", fixed_lengths=True)
        self.chat, self.sizes, self.cache = esopt.Chat(tokenizer), Sizes.of(model), Cache(model.get_decoder())
        self.parameter_count, self.context, self.rows = self.sizes.parameters, 2**18, workload.rows
        room = (workload.memory_gb or H100_GB) * 1e9 - RUNTIME_BYTES["cuda"] - self.sizes.weight_bytes
        self.limits = Limits.within(room, self.sizes, esopt.BatchConfig(workload.rows, workload.cache_gb), "cuda")
        self.peak_bytes = self.peak_cache_bytes = self.most_rows = self.decode_steps = 0
        self.seconds = 0.0

    def capacity(self, member: esopt.Member | None) -> int:
        return MEMBERS_PER_BATCH

    def apply(self, update: esopt.Update) -> None:
        """There are no weights."""

    def fingerprint(self) -> str:
        return ""

    @contextmanager
    def decoder(self, members: Sequence[esopt.Member | None], sampling: esopt.SamplingConfig) -> Iterator[Scheduler]:
        network: Any = self
        self._beside_cache = self.sizes.weight_bytes + WORKSPACE_BYTES + len(members) * self.sizes.factor_bytes
        yield Scheduler(network, Sampler(sampling, self.chat, set()), self.limits)

    def logits(self, chunks: Sequence[Chunk], chosen: object) -> torch.Tensor:
        self.cache.tokens.allocate(), self.cache.states.allocate()
        sizes, tokens = self.sizes, sum(len(chunk.tokens) for chunk in chunks)
        if tokens == len(chunks):
            self.decode_steps, self.most_rows = self.decode_steps + 1, max(self.most_rows, tokens)
            self.seconds += sizes.step_seconds(H100, tokens, sum(len(chunk.context) for chunk in chunks) / tokens)
        else:
            self.seconds += max(tokens * sizes.token_seconds(H100), sizes.step_seconds(H100))
        self.peak_cache_bytes = max(self.peak_cache_bytes, self.cache.held_bytes)
        passing = max(tokens * sizes.activation_bytes, len(chunks) * sizes.vocabulary * sizes.itemsize)
        self.peak_bytes = max(self.peak_bytes, self._beside_cache + self.cache.held_bytes + passing)
        return torch.rand(len(chunks), 200)


def count(workload: Workload) -> dict[str, Any]:
    assert workload.script
    torch.manual_seed(0)
    engine, task = CountingEngine(workload), ScriptedTask([workload.script], workload.problems)
    with task.environments() as environments:
        rollout = esopt.Rollout(engine, task, environments, esopt.SamplingConfig(max_tokens=4096, temperature=0))
        rollout.play([None] * workload.members, task.training_problems(0, 0, workload.problems), 0)
    return {
        "model": workload.model,
        "memory_gb": workload.memory_gb,
        "most_rows": engine.most_rows,
        "decode_steps": engine.decode_steps,
        "computed_tokens": rollout.computed_tokens,
        "weight_bytes": engine.sizes.weight_bytes,
        "peak_cache_bytes": engine.peak_cache_bytes,
        "estimated_peak_bytes": engine.peak_bytes,
        "estimated_seconds": round(engine.seconds, 1),
    }


def main() -> None:
    paper, rows = SCALES["paper"], []
    chosen = [(name, paper[name]) for name in WORKLOADS]
    chosen += [("sudoku_by_rows", replace(paper["sudoku"], rows=most, cache_gb=60)) for most in (8, 16, 32, 64, 256)]
    for name, workload in chosen:
        rows.append({"workload": name} | count(workload) | {"commit": provenance("cpu")["commit"]})
        print(rows[-1], flush=True)
    esopt.write_rows(ROOT / "results/efficiency/counted.csv", rows)


if __name__ == "__main__":
    main()
