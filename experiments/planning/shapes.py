"""The shapes of the papers' models, so that a plan needs neither a download nor a key."""

from typing import Any

import transformers


def qwen3_5(layers: int, hidden: int, mlp: int, heads: int, value_heads: int, tied: bool, **more: Any) -> Any:
    settings: dict[str, Any] = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262_144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }
    return _dense("qwen3_5_text", 248_320, layers, hidden, mlp, heads, 4, tied, **settings | more)


def _dense(
    kind: str, vocabulary: int, layers: int, hidden: int, mlp: int, heads: int, key_heads: int, tied: bool, **more: Any
) -> Any:
    sizes = {"vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": tied}
    return transformers.AutoConfig.for_model(kind, **sizes | more)


SHAPES = {
    "Qwen/Qwen3.5-4B": qwen3_5(32, 2560, 9216, 16, 32, True),
    "Qwen/Qwen3.5-9B": qwen3_5(32, 4096, 12288, 16, 32, False),
    "Qwen/Qwen3.5-27B": qwen3_5(64, 5120, 17408, 24, 48, False),
    "Qwen/Qwen2.5-0.5B-Instruct": _dense("qwen2", 151_936, 24, 896, 4864, 14, 2, True),
    "Qwen/Qwen2.5-1.5B-Instruct": _dense("qwen2", 151_936, 28, 1536, 8960, 12, 2, True),
    "Qwen/Qwen2.5-3B-Instruct": _dense("qwen2", 151_936, 36, 2048, 11008, 16, 2, True),
    "Qwen/Qwen2.5-7B-Instruct": _dense("qwen2", 152_064, 28, 3584, 18944, 28, 4, False),
    "Qwen/Qwen3-Embedding-4B": _dense("qwen3", 151_665, 36, 2560, 9728, 32, 8, True),
    "meta-llama/Llama-3.2-1B-Instruct": _dense("llama", 128_256, 16, 2048, 8192, 32, 8, True),
    "meta-llama/Llama-3.2-3B-Instruct": _dense("llama", 128_256, 28, 3072, 8192, 24, 8, True),
    "meta-llama/Llama-3.1-8B-Instruct": _dense("llama", 128_256, 32, 4096, 14336, 32, 8, False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _dense("llama", 49_152, 30, 576, 1536, 9, 3, True),
}
