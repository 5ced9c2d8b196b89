"""From episodes to tensors. Every turn is trained on once an epoch, with the very tokens that it saw and sampled.

Turns are numbered through all the episodes of a generation, and advantages and values are looked up by that number.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from esopt import Episode, common_prefix_length

from .branching import Branch, Tree

NO_TURN = -1
# A turn becomes a branch if that saves so many tokens, and the next prompt drops at most so many of its own prompt's.
LEAST_SAVING, MOST_DROPPED = 256, 32


@dataclass
class TokenRow:
    tokens: list[int] = field(default_factory=list)  # the trunk, and then any branches
    replies: dict[int, slice] = field(default_factory=dict)  # where in `tokens` each turn's reply lies
    shares: dict[int, float] = field(default_factory=dict)  # how much of one of the loss's samples each turn is
    entropy_penalty: float = 0.0
    branches: list[Branch] = field(default_factory=list)


def rows_of(episodes: Sequence[Episode], branching: bool = False) -> list[TokenRow]:
    """A turn whose prompt begins with the previous prompt and reply, token for token, goes on in their row.

    With `branching`, so does one that keeps only the previous prompt: the template rewrote the reply, or its text
    tokenises otherwise. Any other turn starts a new row.
    """
    groups: list[dict[int, Any]] = []  # the turns of each row, by number
    turns = ((index, turn) for episode in episodes for index, turn in enumerate(episode.turns))
    for number, (index, turn) in enumerate(turns):
        if index == 0 or not _continues(groups[-1][number - 1], turn, branching):
            groups.append({})
        groups[-1][number] = turn
    return list(map(_row, groups))


def _continues(before: Any, turn: Any, branching: bool) -> bool:
    text = [*before.prompt, *before.tokens]
    common = common_prefix_length(text, turn.prompt)
    return common == len(text) or (branching and common >= max(LEAST_SAVING, len(before.prompt) - MOST_DROPPED))


def _row(turns: dict[int, Any]) -> TokenRow:
    *_, last = turns.values()
    trunk = [*last.prompt, *last.tokens]
    row, taken = TokenRow(list(trunk), shares=dict.fromkeys(turns, 1.0)), 0
    for number, turn in turns.items():
        text = [*turn.prompt, *turn.tokens]
        common, end = common_prefix_length(text, trunk), len(text)
        if common < len(text) or len(turn.prompt) < taken:
            fork = min(common, len(turn.prompt) - 1)  # so that the token which predicts the reply is in the branch
            row.branches.append(Branch(fork, slice(len(row.tokens), end := len(row.tokens) + len(text) - fork)))
            row.tokens += text[fork:]
        else:
            taken = end
        row.replies[number] = slice(end - len(turn.tokens), end)
    return row


class MicroBatch:
    """Rows for one pass. Padding is on the right only, so positions and recurrent state are as they were in play."""

    def __init__(self, rows: Sequence[TokenRow], device: torch.device, in_stretches: bool = False) -> None:
        """A row that has branches, or is to go `in_stretches`, comes alone."""
        branches = rows[0].branches
        trunk = branches[0].place.start if branches else len(rows[0].tokens)
        self.tree = Tree(trunk, branches) if branches or in_stretches else None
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
    passes: int  # of the process that has most parts
    turns: float  # in all processes, each counted by its share


def shuffled_minibatches(rows: Sequence[TokenRow], turns: int, seed: int) -> list[list[TokenRow]]:
    """As few as hold `turns` turns on average, and of even size, so that there is no remainder to drop."""
    count = min(math.ceil(sum(len(row.replies) for row in rows) / turns), len(rows))
    order = random.Random(seed).sample(rows, len(rows))
    return [order[index::count] for index in range(count)]


def share_out(
    rows: Sequence[TokenRow], tokens: int, rank: int, processes: int, device: torch.device, branching: bool = False
) -> Minibatch:
    """Rows of like length go together, up to `tokens` a pass. A row that is longer or has branches goes alone."""
    ordered = sorted(rows, key=lambda row: (not row.branches, -len(row.tokens)))
    shares = [_in_passes(ordered[process::processes], tokens) for process in range(processes)]
    parts = [MicroBatch(part, device, branching and len(part[0].tokens) > tokens) for part in shares[rank]]
    return Minibatch(parts, max(map(len, shares)), sum(sum(row.shares.values()) for row in rows))


def _in_passes(rows: Sequence[TokenRow], tokens: int) -> list[list[TokenRow]]:
    parts: list[list[TokenRow]] = []
    for row in rows:
        if not parts or parts[-1][0].branches or (len(parts[-1]) + 1) * len(parts[-1][0].tokens) > tokens:
            parts.append([])
        parts[-1].append(row)
    return parts
