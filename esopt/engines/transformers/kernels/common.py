"""What the kernels share. Their arguments are annotated as Triton reads them: only `tl.constexpr` is compiled in."""

import triton
import triton.language as tl
from torch import Tensor


def block(size: int) -> int:
    """The smallest side of a tile that holds `size` and that `tl.dot` takes."""
    return max(triton.next_power_of_2(size), 16)


def member_stride(small: Tensor) -> int:
    return small.stride(0) if len(small) > 1 else 0


@triton.jit
def read_chunk(table: tl.tensor, index: tl.tensor) -> tuple:
    """A row of `Batch.table`: start, length, context start, context length, member, state before, state after."""
    row = table + 7 * index
    length, context_length = tl.load(row + 1).to(tl.int32), tl.load(row + 3).to(tl.int32)
    return tl.load(row), length, tl.load(row + 2), context_length, tl.load(row + 4), tl.load(row + 5), tl.load(row + 6)
