"""RMS norm with each token's own member's gains."""

import triton
import triton.language as tl
from torch import Tensor

from esopt.engines.transformers.batch import Owners
from esopt.engines.transformers.kernels.common import member_stride


def normalise(x: Tensor, gains: Tensor, offset: int, eps: float, gate: Tensor | None, owners: Owners) -> Tensor:
    width = x.shape[-1]
    rows, out = x.reshape(-1, width), x.new_empty(x.shape)
    columns = triton.next_power_of_2(width)
    height = max(2048 // columns, 1)
    _normalise[triton.cdiv(len(rows), height),](
        rows, gains, gate, owners.members, out, len(rows), rows.stride(0), member_stride(gains), float(offset), eps,
        len(rows) // len(x), width, height, columns,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["members"])
def _normalise(
    x: tl.tensor, gains: tl.tensor, gate: tl.tensor, members: tl.tensor, out: tl.tensor,
    count: tl.tensor, row_stride: tl.tensor, gain_stride: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    real = (rows < count) & (columns < WIDTH)
    member = tl.load(members + rows // HEADS, rows < count, 0)
    wide = tl.load(x + rows * row_stride + columns, real, 0.0).to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    wide *= tl.load(gains + member * gain_stride + columns, real) + offset
    if gate is not None:
        z = tl.load(gate + rows * WIDTH + columns, real, 0.0).to(tl.float32)
        wide *= z * tl.sigmoid(z)
    tl.store(out + rows * WIDTH + columns, wide, real)
