"""Flash attention over the cache's slots: nothing is gathered, padded or repeated."""

import triton
import triton.language as tl
from torch import Tensor

from esopt.engines.transformers.batch import Batch
from esopt.engines.transformers.kernels.common import block, read_chunk


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, batch: Batch, window: int | None) -> Tensor:
    (_, heads, size), key_heads = queries.shape, keys.shape[1]
    out = queries.new_empty(queries.shape)
    # Tiles of 32 KB of queries and 16 KB of keys fit the shared memory of any recent GPU.
    query_rows, key_rows = (min(max(room // (block(size) * keys.itemsize), 16), 64) for room in (2**15, 2**14))
    query_rows = 16 if batch.longest == 1 else query_rows
    _attend[triton.cdiv(batch.longest * heads // key_heads, query_rows), len(batch.table), key_heads](
        queries, keys, values, batch.table, batch.contexts, out, queries.stride(0), queries.stride(1), scale,
        window or 0, heads, key_heads, size, block(size), query_rows, key_rows,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["table"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, contexts: tl.tensor, out: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, QUERY_ROWS: tl.constexpr, KEY_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are (token, query head) pairs of one chunk that share one key head."""
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    start, length, context_start, context_length, _, _, _ = read_chunk(table, tl.program_id(1))
    first, key_head = tl.program_id(0) * QUERY_ROWS, tl.program_id(2)
    if first >= length * SHARING:
        return
    pairs, columns = (first + tl.arange(0, QUERY_ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    tokens, heads = pairs // SHARING, key_head * SHARING + pairs % SHARING
    real = (tokens < length) & (columns < SIZE)
    query = tl.load(queries + (start + tokens) * token_stride + heads.to(tl.int64) * head_stride + columns, real, 0.0)

    past = context_length - length
    end = tl.minimum(past + (first + QUERY_ROWS - 1) // SHARING + 1, context_length)
    begin = tl.maximum(past + first // SHARING - WINDOW + 1, 0) if WINDOW else 0
    highest = tl.full([QUERY_ROWS], -1e30, tl.float32)  # finite, since a window may hide a whole tile from a row
    total, mixed = tl.zeros([QUERY_ROWS], tl.float32), tl.zeros([QUERY_ROWS, COLUMNS], tl.float32)
    for position in range(begin, end, KEY_ROWS):
        positions = position + tl.arange(0, KEY_ROWS)
        slots = tl.load(contexts + context_start + positions, positions < end, 0).to(tl.int64)
        places = (slots[:, None] * KEY_HEADS + key_head) * SIZE + columns
        cached = (positions < end)[:, None] & (columns < SIZE)
        scores = tl.dot(query, tl.trans(tl.load(keys + places, cached, 0.0)), input_precision="ieee") * scale
        scores = tl.where(positions[None, :] <= past + tokens, scores, float("-inf"))
        if WINDOW:
            scores = tl.where(positions[None, :] > past + tokens - WINDOW, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        shares, kept = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        value = tl.load(values + places, cached, 0.0)
        mixed = tl.dot(shares.to(value.dtype), value, mixed * kept[:, None], input_precision="ieee")
        highest, total = new_highest, total * kept + tl.sum(shares, 1)
    tl.store(out + ((start + tokens) * HEADS + heads) * SIZE + columns, mixed / total[:, None], real)
