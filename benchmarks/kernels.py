"""python -m benchmarks.kernels [out=DIR]: each Triton kernel beside its plain twin, on one layer of Qwen3.5-4B."""

import math
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from esopt import Member
from esopt.engines.transformers import kernels, operations
from esopt.engines.transformers.batch import Batch, Chunk
from esopt.es.noise import Factors, Noise, Window
from esopt.io import write_rows
from experiments.command import ROOT, Arguments, run
from experiments.results import provenance

MEMBERS, CONTEXT, HIDDEN, MLP = 16, 700, 2560, 9216
PASSES = {"decode": (256, 1), "prefill": (30, 544)}  # chunks, and tokens of each: as in Sudoku


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def calls(chunks: int, length: int) -> dict[str, tuple[Any, ...]]:
    """The arguments of each operation."""
    contexts = [array("i", range(row * CONTEXT, (row + 1) * CONTEXT)) for row in range(chunks)]
    rows = [Chunk(row % MEMBERS, [0] * length, [0] * length, contexts[row], row + 1, row + 1) for row in range(chunks)]
    batch, tokens, wide = Batch(rows, math.inf, MEMBERS, random(1)), chunks * length, partial(random, dtype=torch.float)
    x, weight, inputs, sigma = random(tokens, HIDDEN), random(MLP, HIDDEN), random(tokens, 8192), torch.tensor(1e-3)
    window = Window(slice(0, MLP), random(MLP, HIDDEN), random(MEMBERS, MLP).sign(), random(MEMBERS, HIDDEN).sign())
    states = wide(chunks + 1, 32, 128, 128)
    factors = Factors(random(MEMBERS, 1, MLP) * 1e-3, random(MEMBERS, 1, HIDDEN))
    return {
        "add_low_rank": (random(tokens, MLP), x, factors, batch.owners),
        "gated": (*random(2, tokens, MLP), x, factors, factors, batch.owners),
        "form_low_rank": (weight, factors, 0, torch.empty_like(weight)),
        "normalise": (x, wide(MEMBERS, HIDDEN), 1, 1e-6, None, batch.owners),
        "attend": (random(tokens, 16, 256), *random(2, chunks * CONTEXT, 4, 256), 1 / 16, batch, None),
        "convolve": (inputs, wide(MEMBERS, 8192, 4), random(chunks + 1, 3, 8192), batch),
        "delta_rule": (inputs, *random(2, tokens, 32), *wide(2, MEMBERS, 32), states, batch),
        "multiply_twice": (x, weight, [window], sigma, batch.owners),
        "form": (weight, window, sigma, 0, torch.empty_like(weight)),
    }


def pairs() -> Iterator[tuple[str, str, Callable[[], object], Callable[[], object]]]:
    for kind, sizes in PASSES.items():
        for name, given in calls(*sizes).items():
            on_device = [value.cuda() if isinstance(value, Tensor) else value for value in given]
            if (name, kind) not in (("form", "decode"), ("form_low_rank", "decode"), ("multiply_twice", "prefill")):
                plain, kernel = getattr(operations, name), getattr(kernels, name)
                yield name, kind, partial(plain, *given), partial(kernel, *on_device)

    def update(fused: bool) -> object:
        noise, members = Noise(torch.device("cuda"), torch.bfloat16, fused), [Member(seed, 1) for seed in range(32)]
        return list(noise.weighted_sum(members, [1.0] * 32, "w", torch.Size([MLP, HIDDEN])))

    yield "weighted_gaussians", "update", partial(update, False), partial(update, True)


def main() -> None:
    path, rows = Arguments(out=str(ROOT / "results/efficiency")).path("out") / "kernels.csv", []
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    for name, kind, *both in pairs():
        plain, kernel = (round(do_bench(call, return_mode="median"), 4) for call in both)
        print(f"{name}, {kind}: plain {plain} ms, kernel {kernel} ms")
        rows.append({"operation": name, "pass": kind, "plain_ms": plain, "kernel_ms": kernel} | provenance("cuda"))
    write_rows(path, rows)


if __name__ == "__main__":
    run(main)
