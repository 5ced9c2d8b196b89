"""Shared noise in the linear layers. The products are cuBLAS's; the kernels apply the signs around them."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from esopt.engines.transformers.batch import Owners
from esopt.es.noise import Window

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(256)  # of a tile


def multiply_twice(x: Tensor, weight: Tensor, windows: Sequence[Window], sigma: Tensor, owners: Owners) -> Tensor:
    x, (tokens, width) = x.contiguous(), x.shape
    # Neither product of a decode step fills the GPU, so in a graph they run side by side.
    side = _side_stream(x.device) if x.is_cuda and torch.cuda.is_current_stream_capturing() else None
    try:
        if side:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side) if side else nullcontext():
            y = x @ weight.T
        flipped = torch.empty_like(x)
        for rows, gaussian, row_signs, column_signs in windows:
            height = len(gaussian)
            _flip[_tiles(tokens, width)](x, column_signs, owners.members, flipped, tokens, width)
            product = x.new_empty(tokens, -(-height // 16) * 16)  # cuBLAS is slower on rows that are not aligned
            torch.mm(flipped, gaussian.T, out=product[:, :height])
            if side:
                torch.cuda.current_stream().wait_stream(side)
            _add_flipped[_tiles(tokens, height)](
                y[:, rows], product, row_signs, owners.members, sigma, tokens, height, y.stride(0), product.stride(0)
            )
    except torch.OutOfMemoryError:
        if side:  # a recording that ends with a stream still forked fails, and its error would hide this one
            torch.cuda.current_stream().wait_stream(side)
        raise
    return y


def form(weight: Tensor, window: Window, sigma: Tensor, member: int, out: Tensor) -> None:
    rows, gaussian, row_signs, column_signs = window
    _form[_tiles(*gaussian.shape)](
        weight[rows], gaussian, row_signs[member], column_signs[member], sigma, out[rows], *gaussian.shape
    )


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _tiles(height: int, width: int) -> tuple[int, int]:
    return -(-height // ROWS.value), -(-width // COLUMNS.value)


@triton.jit
def _tile(height: tl.tensor, width: tl.tensor) -> tuple:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, (rows < height) & (columns < width)


@triton.jit(do_not_specialize=["height"], do_not_specialize_on_alignment=["members"])
def _flip(
    x: tl.tensor, signs: tl.tensor, members: tl.tensor, out: tl.tensor, height: tl.tensor, width: tl.tensor
) -> None:
    rows, columns, real = _tile(height, width)
    sign = tl.load(signs + tl.load(members + rows, rows < height, 0) * width + columns, real)
    tl.store(out + rows * width + columns, tl.load(x + rows * width + columns, real) * sign, real)


@triton.jit(do_not_specialize=["height"], do_not_specialize_on_alignment=["members"])
def _add_flipped(
    y: tl.tensor, product: tl.tensor, signs: tl.tensor, members: tl.tensor, sigma: tl.tensor,
    height: tl.tensor, width: tl.tensor, y_stride: tl.tensor, product_stride: tl.tensor,
) -> None:  # fmt: skip
    rows, columns, real = _tile(height, width)
    sign = tl.load(signs + tl.load(members + rows, rows < height, 0) * width + columns, real)
    noise = tl.load(product + rows * product_stride + columns, real) * sign
    y += rows * y_stride + columns
    tl.store(y, tl.load(y, real).to(tl.float32) + tl.load(sigma) * noise.to(tl.float32), real)


@triton.jit(do_not_specialize=["height"], do_not_specialize_on_alignment=["row_signs"])
def _form(
    weight: tl.tensor, gaussian: tl.tensor, row_signs: tl.tensor, column_signs: tl.tensor, sigma: tl.tensor,
    out: tl.tensor, height: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    rows, columns, real = _tile(height, width)
    places = rows * width + columns
    sign = tl.load(row_signs + rows, rows < height) * tl.load(column_signs + columns, columns < width)
    noise = (tl.load(gaussian + places, real) * sign).to(tl.float32)
    tl.store(out + places, tl.load(weight + places, real).to(tl.float32) + tl.load(sigma) * noise, real)
