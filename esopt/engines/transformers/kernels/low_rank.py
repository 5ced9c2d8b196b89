"""Low-rank noise in the linear layers: y += (x s) r^T, with each token's own member's factors r and s.

A program serves one token and some of its outputs. It works out x s for itself, since in a decode step another launch
would cost more than that.
"""

import triton
import triton.language as tl
from torch import Tensor

from esopt.engines.transformers.batch import Owners
from esopt.es.noise import Factors

TILE, WARPS = 4096, 8  # the numbers of a factor that a program holds at a time


def add_low_rank(y: Tensor, x: Tensor, factors: Factors, owners: Owners) -> Tensor:
    return _launch(y, None, x, factors, None, owners)


def gated(
    gate: Tensor, up: Tensor, x: Tensor, gate_factors: Factors | None, up_factors: Factors | None, owners: Owners
) -> Tensor:
    return _launch(gate, up, x, gate_factors, up_factors, owners)


def form_low_rank(weight: Tensor, factors: Factors, member: int, out: Tensor) -> None:
    (height, width), rank = weight.shape, factors.left.shape[1]
    _form[triton.cdiv(height, 8), triton.cdiv(width, 512)](
        weight, factors.left[member], factors.right[member], out, height, width, rank, 8, 512
    )


def _launch(
    y: Tensor, up: Tensor | None, x: Tensor, factors: Factors | None, up_factors: Factors | None, owners: Owners
) -> Tensor:
    either = factors or up_factors
    rank = either.left.shape[1] if either else 1
    ranks = triton.next_power_of_2(rank)
    rows, columns = (min(triton.next_power_of_2(tensor.shape[1]), TILE // ranks) for tensor in (y, x))
    _add_noise[len(x) * triton.cdiv(y.shape[1], rows),](
        y, up, x.contiguous(), *(factors or (None, None)), *(up_factors or (None, None)), owners.members,
        y.shape[1], x.shape[1], rank, ranks, rows, columns, num_warps=WARPS,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize_on_alignment=["members"])
def _add_noise(
    y: tl.tensor, up: tl.tensor, x: tl.tensor,
    left: tl.tensor, right: tl.tensor, up_left: tl.tensor, up_right: tl.tensor, members: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `up`, the result is silu(y) * up."""
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    token, rows = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    places, real, member = token * HEIGHT + rows, rows < HEIGHT, tl.load(members + token)
    total = tl.load(y + places, real, 0.0).to(tl.float32)
    if up is not None:
        other = tl.load(up + places, real, 0.0).to(tl.float32)
    if left is not None:
        total += _noise(x + token * WIDTH, left, right, member, rows, HEIGHT, WIDTH, RANK, RANKS, COLUMNS)
    if up_left is not None:
        other += _noise(x + token * WIDTH, up_left, up_right, member, rows, HEIGHT, WIDTH, RANK, RANKS, COLUMNS)
    if up is not None:
        total *= tl.sigmoid(total) * other
    tl.store(y + places, total, real)


@triton.jit
def _noise(
    x: tl.tensor, left: tl.tensor, right: tl.tensor, member: tl.tensor, rows: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ranks = tl.arange(0, RANKS)[:, None]
    pairs, is_pair = member * RANK + ranks, ranks < RANK
    r = tl.load(left + pairs * HEIGHT + rows[None, :], is_pair & (rows < HEIGHT)[None, :], 0.0)
    products = tl.zeros([RANKS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        s = tl.load(right + pairs * WIDTH + columns, is_pair & (columns < WIDTH), 0.0)
        products += tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32) * s.to(tl.float32)
    return tl.sum(tl.sum(products, 1)[:, None] * r.to(tl.float32), 0)


@triton.jit
def _form(
    weight: tl.tensor, left: tl.tensor, right: tl.tensor, out: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    places, real = rows * WIDTH + columns, (rows < HEIGHT) & (columns < WIDTH)
    total = tl.load(weight + places, real).to(tl.float32)
    for pair in range(RANK):
        r = tl.load(left + pair * HEIGHT + rows, rows < HEIGHT).to(tl.float32)
        total += r * tl.load(right + pair * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + places, total, real)
