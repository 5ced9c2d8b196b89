"""DeltaNet's short causal convolution, with each chunk's own member's filters."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esopt.engines.transformers.batch import Batch
from esopt.engines.transformers.kernels.common import member_stride, read_chunk


def convolve(inputs: Tensor, filters: Tensor, recent: Tensor, batch: Batch) -> Tensor:
    (_, channels, taps), out = filters.shape, torch.empty_like(inputs)
    rows, columns = (1, 512) if batch.longest == 1 else (16, 256)
    _convolve[triton.cdiv(batch.longest, rows), len(batch.table), triton.cdiv(channels, columns)](
        inputs, filters, recent, batch.table, out, member_stride(filters),
        channels, taps, triton.next_power_of_2(taps), rows, columns,
    )  # fmt: skip
    return out


@triton.jit
def _recall(
    inputs: tl.tensor, recent: tl.tensor, tokens: tl.tensor, length: tl.tensor, real: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs at these tokens of a chunk. Token -1 is the last before it."""
    earlier = tl.load(recent + (tokens + TAPS - 1) * CHANNELS, real & (tokens < 0), 0.0)
    return tl.load(inputs + tokens * CHANNELS, real & (tokens >= 0) & (tokens < length), earlier)


@triton.jit(do_not_specialize_on_alignment=["table"])
def _convolve(
    inputs: tl.tensor, filters: tl.tensor, recent: tl.tensor, table: tl.tensor, out: tl.tensor,
    filter_stride: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAP_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    start, length, _, _, member, before, after = read_chunk(table, tl.program_id(1))
    first = tl.program_id(0) * ROWS
    if first >= length:
        return
    tokens = (first + tl.arange(0, ROWS))[:, None]
    channels = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = channels < CHANNELS
    own, old = inputs + start * CHANNELS + channels, recent + before * (TAPS - 1) * CHANNELS + channels
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(filters + member * filter_stride + channels * TAPS + tap, real, 0.0)
        total += weights * _recall(own, old, tokens + (tap + 1 - TAPS), length, real, CHANNELS, TAPS).to(tl.float32)
    tl.store(out + (start + tokens) * CHANNELS + channels, total * tl.sigmoid(total), real & (tokens < length))

    # Only a chunk's first tile reads the old state, so that tile may overwrite it. Slot 0 stays zero.
    if (first == 0) & (after != 0):
        kept = tl.arange(0, TAP_ROWS)[:, None]
        newest = _recall(own, old, length + kept + (1 - TAPS), length, real, CHANNELS, TAPS)
        tl.debug_barrier()
        tl.store(recent + (after * (TAPS - 1) + kept) * CHANNELS + channels, newest, real & (kept < TAPS - 1))
