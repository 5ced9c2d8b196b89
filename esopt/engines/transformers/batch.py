"""The layout of one forward pass: the tokens of many episodes and members, packed end to end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from esopt.engines.transformers.cache import Cache
from esopt.engines.transformers.sampler import padded

GROUP_TOKENS = 2**17  # most cached tokens that one attention call gathers


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one episode."""

    member: int
    tokens: Sequence[int]
    writes: list[int]  # the slot for each token's keys and values
    context: Sequence[int]  # the slots of the episode's tokens, up to the chunk's last
    state_before: int
    state_after: int


@dataclass(frozen=True)
class Owners:
    """Which member each of N tokens belongs to."""

    members: Tensor  # [N]
    one_hot: Tensor  # [N, members]
    mixed: int  # the first `mixed` tokens belong to members with only a few each
    spans: list[tuple[int, slice]]  # the rest, in order: (member, its tokens)


class Group:
    """Chunks of similar lengths, padded to a rectangle for the layers that mix tokens. R chunks, Q tokens each."""

    def __init__(self, chunks: Sequence[Chunk], starts: Sequence[int], device: torch.device) -> None:
        ranges = [range(start, start + len(chunk.tokens)) for chunk, start in zip(chunks, starts, strict=True)]
        self.tokens = padded(ranges, device)  # [R, Q], indices into the packed tokens
        self.context = padded([chunk.context for chunk in chunks], device)  # [R, L]
        columns = [(len(c.tokens), len(c.context), c.member, c.state_before, c.state_after) for c in chunks]
        table = torch.tensor(list(zip(*columns, strict=True)), device=device)
        self.lengths, context_lengths, self.members, self.states_before, self.states_after = table  # each [R]
        offsets = torch.arange(self.tokens.shape[1], device=device)
        self.is_real = offsets < self.lengths[:, None]  # [R, Q]
        self._real = self.is_real.flatten().nonzero()[:, 0]
        self._destinations = self.tokens.flatten()[self._real]
        positions = ((context_lengths - self.lengths)[:, None] + offsets).minimum(context_lengths[:, None] - 1)
        self.visible = torch.arange(self.context.shape[1], device=device) <= positions[..., None]  # [R, Q, L]

    def unpad(self, values: Tensor, into: Tensor) -> None:
        """Write `values` [R, Q, ...] to this group's places among the packed tokens `into` [N, ...]."""
        into.index_copy_(0, self._destinations, values.flatten(0, 1).index_select(0, self._real))


class Batch:
    """`span_tokens`: a member with at least this many tokens gets a span of its own."""

    def __init__(self, chunks: Sequence[Chunk], cache: Cache, population: int, span_tokens: int, like: Tensor) -> None:
        device = like.device
        self.cache = cache
        counts: Counter[int] = Counter()
        for chunk in chunks:
            counts[chunk.member] += len(chunk.tokens)
        order = sorted(range(len(chunks)), key=lambda i: (counts[chunks[i].member] >= span_tokens, chunks[i].member))
        ordered = [chunks[index] for index in order]
        starts = [0, *accumulate(len(chunk.tokens) for chunk in ordered)]

        def packed(rows: list[Sequence[int]]) -> Tensor:
            return torch.tensor([value for row in rows for value in row], device=device)

        self.tokens = packed([chunk.tokens for chunk in ordered])
        self.writes = packed([chunk.writes for chunk in ordered])
        self.positions = packed([range(len(c.context) - len(c.tokens), len(c.context)) for c in ordered])
        ends = dict(zip(order, starts[1:], strict=True))
        self.last_tokens = torch.tensor([ends[index] - 1 for index in range(len(chunks))], device=device)

        members = packed([[chunk.member] * len(chunk.tokens) for chunk in ordered])
        one_hot = torch.eye(population, device=device, dtype=like.dtype)[members]
        long = sorted(member for member, count in counts.items() if count >= span_tokens)
        edges = list(accumulate((counts[m] for m in long), initial=len(members) - sum(counts[m] for m in long)))
        # Matrix kernels are faster on multiples of 8 rows, so a span may run over into the next, which overwrites it.
        spans = [(m, slice(start, start + -(-counts[m] // 8) * 8)) for m, start in zip(long, edges, strict=False)]
        self.owners = Owners(members, one_hot, edges[0], spans)
        self.last_owners = Owners(members[self.last_tokens], one_hot[self.last_tokens], len(chunks), [])
        self.groups = [
            Group([ordered[i] for i in group], [starts[i] for i in group], device) for group in _similar(ordered)
        ]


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
