"""Stand-ins for the layers that hold weights or mix tokens. Activations are packed: [1, tokens, ...]."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu, softplus

from esopt.engines.transformers.batch import Batch, Group, Owners
from esopt.engines.transformers.population import Population


@dataclass
class Pass:
    """What the layers of one network need to know about the forward pass in progress."""

    population: Population
    batch: Batch = field(init=False)
    owners: Owners = field(init=False)


class Linear(nn.Module):
    def __init__(self, current: Pass, weight: str, bias: str | None) -> None:
        super().__init__()
        self.current, self.weight, self.bias = current, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        population, owners = self.current.population, self.current.owners
        y = population.multiply(self.weight, x[0], owners)
        if self.bias:
            y += population.vector(self.bias, owners)
        return y[None]


class RMSNorm(nn.Module):
    """Of [1, tokens, n] or [1, tokens, heads, n]. Qwen3.5 stores most of its gains less an `offset` of 1."""

    def __init__(self, current: Pass, weight: str, eps: float, offset: int) -> None:
        super().__init__()
        self.current, self.weight, self.eps, self.offset = current, weight, eps, offset

    def forward(self, x: Tensor) -> Tensor:
        gain = self.current.population.vector(self.weight, self.current.owners)
        gain = gain + self.offset if self.offset else gain
        wide = x.float()
        normalised = wide * wide.square().mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        return normalised.mul_(gain if x.ndim == 3 else gain[:, None]).to(x.dtype)


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """In transformers' attention interface: [1, heads, tokens, d] three times -> [1, tokens, heads, d].

    All writes come before any read, so an episode can attend to a prefix that another computes in the same pass.
    """
    batch: Batch = module.current.batch
    keys, values = (batch.cache.tokens.tensors[kind, module.layer_idx] for kind in ("keys", "values"))
    keys.index_copy_(0, batch.writes, key[0].transpose(0, 1))
    values.index_copy_(0, batch.writes, value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1).contiguous()
    mixed = torch.empty_like(queries)
    for group in batch.groups:
        # The query heads that share a key head attend as extra tokens, so keys and values are never repeated.
        folded = _rows(queries, group.tokens).unflatten(2, (keys.shape[1], -1)).permute(0, 2, 3, 1, 4)
        sharing, width = folded.shape[2:4]  # of [R, key heads, sharing, Q, d]
        attended = scaled_dot_product_attention(
            folded.flatten(2, 3),
            _rows(keys, group.context).transpose(1, 2),
            _rows(values, group.context).transpose(1, 2),
            attn_mask=group.visible.repeat(1, sharing, 1)[:, None],
            scale=module.scaling,
        )
        group.unpad(attended.unflatten(2, (sharing, width)).permute(0, 3, 1, 2, 4).flatten(2, 3), mixed)
    return mixed[None], None


class GatedDeltaNet(nn.Module):
    """Qwen3.5's recurrent layer. `layer` has stand-ins for its projections and norm, and `name` is its stored name."""

    def __init__(self, current: Pass, layer: Any, name: str) -> None:
        super().__init__()
        self.current, self.layer, self.name = current, layer, name

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        layer, population, owners = self.layer, self.current.population, self.current.owners
        inputs = layer.in_proj_qkv(hidden_states)[0]
        strength = layer.in_proj_b(hidden_states)[0].sigmoid()
        step = softplus(layer.in_proj_a(hidden_states)[0].float() + population.vector(f"{self.name}.dt_bias", owners))
        log_decay = -population.vector(f"{self.name}.A_log", owners).exp() * step
        mixed = inputs.new_empty(len(inputs), layer.num_v_heads, layer.head_v_dim)
        for group in self.current.batch.groups:
            real = group.is_real[..., None]  # padding neither writes to the state nor decays it
            convolved = self._convolve(_rows(inputs, group.tokens), group)
            group.unpad(
                self._recur(
                    convolved, _rows(log_decay, group.tokens) * real, _rows(strength, group.tokens) * real, group
                ),
                mixed,
            )
        gate = silu(layer.in_proj_z(hidden_states).float())
        return layer.out_proj((layer.norm(mixed[None]).flatten(2) * gate).to(mixed.dtype))

    def _convolve(self, inputs: Tensor, group: Group) -> Tensor:
        """A causal convolution of [R, Q, channels], each row with its own member's kernels."""
        recent = self.current.batch.cache.states.tensors["recent", self.layer.layer_idx]
        kernels = self.current.population.small[f"{self.name}.conv1d.weight"][:, :, 0]
        kernels = kernels if len(kernels) == 1 else kernels[group.members]  # [R or 1, channels, K]
        extended = torch.cat([recent[group.states_before], inputs], dim=1)
        last = group.lengths[:, None] + torch.arange(recent.shape[1], device=inputs.device)
        recent[group.states_after] = extended.take_along_dim(last[..., None], dim=1)
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for tap, kernel in enumerate(kernels.unbind(-1)):
            total.addcmul_(extended[:, tap : tap + inputs.shape[1]], kernel[:, None])
        return silu(total).to(inputs.dtype)

    def _recur(self, inputs: Tensor, log_decay: Tensor, strength: Tensor, group: Group) -> Tensor:
        from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen  # these use fla-core's kernels if installed

        layer = self.layer
        states = self.current.batch.cache.states.tensors["recurrent", layer.layer_idx]
        query, key, value = inputs.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        query, key = (
            x.unflatten(-1, (layer.num_k_heads, -1)).repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=2)
            for x in (query, key)
        )
        rule = qwen.torch_recurrent_gated_delta_rule if inputs.shape[1] == 1 else qwen.torch_chunk_gated_delta_rule
        mixed, states[group.states_after] = rule(
            query,
            key,
            value.unflatten(-1, (layer.num_v_heads, -1)),
            g=log_decay,
            beta=strength,
            initial_state=states[group.states_before],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return mixed


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """table[index], which `index_select` does faster."""
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)
