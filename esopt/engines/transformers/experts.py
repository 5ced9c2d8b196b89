"""The experts of a mixture, for many members at once. transformers stacks their matrices: [experts, rows, columns]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from esopt.engines.transformers.batch import Owners
from esopt.engines.transformers.population import Population


def are_plain_experts(module: Any) -> bool:
    """Whether the module is transformers' usual one, with only the stacks `gate_up_proj` and `down_proj`."""
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    return getattr(module, "has_gate", False) and not any(getattr(module, flag, False) for flag in unusual)


def experts_forward(
    module: Any, names: dict[int, str], population: Population, owners_of: Callable[[int], Owners | None]
) -> Callable[..., Tensor]:
    """To replace the module's `forward`. `names` gives each parameter's stored name by its id."""
    gate_up, down = names[id(module.gate_up_proj)], names[id(module.down_proj)]
    every_expert = torch.arange(len(module.down_proj), device=module.down_proj.device)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden], and each token's experts and their shares, both [tokens, k]."""
        owners = owners_of(len(hidden_states))
        assert owners is not None
        experts, order = top_k_index.flatten().sort(stable=True)
        tokens = order // top_k_index.shape[1]
        routing = experts, torch.searchsorted(experts, every_expert, right=True, out_int32=True), owners.members[tokens]
        gated = module._apply_gate(population.multiply_stack(gate_up, hidden_states[tokens], *routing))
        outputs = population.multiply_stack(down, gated, *routing)
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, top_k_index.shape)
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    return forward
