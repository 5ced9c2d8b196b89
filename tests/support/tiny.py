"""Real architectures at toy sizes, with a byte tokenizer. Their weights are the same on every machine."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from esopt.es.noise import gaussians

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
# Like Qwen3's: a thinking block opens the newest reply only, and is gone from it a turn later.
REWRITING_TEMPLATE = TEMPLATE + "<think>{% if not enable_thinking %}</think>{% endif %}"

SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": 257,
}
HYBRID = SIZES | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "tie_word_embeddings": True,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
BATCHED = ("llama", "qwen2", "qwen3", "qwen3_5")
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONG_ROTARY = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0] * 4}
# More architectures, by name: the model type, and how the config differs from SIZES.
MORE = {
    "qwen2_sliding": ("qwen2", WINDOWS | {"use_sliding_window": True}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "gemma3_text": ("gemma3_text", WINDOWS | {"head_dim": 16, "final_logit_softcapping": 5.0}),
    "phi3": ("phi3", {"sliding_window": 24}),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", WINDOWS | {"use_sliding_window": True, "no_rope_layers": [0, 1]}),
    "granite": (
        "granite",
        {f"{part}_multiplier": 0.7 for part in ("embedding", "residual", "attention")} | {"logits_scaling": 2.0},
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "gemma2": ("gemma2", WINDOWS | {"head_dim": 16}),
    "gpt_neox": ("gpt_neox", {}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "falcon": ("falcon", {}),
    "phi3_long": ("phi3", {"rope_parameters": LONG_ROTARY, "original_max_position_embeddings": 2048}),
    "mamba": ("mamba", {}),
    "rwkv": ("rwkv", {}),
}


def tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )


def _from_table(architecture):
    kind, settings = MORE[architecture]
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"pad_token_id": None} | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def model(architecture):
    t = transformers
    made = {
        "llama": lambda: t.LlamaForCausalLM(t.LlamaConfig(**SIZES, tie_word_embeddings=True)),
        "qwen2": lambda: t.Qwen2ForCausalLM(t.Qwen2Config(**SIZES)),
        "qwen3": lambda: t.Qwen3ForCausalLM(t.Qwen3Config(**SIZES, head_dim=16)),
        "qwen3_5": lambda: t.Qwen3_5ForConditionalGeneration(
            t.Qwen3_5Config(text_config=HYBRID, vision_config=VISION, tie_word_embeddings=True)
        ),
        "gpt2": lambda: t.GPT2LMHeadModel(
            t.GPT2Config(vocab_size=258, n_embd=32, n_layer=2, n_head=2, bos_token_id=257, eos_token_id=257)
        ),
        "mixtral": lambda: t.MixtralForCausalLM(t.MixtralConfig(**SIZES, num_local_experts=3)),
        "gemma3": lambda: t.Gemma3ForConditionalGeneration(
            t.Gemma3Config(
                text_config=SIZES | WINDOWS | {"head_dim": 16},
                vision_config={
                    "hidden_size": 16,
                    "intermediate_size": 16,
                    "num_hidden_layers": 1,
                    "num_attention_heads": 2,
                },
            )
        ),
    }.get(architecture, lambda: _from_table(architecture))()
    for name, tensor in made.named_parameters():
        values = gaussians([0], name, 0, tensor.numel(), torch.device("cpu")).view_as(tensor) / 4
        is_gain = name.endswith("weight") and tensor.ndim == 1
        # Slow decay, so that a recurrent layer remembers the whole of a test's prompt.
        tensor.data = values + (1 if is_gain else -4 if name.endswith("A_log") else 0)
    return made
