"""From episodes to tensors. Every turn is trained on once an epoch, with the very tokens that it saw and sampled.

Turns are numbered through all the episodes of a generation, and advantages and values are looked up by that number.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from esopt import Episode

NO_TURN = -1


@dataclass
class TokenRow:
    tokens: list[int] = field(default_factory=list)
    replies: dict[int, slice] = field(default_factory=dict)  # where in `tokens` each turn's reply lies
    shares: dict[int, float] = field(default_factory=dict)  # how much of one of the loss's samples each turn is
    entropy_penalty: float = 0.0


def rows_of(episodes: Sequence[Episode]) -> list[TokenRow]:
    """A turn whose prompt begins with the previous prompt and reply, token for token, goes on in their row.

    Any other starts a new one: the task keeps no history, the template rewrote it, or a reply tokenises otherwise.
    """
    rows: list[TokenRow] = []
    number = 0
    for episode in episodes:
        for index, turn in enumerate(episode.turns):
            prompt = list(turn.prompt)
            if index == 0 or prompt[: len(rows[-1].tokens)] != rows[-1].tokens:
                rows.append(TokenRow())
            rows[-1].tokens = prompt + turn.tokens
            rows[-1].replies[number] = slice(len(prompt), len(prompt) + len(turn.tokens))
            rows[-1].shares[number] = 1.0
            number += 1
    return rows


class MicroBatch:
    """Rows for one pass. Padding is on the right only, so positions and recurrent state are as they were in play."""

    def __init__(self, rows: Sequence[TokenRow], device: torch.device) -> None:
        shape = len(rows), max(len(row.tokens) for row in rows)
        tokens, turns = torch.zeros(shape, dtype=torch.long), torch.full(shape, NO_TURN)
        mask, weights = torch.zeros_like(tokens), torch.zeros(shape)
        for index, row in enumerate(rows):
            tokens[index, : len(row.tokens)], mask[index, : len(row.tokens)] = torch.tensor(row.tokens), 1
            for number, reply in row.replies.items():
                turns[index, reply], weights[index, reply] = number, row.shares[number] / (reply.stop - reply.start)
        self.tokens, self.mask = tokens.to(device), mask.to(device)
        self.turns = turns.to(device)  # the turn that sampled each token
        self.weights = weights.to(device)  # each reply's add up to its share, and all others are 0
        self.entropy_penalties = torch.tensor([[row.entropy_penalty] for row in rows], device=device)
        self.first_reply = min(reply.start for row in rows for reply in row.replies.values())

    def states(self) -> tuple[Tensor, Tensor]:
        """A mask of each prompt's last token, and the numbers of those turns in the mask's order."""
        following = self.turns.roll(-1, dims=1)
        last = (following != NO_TURN) & (following != self.turns)
        return last, following[last]


@dataclass
class Minibatch:
    """One process's part of one optimiser step."""

    parts: list[MicroBatch]
    turns: float  # in all processes, each counted by its share


def shuffled_minibatches(rows: Sequence[TokenRow], turns: int, seed: int) -> list[list[TokenRow]]:
    """As few as hold `turns` turns on average, and of even size, so that there is no remainder to drop."""
    count = min(math.ceil(sum(len(row.replies) for row in rows) / turns), len(rows))
    order = random.Random(seed).sample(rows, len(rows))
    return [order[index::count] for index in range(count)]


def share_out(rows: Sequence[TokenRow], tokens: int, rank: int, processes: int, device: torch.device) -> Minibatch:
    """Rows of like length go together, up to `tokens` a pass. A row that is longer goes alone, and whole."""
    parts: list[list[TokenRow]] = []
    for row in sorted(rows, key=lambda row: -len(row.tokens))[rank::processes]:
        if not parts or (len(parts[-1]) + 1) * len(parts[-1][0].tokens) > tokens:
            parts.append([])
        parts[-1].append(row)
    return Minibatch([MicroBatch(part, device) for part in parts], sum(sum(row.shares.values()) for row in rows))
