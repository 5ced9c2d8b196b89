"""The architectures that the packed engine runs, each described by how it differs from Llama.

Each has `embed_tokens`, `rotary_emb`, `layers`, a final RMS `norm` whose class the layers' norms share, and a head.
A layer has `self_attn` or `linear_attn`, and `mlp`. Its own `forward` says how these connect, so the order of norms,
fused projections, sliding windows and experts need no description.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Architecture:
    gain_offset: int = 0  # a norm multiplies by its weight plus this
    heads_first_norms: tuple[str, ...] = ()  # these get [1, heads, tokens, d], where others get the tokens first
    gated_mlp: bool = True  # `mlp` is down_proj(act(gate_proj(x)) * up_proj(x)), which has a faster stand-in
    position_axes: int = 0  # Qwen3.5 has positions in time, height and width, which are equal for text
    rotary_by_layer_type: bool = False
    embedding_scale: Callable[[Any], Tensor | float] | None = None  # from the backbone
    final_logits: Callable[[Any, Tensor], Tensor] | None = None  # from the config and the head's output


def _soft_capped(config: Any, logits: Tensor) -> Tensor:
    return (logits / cap).tanh() * cap if (cap := getattr(config, "final_logit_softcapping", None)) else logits


_GEMMA_3 = Architecture(
    gain_offset=1,
    heads_first_norms=("q_norm", "k_norm"),
    rotary_by_layer_type=True,
    embedding_scale=lambda backbone: backbone.embed_tokens.embed_scale,
    final_logits=_soft_capped,
)

ARCHITECTURES = {  # by the `model_type` of the config
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "granite": Architecture(
        embedding_scale=lambda backbone: backbone.embedding_multiplier,
        final_logits=lambda config, logits: logits / config.logits_scaling,
    ),
    "llama": Architecture(),
    "mistral": Architecture(),
    "olmo2": Architecture(),
    "phi3": Architecture(gated_mlp=False),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen3_moe": Architecture(gated_mlp=False),
    "qwen3_5_text": Architecture(gain_offset=1, position_axes=3),
    "qwen3_5_moe_text": Architecture(gain_offset=1, position_axes=3, gated_mlp=False),
    "smollm3": Architecture(),
}


def architecture_of(config: Any) -> Architecture | None:
    """None if the model is not one of these, or if its cached keys do not stay valid as a text grows."""
    bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", False)
    return None if bidirectional or rotary_changes_at(config) else ARCHITECTURES.get(config.model_type)


def rotary_changes_at(config: Any) -> int | None:
    """The length of text beyond which the rotary embedding of every token changes, if there is one."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    for rotary in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if rotary.get("rope_type") in ("dynamic", "longrope"):
            return rotary.get("original_max_position_embeddings", config.max_position_embeddings)
    return None
