"""Passes over a row that is a tree, or is very long.

A template may drop a part of a turn from later prompts, as Qwen's drop the thinking block. The episode is then a trunk,
the last turn's text, with a branch for each earlier reply. A token sees the trunk up to its fork, and its own branch.

    row:   trunk ... ... ... | branch 1 | branch 2 | ...

Recurrent layers and MLPs go through such a row a stretch at a time, and each stretch is computed again for its backward
pass, so that their activations do not grow with the row.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, scaled_dot_product_attention, silu, softplus
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

ATTENTION = "esopt_branching"
ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")
STRETCH = 2048  # tokens
LONGEST_ON_DEVICE = 32_768  # of a longer row, each layer's input waits for the backward pass in host memory


class Branch(NamedTuple):
    fork: int  # the tokens of the trunk that come before it
    place: slice  # in the row


class Tree(NamedTuple):
    trunk: int  # its length
    branches: list[Branch]


def can_branch(model: Any) -> bool:
    config = model.config
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    varies = config.model_type in ARCHITECTURES and config.rope_parameters["rope_type"] in ("dynamic", "longrope")
    return config.model_type in ARCHITECTURES and not (has_window or varies)


@contextmanager
def following(tree: Tree | None, backbone: Any) -> Iterator[None]:
    """Inside, the backbone reads its one row as this tree. A backward pass belongs inside too, since it recomputes."""
    if tree is None:
        yield
        return
    AttentionInterface.register(ATTENTION, _attention)
    spans = [range(tree.trunk), *(range(fork, fork + place.stop - place.start) for fork, place in tree.branches)]
    given = {"position_ids": torch.tensor([[position for span in spans for position in span]], device=backbone.device)}
    with ExitStack() as stack:
        stack.callback(setattr, backbone.config, "_attn_implementation", backbone.config._attn_implementation)
        backbone.config._attn_implementation = ATTENTION
        stack.enter_context(backbone.register_forward_pre_hook(lambda _, a, k: (a, k | given), with_kwargs=True))
        if sum(map(len, spans)) > LONGEST_ON_DEVICE:
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        for layer in backbone.layers:
            added: list[tuple[Any, str, Any]] = [(layer.mlp, "forward", partial(_in_stretches, layer.mlp.forward))]
            if hasattr(layer, "linear_attn"):
                added.append((layer.linear_attn, "forward", partial(_recur, layer.linear_attn, tree)))
            else:
                added.append((layer.self_attn, "tree", tree))
            for module, name, value in added:
                setattr(module, name, value)
                stack.callback(delattr, module, name)
        yield


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """In transformers' attention interface: [1, heads, tokens, d] three times -> [1, tokens, heads, d]."""
    attend: Callable[..., Tensor] = partial(scaled_dot_product_attention, scale=module.scaling)
    trunk, branches = module.tree
    sharing = query.shape[1] // key.shape[1]

    def along(fork: int, place: slice) -> Tensor:
        seen = (torch.cat([x[:, :, :fork], x[:, :, place]], 2).repeat_interleave(sharing, 1) for x in (key, value))
        length = place.stop - place.start
        visible = torch.ones(length, fork + length, dtype=torch.bool, device=key.device).tril(fork)
        return attend(query[:, :, place], *seen, attn_mask=visible)

    parts = [attend(*(x[:, :, :trunk] for x in (query, key, value)), is_causal=True, enable_gqa=True)]
    parts += [_recomputed(along, *branch) for branch in branches]
    return torch.cat(parts, 2).transpose(1, 2), None


def _in_stretches(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return torch.cat([_recomputed(forward, stretch) for stretch in hidden.split(STRETCH, 1)], 1)


def _recur(layer: Any, tree: Tree, hidden_states: Tensor, **_: Any) -> Tensor:
    """Qwen3.5's gated delta net. Each branch starts from the state at its fork."""
    edges = sorted({*range(0, tree.trunk, STRETCH), *(fork for fork, _ in tree.branches), tree.trunk})
    sizes = [stop - start for start, stop in pairwise(edges)] + [b.place.stop - b.place.start for b in tree.branches]
    pieces = iter(hidden_states.split(sizes, 1))
    states = {0: (hidden_states.new_zeros(1, layer.conv_dim, layer.conv_kernel_size - 1), None)}
    outputs = []
    for start, stop in pairwise(edges):
        output, states[stop] = _recomputed(_delta_net, layer, next(pieces), *states[start])
        outputs.append(output)
    for branch, piece in zip(tree.branches, pieces, strict=True):
        state = states[branch.fork]
        for stretch in piece.split(STRETCH, 1):
            output, state = _recomputed(_delta_net, layer, stretch, *state)
            outputs.append(output)
    return torch.cat(outputs, 1)


def _delta_net(
    layer: Any, hidden: Tensor, recent: Tensor, state: Tensor | None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """`recent` is the convolution's last inputs, [1, channels, K - 1]. Returns the output, and the new pair."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule  # fla-core's, if installed

    inputs = torch.cat([recent, layer.in_proj_qkv(hidden).mT], 2)
    mixed = silu(conv1d(inputs, layer.conv1d.weight, groups=layer.conv_dim)).mT
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    sharing = layer.num_v_heads // layer.num_k_heads
    output, state = torch_chunk_gated_delta_rule(
        *(x.unflatten(2, (layer.num_k_heads, -1)).repeat_interleave(sharing, 2) for x in (query, key)),
        value.unflatten(2, (layer.num_v_heads, -1)),
        g=-layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias),
        beta=layer.in_proj_b(hidden).sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    gated = layer.norm(*(x.reshape(-1, layer.head_v_dim) for x in (output, layer.in_proj_z(hidden))))
    return layer.out_proj(gated.view(1, hidden.shape[1], -1)), (inputs[..., -recent.shape[2] :].clone(), state)


def _recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    return checkpoint(function, *arguments, use_reentrant=False) if torch.is_grad_enabled() else function(*arguments)
