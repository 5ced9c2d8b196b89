"""Stand-ins for the layers that hold weights or mix tokens. Activations are packed: [1, tokens, ...]."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from esopt.engines.transformers.batch import Batch, Owners
from esopt.engines.transformers.cache import Cache
from esopt.engines.transformers.operations import per_token
from esopt.engines.transformers.population import Population


@dataclass
class Pass:
    """What the layers of one network need to know about the forward pass in progress."""

    operations: ModuleType  # `operations` or `kernels`
    population: Population
    cache: Cache
    batch: Batch = field(init=False)
    owners: Owners = field(init=False)


class Linear(nn.Module):
    def __init__(self, current: Pass, weight: str, bias: str | None) -> None:
        super().__init__()
        self.current, self.weight, self.bias = current, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        population, owners = self.current.population, self.current.owners
        y = population.multiply(self.weight, x.flatten(0, -2), owners)
        if self.bias:
            y += per_token(population.small[self.bias], owners)
        return y.unflatten(0, x.shape[:-1])


class GatedMLP(nn.Module):
    """down(silu(gate(x)) * up(x)). In the last layer, only the output for each chunk's last token is ever read."""

    def __init__(self, current: Pass, gate: str, up: str, down: str, is_last: bool) -> None:
        super().__init__()
        self.current, self.gate, self.up, self.down, self.is_last = current, gate, up, down, is_last

    def forward(self, x: Tensor) -> Tensor:
        batch = self.current.batch
        if self.is_last and batch.longest > 1:
            read = self._apply_to(x[0, batch.last_tokens], batch.last_owners)
            return x.new_zeros(x.shape).index_copy_(1, batch.last_tokens, read[None])
        return self._apply_to(x[0], batch.owners)[None]

    def _apply_to(self, x: Tensor, owners: Owners) -> Tensor:
        population = self.current.population
        return population.multiply(self.down, population.gated(self.gate, self.up, x, owners), owners)


class RMSNorm(nn.Module):
    """It multiplies by its weight plus `offset`."""

    def __init__(self, current: Pass, weight: str, eps: float, offset: int = 0, token_axis: int = 1) -> None:
        super().__init__()
        self.current, self.weight, self.eps, self.offset, self.token_axis = current, weight, eps, offset, token_axis

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        current = self.current
        gains = current.population.small[self.weight]
        x = x.movedim(self.token_axis, 1)[0]
        y = current.operations.normalise(x, gains, self.offset, self.eps, gate, current.owners)
        return y[None].movedim(1, self.token_axis)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, sliding_window: int | None = None, **__: Any
) -> tuple[Tensor, None]:
    """In transformers' attention interface: [1, heads, tokens, d] three times -> [1, tokens, heads, d].

    All writes come before any read, so an episode can attend to a prefix that another computes in the same pass.
    """
    current: Pass = module.current
    keys, values = (current.cache.tokens.tensors[kind, module.layer_idx] for kind in ("keys", "values"))
    keys.index_copy_(0, current.batch.writes, key[0].transpose(0, 1))
    values.index_copy_(0, current.batch.writes, value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1)
    return current.operations.attend(queries, keys, values, module.scaling, current.batch, sliding_window)[None], None


class GatedDeltaNet(nn.Module):
    """Qwen3.5's recurrent layer. `layer` has stand-ins for its projections and norm, and `name` is its stored name."""

    def __init__(self, current: Pass, layer: Any, name: str) -> None:
        super().__init__()
        self.current, self.layer, self.name = current, layer, name

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        layer, current = self.layer, self.current
        filters, a_log, dt_bias = (
            current.population.small[f"{self.name}.{name}"] for name in ("conv1d.weight", "A_log", "dt_bias")
        )
        recent, states = (current.cache.states.tensors[kind, layer.layer_idx] for kind in ("recent", "recurrent"))
        inputs, a, b, gate = (
            project(hidden_states)[0]
            for project in (layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b, layer.in_proj_z)
        )
        inputs = current.operations.convolve(inputs, filters[:, :, 0], recent, current.batch)
        mixed = current.operations.delta_rule(inputs, a, b, a_log, dt_bias, states, current.batch)
        return layer.out_proj(layer.norm(mixed[None], gate.unflatten(1, mixed.shape[1:])).flatten(2))
