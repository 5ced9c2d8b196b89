"""How far training has moved a model on text that has nothing to do with the task."""

from typing import Any

import torch

from esopt import UNRELATED_TEXT
from experiments.grid import Row


@torch.no_grad()
def on_unrelated_text(tuned: Any, base: Any, tokenizer: Any) -> Row:
    """Means over tokens, in nats: the tuned model's loss, and the exact KL(tuned || base)."""
    losses, divergences = [], []
    for passage in UNRELATED_TEXT:
        tokens = torch.tensor(tokenizer.encode(passage), device=tuned.device)
        log_p, log_base = (model(tokens[None, :-1]).logits[0].float().log_softmax(-1) for model in (tuned, base))
        losses.append(-log_p.gather(1, tokens[1:, None]))
        divergences.append((log_p.exp() * (log_p - log_base)).sum(1))
    return {"text_loss": torch.cat(losses).mean().item(), "text_kl": torch.cat(divergences).mean().item()}
