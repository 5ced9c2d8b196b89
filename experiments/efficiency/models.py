"""The models that are timed: SmolLM2-135M, and random weights at Qwen3.5's published shapes."""

import json
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import esopt
from experiments.efficiency.scripts import sample_text
from experiments.planning.shapes import qwen3_5

# Layers, hidden size, MLP size, attention heads, DeltaNet value heads, tied embeddings.
SHAPES = {
    "4B": (32, 2560, 9216, 16, 32, True),
    "4B-4-layers": (4, 2560, 9216, 16, 32, True),
    "4B-8-layers": (8, 2560, 9216, 16, 32, True),
    "27B": (64, 5120, 17408, 24, 48, False),
    "tiny": (4, 64, 96, 4, 16, True),
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def load(name: str, device: str, fixed_lengths: bool, cpu_dtype: str = "float32") -> tuple[Any, Any]:
    """A model and its tokenizer. With `fixed_lengths` no token ends a reply, so every contender does the same work."""
    model: Any
    tokenizer: Any
    dtype = getattr(torch, cpu_dtype if device == "cpu" else "bfloat16")
    if name in SHAPES:
        torch.manual_seed(0)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(shape(name), dtype=dtype)
        tokenizer = _stand_in_tokenizer(model.config.vocab_size)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(esopt.ModelConfig().name, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(esopt.ModelConfig().name)
    if fixed_lengths:
        model.generation_config.eos_token_id = tokenizer.eos_token = None
    return model.eval().requires_grad_(False), tokenizer


def shape(name: str) -> Any:
    smaller: dict[str, Any] = {"vocab_size": 1024, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    return qwen3_5(*SHAPES[name], **smaller if name == "tiny" else {})


def _stand_in_tokenizer(size: int) -> Any:
    """Needs no download. Like Qwen's it gives a token to each digit, and to each word that the scripts use."""
    pieces = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(pieces, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    backend.train_from_iterator(sample_text(), trainer)
    # Every token must decode to something, or replies would be empty, rewards would tie and no update would be timed.
    state = json.loads(backend.to_str())
    state["model"]["vocab"] |= {f"<{token}>": token for token in range(backend.get_vocab_size(), size)}
    backend = Tokenizer.from_str(json.dumps(state))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)
