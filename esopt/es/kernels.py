"""The Triton twin of `noise`'s sum of Gaussians, to the bit. It keeps every intermediate in registers."""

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
