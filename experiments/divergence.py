"""How far a tuned model's replies have moved from the base model's."""

from statistics import fmean
from typing import Any

import torch

import esopt
from experiments.grid import Row


def measure(tuned: Any, base: Any, episodes: list[esopt.Episode]) -> Row:
    """Divergences are means over all the replies' tokens, end tokens included."""
    replies: dict[tuple[int, ...], list[list[int]]] = {}
    for episode in episodes:
        replies.setdefault(tuple(episode.turns[0].prompt), []).append(episode.turns[0].tokens)
    estimates, exact = [], []
    for prompt, group in replies.items():
        log_p, log_base = (_log_probabilities(model, prompt, group) for model in (tuned, base))  # [token, vocabulary]
        sampled = torch.tensor([token for reply in group for token in reply], device=log_p.device)
        log_ratio = (log_base - log_p).gather(1, sampled[:, None])[:, 0]
        estimates += (log_ratio.expm1() - log_ratio).tolist()  # k3: r - ln r - 1, with r = p_base / p_tuned
        exact += (log_p.exp() * (log_p - log_base)).sum(1).tolist()  # what k3 estimates, without its heavy tail
    return {
        "sampled_reward": fmean(episode.reward for episode in episodes),
        "sampled_success": fmean(bool(episode.success) for episode in episodes),
        "sampled_tokens": fmean(episode.generated_tokens for episode in episodes),
        "sampled_empty": fmean(not esopt.final_answer(episode.turns[0].reply).strip() for episode in episodes),
        "kl": fmean(estimates),
        "kl_exact": fmean(exact),
    }


@torch.no_grad()
def _log_probabilities(model: Any, prompt: tuple[int, ...], replies: list[list[int]]) -> torch.Tensor:
    """Of every choice at each token of the replies, one reply after another."""
    rows = [torch.tensor([*prompt, *reply[:-1]], device=model.device) for reply in replies]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # on the right, where no real token looks
    logits = model(padded, use_cache=False, logits_to_keep=max(map(len, replies))).logits
    return torch.cat([row[: len(reply)] for row, reply in zip(logits, replies, strict=True)]).float().log_softmax(-1)
