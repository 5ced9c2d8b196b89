"""The gated delta rule (arXiv 2412.06464), with each chunk's state read from its slot and written to its slot.

For each token, with q and k of length 1, decay exp(g) and strength beta:

    S = exp(g) S        u = beta (v - S k)        S += u k^T        output = S q / sqrt(d_k)

A program serves one chunk, one head and some rows of S. As the left factor of its products, S stays in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from esopt.engines.transformers.batch import Batch
from esopt.engines.transformers.kernels.common import block, member_stride, read_chunk

# Tokens at a time (as a power of 2), rows of S, and warps of a program.
DECODING, PREFILLING = (0, 32, 4), (4, 64, 4)
EPS = tl.constexpr(1e-6)


def delta_rule(
    inputs: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    _, heads, value_size, key_size = states.shape
    key_heads = (inputs.shape[1] - heads * value_size) // (2 * key_size)
    out = inputs.new_empty(len(inputs), heads, value_size)
    levels, rows, warps = DECODING if batch.longest == 1 else PREFILLING
    rows = min(rows, block(value_size))
    _delta_rule[triton.cdiv(value_size, rows), heads, len(batch.table)](
        inputs, a, b, a_log, dt_bias, states, batch.table, out, member_stride(a_log),
        heads, key_heads, key_size, value_size, block(key_size), rows, levels,
        "tf32x3" if inputs.dtype == torch.float32 else "tf32", num_warps=warps, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["table"])
def _delta_rule(
    inputs: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, states: tl.tensor,
    table: tl.tensor, out: tl.tensor, small_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    STATE_COLUMNS: tl.constexpr, STATE_ROWS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    start, length, _, _, member, before, after = read_chunk(table, tl.program_id(2))
    if after == 0:  # a filler: slot 0 stays zero
        return
    head = tl.program_id(1)
    i, j = tl.arange(0, STATE_COLUMNS), tl.program_id(0) * STATE_ROWS + tl.arange(0, STATE_ROWS)
    in_key, in_value = i < KEY_SIZE, j < VALUE_SIZE
    cells, in_state = (head * VALUE_SIZE + j[:, None]) * KEY_SIZE + i[None, :], in_value[:, None] & in_key[None, :]
    state = tl.load(states + before * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, in_state, 0.0)
    rate = -tl.exp(tl.load(a_log + member * small_stride + head))
    bias = tl.load(dt_bias + member * small_stride + head)

    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_SIZE
    queries = inputs + start * WIDTH + head // (HEADS // KEY_HEADS) * KEY_SIZE + i
    values = inputs + start * WIDTH + 2 * KEY_WIDTH + head * VALUE_SIZE + j
    a += start * HEADS + head
    b += start * HEADS + head
    outputs = out + (start * HEADS + head) * VALUE_SIZE + j
    if LEVELS == 0:
        q, k = tl.load(queries, in_key, 0.0), tl.load(queries + KEY_WIDTH, in_key, 0.0)
        q, k = _unit(q)[None, :], _unit(k)[None, :]
        state *= tl.exp(rate * _softplus(tl.load(a) + bias))
        u = tl.sigmoid(tl.load(b).to(tl.float32)) * (tl.load(values, in_value, 0.0) - tl.sum(state * k, 1))
        state += u[:, None] * k
        tl.store(outputs, tl.sum(state * q, 1) * KEY_SIZE**-0.5, in_value)
    else:
        for first in range(0, length, 1 << LEVELS):
            tokens = first + tl.arange(0, 1 << LEVELS)
            real, rows, columns = tokens < length, tokens[:, None], tokens[None, :]
            q = tl.load(queries[None, :] + rows * WIDTH, real[:, None] & in_key[None, :], 0.0)
            k = tl.load(queries[None, :] + rows * WIDTH + KEY_WIDTH, real[:, None] & in_key[None, :], 0.0)
            v = tl.load(values[:, None] + columns * WIDTH, in_value[:, None] & real[None, :], 0.0)
            g = tl.where(real, rate * _softplus(tl.load(a + tokens * HEADS, real, 0.0) + bias), 0.0)
            beta = tl.sigmoid(tl.load(b + tokens * HEADS, real, 0.0).to(tl.float32))
            mixed, state = _many_tokens(q, k, v, g, beta, state, LEVELS, PRECISION)
            places = outputs[:, None] + columns * (HEADS * VALUE_SIZE)
            tl.store(places, mixed * KEY_SIZE**-0.5, in_value[:, None] & real[None, :])
    tl.store(states + after * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, state, in_state)


@triton.jit
def _many_tokens(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor, state: tl.tensor,
    LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple:  # fmt: skip
    """The rule for T = 2^LEVELS tokens at once. With G = cumsum(g), and D_st = exp(G_t - G_s) for s <= t:

    U = (V - S K^T exp(G)) beta (I + strictly_upper(K K^T * D) beta)^-1         V, U and O have a column a token
    O = S Q^T exp(G) + U (K Q^T * D)
    S = S exp(G_T) + U exp(G_T - G) K

    The lengths of q and k are divided out of the products, which saves rounding them a second time.
    """
    s, t = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    kk, qq = tl.dot(k, tl.trans(k), input_precision=PRECISION), tl.dot(q, tl.trans(q), input_precision=PRECISION)
    k_scale = tl.rsqrt(tl.sum(tl.where(s == t, kk, 0.0), 0) + EPS)
    q_scale = tl.rsqrt(tl.sum(tl.where(s == t, qq, 0.0), 0) + EPS)
    so_far, total = tl.cumsum(g, 0), tl.sum(g, 0)
    decay = tl.exp(tl.where(s <= t, so_far[None, :] - so_far[:, None], float("-inf"))) * k_scale[:, None]
    upper = tl.where(s < t, kk * decay * (beta * k_scale)[None, :], 0.0)
    # Diagonal blocks double in size: [[A, C], [0, B]]^-1 = [[A^-1, -A^-1 C B^-1], [0, B^-1]].
    inverse = tl.where(s == t, 1.0, tl.where((s ^ t) == 1, -upper, 0.0))
    for level in tl.static_range(1, LEVELS):
        corner = tl.dot(inverse, tl.where((s ^ t) >> level == 1, upper, 0.0), input_precision=PRECISION)
        inverse -= tl.dot(corner, inverse, input_precision=PRECISION)

    rounded, reach = state.to(k.dtype), tl.exp(so_far)
    surprise = v - tl.dot(rounded, tl.trans(k), input_precision=PRECISION) * (reach * k_scale)[None, :]
    mixed = tl.dot(rounded, tl.trans(q), input_precision=PRECISION) * reach[None, :]
    u = tl.dot((surprise * beta[None, :]).to(k.dtype), inverse.to(k.dtype), input_precision=PRECISION)
    scores = (tl.dot(k, tl.trans(q), input_precision=PRECISION) * decay).to(k.dtype)
    mixed = tl.dot(u.to(k.dtype), scores, mixed, input_precision=PRECISION)
    written = (u * (tl.exp(total - so_far) * k_scale)[None, :]).to(k.dtype)
    return mixed * q_scale[None, :], tl.dot(written, k, state * tl.exp(total), input_precision=PRECISION)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) + EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
