"""A toy model for `Doors`, which is unreliable in both roles and knows no place's colour."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from experiments.evolving_rl.doors import CHOICES, COLOURS, PLACES

STEPS, BATCH = 200, 48
SLIPS = 0.6  # the share of the colours that it is taught to write, or to read from a skill, that are random
NAMES = " ".join(PLACES.values()).split()


def make(folder: Path) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    tokenizer, generator = _tokenizer(), random.Random("starting model")
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, STEPS // 20, STEPS)
    slipped = torch.zeros(len(tokenizer)).index_fill(0, torch.tensor(tokenizer.encode(" " + " ".join(COLOURS))), 1)
    for _ in range(STEPS):
        batch = tokenizer([_example(generator) for _ in range(BATCH)], padding=True, return_tensors="pt")
        following = torch.nn.functional.one_hot(batch.input_ids[:, 1:], len(tokenizer)).float()
        # Slips as soft labels, which teach in few steps what sampled ones would in many.
        following += SLIPS * (following @ slipped)[..., None] * (slipped / len(COLOURS) - following)
        scores = (model(**batch).logits[:, :-1].log_softmax(-1) * following).sum(-1)
        (-scores[batch.attention_mask[:, 1:] == 1].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return [{"steps": STEPS, "parameters": model.num_parameters(), "seed": 0}]


def _example(generator: random.Random) -> str:
    """One of the real prompts as the tokenizer leaves it, with a reply. Each example has a colour of its own."""
    place, colour = generator.choice(NAMES), generator.choice(COLOURS)
    guess, other = generator.choices(COLOURS, k=2)
    episode = f"{place} {guess}" + (f" Wrong {colour} {other}" if guess != colour else "")
    extractor = f'{episode} <reply> description {colour} "}} <end>'
    solver = f"{colour} {place} <reply> {colour} <end>"
    unaided = f"{place} <reply> {guess} <end> Wrong {colour} <reply> {other}"
    return " " + generator.choice([extractor, extractor, solver, unaided])


def _tokenizer() -> Any:
    """It keeps the colours, the places and a few marks, and drops all other text."""
    words = ["<end>", "<reply>", '"}', "Wrong", "description", *(f" {word}" for word in (*COLOURS, *NAMES))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<end>"))
    backend.normalizer = normalizers.Replace(CHOICES, "")
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(rf"(?:{'|'.join(words)})(?!\w)"), "removed", invert=True)
    backend.decoder = decoders.Fuse()
    template = (
        "{% for m in messages %}{{ ' <reply> ' ~ m.content ~ ' <end> ' if m.role == 'assistant' else m.content ~ ' ' }}"
        "{% endfor %} <reply> "
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", chat_template=template
    )
