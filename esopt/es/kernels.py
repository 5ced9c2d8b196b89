"""Triton twins, to the bit, of two steps of an update. They keep every intermediate in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


def weighted_gaussians(keys: Tensor, weights: Tensor, quantiles: Tensor, part: slice) -> Tensor:
    total = torch.empty(part.stop - part.start, device=keys.device)
    _weighted_gaussians[triton.cdiv(len(total), BLOCK),](
        keys, weights, quantiles, total, len(keys), part.start, len(total), BLOCK, enable_fp_fusion=False
    )
    return total


@triton.jit(do_not_specialize=["members", "start"])
def _weighted_gaussians(
    keys: tl.tensor, weights: tl.tensor, quantiles: tl.tensor, out: tl.tensor,
    members: tl.tensor, start: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = places.to(tl.uint64) + start.to(tl.uint64)
    counters = ((index >> 2) + 1) * 0x9E3779B97F4A7C15
    total = tl.zeros([BLOCK], tl.float32)
    for member in range(members):
        words = counters + tl.load(keys + member).to(tl.uint64)
        words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
        words = (words ^ (words >> 27)) * 0x94D049BB133111EB
        ranks = (((words ^ (words >> 31)) >> ((index & 3) * 16)).to(tl.int32) & 0xFFFF) ^ 0x8000
        total += tl.load(quantiles + ranks).to(tl.float32) * tl.load(weights + member)
    tl.store(out + places, total, places < count)


def add_to_master(upper: Tensor, residual: Tensor, step: Tensor) -> None:
    """`Weights._add`. The residual stays in pinned host memory, so the bus carries it both ways at once."""
    _add_to_master[triton.cdiv(len(step), BLOCK),](upper, residual, step, len(step), BLOCK)


@triton.jit
def _add_to_master(
    upper: tl.tensor, residual: tl.tensor, step: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = places < count
    bits = (tl.load(upper + places, real).to(tl.int32) << 16) + tl.load(residual + places, real).to(tl.int32)
    bits = (bits.to(tl.float32, bitcast=True) + tl.load(step + places, real)).to(tl.int32, bitcast=True)
    tl.store(residual + places, bits.to(tl.int16), real)
    tl.store(upper + places, ((bits + 0x8000) >> 16).to(tl.int16), real)
