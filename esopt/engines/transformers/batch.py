"""The layout of one forward pass: the tokens of many episodes and members, packed end to end."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from esopt.engines.transformers.transfer import padded, upload

GROUP_TOKENS = 2**17  # most cached tokens that one attention call gathers


class Chunk(NamedTuple):
    """Consecutive tokens of one episode."""

    member: int
    tokens: Sequence[int]  # ~i stands for the ith token that the pass before chose
    writes: list[int]  # the slot for each token's keys and values
    context: "array[int]"  # the slots of the episode's tokens, up to the chunk's last
    state_before: int
    state_after: int


@dataclass(frozen=True)
class Owners:
    """Which member each of N tokens belongs to."""

    members: Tensor  # [N]
    population: int
    dtype: torch.dtype
    mixed: int  # the first `mixed` tokens belong to members with only a few each
    spans: list[tuple[int, slice]]  # the rest, in order: (member, its tokens)

    @cached_property
    def one_hot(self) -> Tensor:
        return torch.eye(self.population, device=self.members.device, dtype=self.dtype)[self.members]


class Batch:
    """R chunks with N tokens in all. A member with at least `span_tokens` gets a span of its own."""

    def __init__(self, chunks: Sequence[Chunk], span_tokens: float, population: int, like: Tensor) -> None:
        counts: Counter[int] = Counter()
        for chunk in chunks:
            counts[chunk.member] += len(chunk.tokens)
        order = sorted(range(len(chunks)), key=lambda i: (counts[chunks[i].member] >= span_tokens, chunks[i].member))
        self._chunks = [chunks[index] for index in order]
        columns = [(len(c.tokens), len(c.context), c.member, c.state_before, c.state_after) for c in self._chunks]
        lengths, context_lengths, members, states_before, states_after = np.array(columns).T
        ends, context_ends = lengths.cumsum(), context_lengths.cumsum()
        self._starts: list[int] = (ends - lengths).tolist()
        self.longest = int(lengths.max())

        given_order = np.argsort(order)
        table = [ends - lengths, lengths, context_ends - context_lengths, context_lengths, members]
        parts = [
            np.array([token for chunk in self._chunks for token in chunk.tokens]),
            np.array([slot for chunk in self._chunks for slot in chunk.writes]),
            np.arange(ends[-1]) + np.repeat(context_lengths - ends, lengths),
            np.repeat(members, lengths),
            ends[given_order] - 1,
            members[given_order],
            np.stack([*table, states_before, states_after], axis=1).flatten(),
        ]
        self.numbers = upload(np.concatenate(parts), like.device)  # one copy, which all the rest are views of
        views = self.numbers.split([len(part) for part in parts])
        self.tokens, self.writes, self.positions, token_members, self.last_tokens, last_members, rows = views
        # A row for each chunk: start, length, start in `contexts`, length there, member, state before, state after.
        self.table = rows.view(len(chunks), -1)

        long = sorted(member for member, count in counts.items() if count >= span_tokens)
        edges = list(accumulate((counts[m] for m in long), initial=len(self.tokens) - sum(counts[m] for m in long)))
        # Matrix kernels are faster on multiples of 8 rows, so a span may run over into the next, which overwrites it.
        spans = [(m, slice(start, start + -(-counts[m] // 8) * 8)) for m, start in zip(long, edges, strict=False)]
        self.owners = Owners(token_members, population, like.dtype, edges[0], spans)
        self.last_owners = Owners(last_members, population, like.dtype, len(chunks), [])

    @cached_property
    def contexts(self) -> Tensor:
        """For the kernels: every chunk's context, end to end."""
        joined = bytearray().join(chunk.context for chunk in self._chunks)
        return upload(np.frombuffer(joined, np.int32), self.numbers.device)

    @cached_property
    def groups(self) -> list["Group"]:
        """For plain PyTorch, which needs rectangles."""
        return [
            Group([self._chunks[i] for i in group], [self._starts[i] for i in group], self.table[group])
            for group in _similar(self._chunks)
        ]


class Group:
    """Chunks of similar lengths, padded to a rectangle for the layers that mix tokens. R chunks, Q tokens each."""

    def __init__(self, chunks: Sequence[Chunk], starts: Sequence[int], table: Tensor) -> None:
        device = table.device
        ranges = [range(start, start + len(chunk.tokens)) for chunk, start in zip(chunks, starts, strict=True)]
        self.tokens = padded(ranges, device)  # [R, Q], indices into the packed tokens
        self.context = padded([chunk.context for chunk in chunks], device)  # [R, L]
        _, self.lengths, _, context_lengths, self.members, self.states_before, self.states_after = table.T  # each [R]
        offsets = torch.arange(self.tokens.shape[1], device=device)
        self.is_real = offsets < self.lengths[:, None]  # [R, Q]
        self._real = self.is_real.flatten().nonzero()[:, 0]
        self._destinations = self.tokens.flatten()[self._real]
        positions = ((context_lengths - self.lengths)[:, None] + offsets).minimum(context_lengths[:, None] - 1)
        self._positions = positions[..., None]  # [R, Q, 1]
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, sharing: int, dtype: torch.dtype, window: int | None) -> Tensor:
        """[R, 1, sharing * Q, L], to add to the attention scores. Layers with the same window ask for the same."""
        if window not in self._masks:
            earlier = torch.arange(self.context.shape[1], device=self.context.device)
            visible = (earlier <= self._positions) & (earlier > self._positions - (window or len(earlier)))
            self._masks[window] = torch.where(visible, 0.0, -torch.inf).to(dtype).repeat(1, sharing, 1)[:, None]
        return self._masks[window]

    def unpad(self, values: Tensor, into: Tensor) -> None:
        """Write `values` [R, Q, ...] to this group's places among the packed tokens `into` [N, ...]."""
        into.index_copy_(0, self._destinations, values.flatten(0, 1).index_select(0, self._real))


def _similar(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Groups whose rectangle is not much larger than the chunks in it."""
    sizes = [(len(chunk.tokens), len(chunk.context)) for chunk in chunks]
    groups: list[list[int]] = [[]]
    area = longest = 0
    for index in sorted(range(len(chunks)), key=sizes.__getitem__):
        width, length = sizes[index]
        rows = len(groups[-1]) + 1
        gathered = rows * max(longest, length)
        if rows > 1 and (gathered > GROUP_TOKENS or gathered * width > 1.5 * (area + width * length) + 4096):
            groups.append([])
            area = longest = 0
        groups[-1].append(index)
        area, longest = area + width * length, max(longest, length)
    return groups
