"""The arithmetic of the stand-in layers in plain PyTorch. `kernels` has a twin of each public function below `linear`.

Activations are packed, [tokens, ...]. Small tensors come as [members, ...], or [1, ...] where all tokens share one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu, softplus

from esopt.engines.transformers.batch import Batch, Owners
from esopt.es.noise import Factors, Window


def per_token(values: Tensor, owners: Owners) -> Tensor:
    """[members or 1, n] -> [tokens or 1, n]"""
    if len(values) == 1:
        return values
    return (
        linear(owners.one_hot, values.T) if values.is_cpu and owners.dtype == torch.float32 else values[owners.members]
    )


def tokens_run_fastest(x: Tensor) -> bool:
    """Whether activations are stored transposed. In float32 on a CPU, that makes the products faster."""
    return x.is_cpu and x.dtype == torch.float32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return (weight @ x.T).T if tokens_run_fastest(x) else x @ weight.T


def multiply_twice(x: Tensor, weight: Tensor, windows: Sequence[Window], sigma: Tensor, owners: Owners) -> Tensor:
    """y = x W^T + sigma * ((x * s) E^T) * r for the first len(x) tokens. One-hot products pick each token's signs."""
    y, one_hot = linear(x, weight), owners.one_hot[: len(x)]
    for rows, gaussian, row_signs, column_signs in windows:
        flipped = linear(one_hot, column_signs.T).mul_(x)
        y[:, rows].addcmul_(linear(flipped, gaussian), linear(one_hot, row_signs.T), value=sigma.item())
    return y


def form(weight: Tensor, window: Window, sigma: Tensor, member: int, out: Tensor) -> None:
    """Write the window's rows of one member's matrix."""
    rows, gaussian, row_signs, column_signs = window
    torch.mul(gaussian, column_signs[member], out=out[rows])
    torch.addcmul(weight[rows], out[rows], row_signs[member, :, None], value=sigma.item(), out=out[rows])


def add_low_rank(y: Tensor, x: Tensor, factors: Factors, owners: Owners) -> Tensor:
    """y += (x s) r^T for the first len(x) tokens. Each is projected on every member's s, and keeps its own."""
    projected = linear(x, factors.right.flatten(0, 1))
    projected.unflatten(1, factors.right.shape[:2]).mul_(owners.one_hot[: len(x), :, None])
    return y.addmm_(projected, factors.left.flatten(0, 1))


def form_low_rank(weight: Tensor, factors: Factors, member: int, out: Tensor) -> None:
    torch.addmm(weight, factors.left[member].T, factors.right[member], out=out)


def gated(
    gate: Tensor, up: Tensor, x: Tensor, gate_factors: Factors | None, up_factors: Factors | None, owners: Owners
) -> Tensor:
    """silu(gate) * up, in place of `gate`. Either product of x first gains the low-rank noise that it has."""
    gate = add_low_rank(gate, x, gate_factors, owners) if gate_factors else gate
    return silu(gate, inplace=True).mul_(add_low_rank(up, x, up_factors, owners) if up_factors else up)


def normalise(x: Tensor, gains: Tensor, offset: int, eps: float, gate: Tensor | None, owners: Owners) -> Tensor:
    """RMS norm of [tokens, n] or [tokens, heads, n], times `gains + offset`, and times silu(gate) if there is one."""
    gain = per_token(gains, owners)
    gain = gain + offset if offset else gain
    wide = x.float()
    normalised = wide * wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    normalised.mul_(gain if x.ndim == 2 else gain[:, None])
    return (normalised if gate is None else normalised.mul_(silu(gate.float()))).to(x.dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, batch: Batch, window: int | None) -> Tensor:
    """Causal attention of [tokens, heads, d] to the cache's [slots, key heads, d], over a `window` of tokens or all."""
    queries = queries.contiguous()
    mixed = torch.empty_like(queries)
    for group in batch.groups:
        # The query heads that share a key head attend as extra tokens, so keys and values are never repeated.
        folded = _rows(queries, group.tokens).unflatten(2, (keys.shape[1], -1)).permute(0, 2, 3, 1, 4)
        sharing, width = folded.shape[2:4]  # of [R, key heads, sharing, Q, d]
        attended = scaled_dot_product_attention(
            folded.flatten(2, 3),
            _rows(keys, group.context).transpose(1, 2),
            _rows(values, group.context).transpose(1, 2),
            attn_mask=group.mask(sharing, queries.dtype, window),
            scale=scale,
        )
        group.unpad(attended.unflatten(2, (sharing, width)).permute(0, 3, 1, 2, 4).flatten(2, 3), mixed)
    return mixed


def convolve(inputs: Tensor, filters: Tensor, recent: Tensor, batch: Batch) -> Tensor:
    """silu of [tokens, channels] causally convolved with [members, channels, K]. Updates [slots, K - 1, channels]."""
    convolved = inputs.new_empty(inputs.shape)
    for group in batch.groups:
        extended = torch.cat([recent[group.states_before], _rows(inputs, group.tokens)], dim=1)
        last = group.lengths[:, None] + torch.arange(recent.shape[1], device=inputs.device)
        recent[group.states_after] = extended.take_along_dim(last[..., None], dim=1)
        total = torch.zeros(*group.tokens.shape, inputs.shape[1], device=inputs.device)
        for tap, weights in enumerate((filters if len(filters) == 1 else filters[group.members]).unbind(-1)):
            total.addcmul_(extended[:, tap : tap + total.shape[1]], weights[:, None])
        group.unpad(silu(total).to(inputs.dtype), convolved)
    return convolved


def delta_rule(
    inputs: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    """The gated delta rule on queries, keys and values side by side in `inputs`. Updates [slots, heads, d_v, d_k].

    `a` and `b` are [tokens, heads]. A token decays the state by exp(-exp(a_log) * softplus(a + dt_bias)), and
    writes to it with strength sigmoid(b). Returns [tokens, heads, d_v].
    """
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen  # these use fla-core's kernels if installed

    _, heads, value_size, key_size = states.shape
    key_width = (inputs.shape[1] - heads * value_size) // 2
    log_decay = -per_token(a_log, batch.owners).exp() * softplus(a.float() + per_token(dt_bias, batch.owners))
    mixed = inputs.new_empty(len(inputs), heads, value_size)
    for group in batch.groups:
        query, key, value = _rows(inputs, group.tokens).split([key_width, key_width, heads * value_size], dim=-1)
        query, key = (
            x.unflatten(-1, (-1, key_size)).repeat_interleave(heads * key_size // key_width, dim=2)
            for x in (query, key)
        )
        real = group.is_real[..., None]  # padding neither writes to the state nor decays it
        rule = qwen.torch_recurrent_gated_delta_rule if real.shape[1] == 1 else qwen.torch_chunk_gated_delta_rule
        outputs, state = rule(
            query,
            key,
            value.unflatten(-1, (heads, -1)),
            g=_rows(log_decay, group.tokens) * real,
            beta=_rows(b, group.tokens).sigmoid() * real,
            initial_state=states[group.states_before].mT,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        states[group.states_after] = state.mT
        group.unpad(outputs, mixed)
    return mixed


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """table[index], which `index_select` does faster."""
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)
