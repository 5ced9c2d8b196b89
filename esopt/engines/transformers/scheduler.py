"""Continuous batching: each step prefills waiting requests if there is room for any, and decodes otherwise.

On a GPU the host runs one pass ahead: it queues the next pass before it reads the tokens that the last one chose.
"""

from bisect import insort
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from esopt.engines.drafts import Draft
from esopt.engines.protocol import Reply, Request
from esopt.engines.transformers.batch import Chunk
from esopt.engines.transformers.cache import SPARE, CachedPrefix, Slots, State
from esopt.engines.transformers.limits import Limits
from esopt.engines.transformers.network import PackedNetwork
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.transfer import Download, upload

CHECKPOINT_GAIN, CHECKPOINT_SHARE = 16, 1 / 8  # a checkpoint must save so many tokens, and so much of a prefill
FORK_MARGIN = 2  # tokens that two prompts may have in common by chance, and a third not
ASSUMED_REPLY = 8  # tokens, until replies show otherwise. Memory is taken on evidence, since a peak cannot be undone.


@dataclass(eq=False)
class RunningReply:
    draft: Draft
    prefix: CachedPrefix
    stops: list[int] = field(default_factory=list)  # lengths at which to checkpoint the recurrent state

    @property
    def uncomputed(self) -> int:
        return len(self.draft.tokens) - self.prefix.computed

    @property
    def goes_on(self) -> bool:
        return self.draft.reply_length < self.draft.request.max_tokens


class Chosen(NamedTuple):
    rows: list[RunningReply]
    tokens: Tensor
    download: Download


@dataclass
class _Mean:
    total: int = 0
    count: int = 0

    def add(self, value: int) -> None:
        self.total, self.count = self.total + value, self.count + 1

    def or_else(self, default: float) -> float:
        return self.total / self.count if self.count else default


class Scheduler:
    def __init__(self, network: PackedNetwork, sampler: Sampler, limits: Limits) -> None:
        self.network, self.cache, self.sampler, self.limits = network, network.cache, sampler, limits
        self.computed_tokens = 0
        self._waiting: list[Draft] = []  # oldest episode first
        self._running: list[RunningReply] = []
        self._resting: dict[int, CachedPrefix] = {}  # by episode, between its turns
        self._chosen: Chosen | None = None
        self._being_read: list[State | None] = []  # by the planned pass, which must not be given their slots to write
        self._prefill_tokens, self._reply_tokens, self._row_bytes = _Mean(), _Mean(), _Mean()  # of a turn

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        self._enqueue(Draft(request))

    def release(self, episode: int) -> None:
        if episode in self._resting:
            self.cache.release(self._resting.pop(episode))

    def step(self) -> list[Reply]:
        replies: list[Reply] = []
        self._being_read.clear()
        try:
            self.cache.give_back_beyond(self.limits.cache_bytes)
            plan = self._plan_prefill() or {row: self._advance(row, 1) for row in self._running if row.goes_on}
            chosen = self._chosen.tokens if self._chosen else None
            logits = self.network.logits(list(plan.values()), chosen) if plan else None
            self.computed_tokens += sum(len(chunk.tokens) for chunk in plan.values())
            replies += self._collect()
            if logits is not None:
                self._choose(list(plan), logits)
            return replies if self.limits.run_ahead else replies + self._collect()
        except torch.OutOfMemoryError:
            self.limits.shrink(len(self._running))
        replies += self._collect()
        for row in self._running:
            self._enqueue(row.draft)
        self._running, self._resting, self._being_read = [], {}, []
        self.cache.reset()
        return replies

    def _enqueue(self, draft: Draft) -> None:
        insort(self._waiting, draft, key=lambda draft: draft.request.episode)

    def _choose(self, rows: list[RunningReply], logits: Tensor) -> None:
        """Sample for the rows that are up to date. Until `_collect`, the ith of them ends in the stand-in ~i."""
        running = set(self._running)
        ready = {row: index for index, row in enumerate(rows) if row in running and not row.uncomputed}
        if not ready:
            return
        logits = logits if len(ready) == len(rows) else logits[upload(np.array(list(ready.values())), logits.device)]
        tokens = self.sampler.choose([row.draft for row in ready], logits)
        self._chosen = Chosen(list(ready), tokens, Download(tokens))
        for index, row in enumerate(ready):
            row.draft.tokens.append(~index)

    def _collect(self) -> list[Reply]:
        """Wait for the tokens last chosen, and return the replies that they end."""
        chosen, self._chosen = self._chosen, None
        if not chosen:
            return []
        replies: dict[RunningReply, Reply] = {}
        for row, token in zip(chosen.rows, chosen.download.tolist(), strict=True):
            if not row.uncomputed:
                self.cache.settle(row.prefix, token)
            row.draft.tokens.pop()
            if reply := self.sampler.extend(row.draft, token):
                if row.draft.request.stable_prefix_length == len(row.draft.request.prompt):  # so the reply may last too
                    self.cache.checkpoint(row.prefix, keep_last=True)
                self.cache.rest(row.prefix)
                self._reply_tokens.add(len(reply.tokens))
                self._resting[reply.episode], replies[row] = row.prefix, reply
        self._running = [row for row in self._running if row not in replies]
        return list(replies.values())

    def _plan_prefill(self) -> dict[RunningReply, Chunk]:
        plan: dict[RunningReply, Chunk] = {}
        room = self.limits.prefill_tokens
        for row in self._running:
            if row.uncomputed > 1 and room > 0:
                plan[row] = self._advance(row, room)
                room -= len(plan[row].tokens)
        promised = sum(map(self._growth, self._running), Slots()) if self._waiting else Slots()
        unwritten = {row.prefix.state for row in plan}
        index = 0
        oldest = max((row.draft.reply_length for row in self._running), default=0) if self._waiting else 0
        reply = max(self._reply_tokens.or_else(max(ASSUMED_REPLY, oldest)), oldest / 2)
        while index < len(self._waiting) and room > 0:
            if len(self._running) >= self.limits.useful_rows(
                self._prefill_tokens.or_else(1), reply, self._row_bytes.or_else(1)
            ):
                break
            row = self._resume(self._waiting[index])
            if row.prefix.state is not None and row.prefix.state in unwritten:
                self.cache.release(row.prefix)  # this pass computes its state, so it waits for the next
                index += 1
                continue
            if not self._make_room(row, promised):
                self.cache.release(row.prefix)
                break
            del self._waiting[index]
            self.release(row.draft.request.episode)
            self._running.append(row)
            self._prefill_tokens.add(row.uncomputed)
            self._row_bytes.add(self.cache.bytes_of(self._growth(row)))
            plan[row] = self._advance(
                row, max(room, self.limits.prefill_tokens // 4)
            )  # rather than split a short prompt
            room -= len(plan[row].tokens)
            promised += self._growth(row)
            unwritten.add(row.prefix.state)
        return plan

    def _resume(self, draft: Draft) -> RunningReply:
        """A row that starts from whatever is cached. The last token always runs, for its logits."""
        row = RunningReply(draft, self.cache.find(draft.request.member, draft.tokens[:-1]))
        if self.cache.recurrent:
            # Tokenised anew, a reply may merge with the prompt's last token, so no checkpoint counts on that one.
            stable = min(draft.request.stable_prefix_length, len(draft.request.prompt) - 1)
            fork = len(row.prefix.slots) - FORK_MARGIN  # from another episode
            for stop in sorted((fork, stable)):
                if stop - max([row.prefix.computed, *row.stops]) >= max(
                    CHECKPOINT_GAIN, CHECKPOINT_SHARE * row.uncomputed
                ):
                    row.stops.append(stop)
        return row

    def _growth(self, row: RunningReply) -> Slots:
        """The most that the row can still add to the cache."""
        request = row.draft.request
        tokens = len(request.prompt) + request.max_tokens - len(row.prefix.slots)
        states = (not row.prefix.may_overwrite_state) + sum(stop > row.prefix.computed for stop in row.stops)
        return Slots(tokens, states)

    def _make_room(self, row: RunningReply, promised: Slots) -> bool:
        """Evict younger episodes, which will prefill again, until the row fits. A lone row always runs."""
        needed = promised + self._growth(row)
        while self.cache.bytes_with(needed) > self.limits.cache_bytes:
            youngest = max(self._resting, default=-1)
            if youngest < 0 or (self._running and youngest < row.draft.request.episode):
                return not self._running
            self.release(youngest)
        return True

    def _advance(self, row: RunningReply, room: int) -> Chunk:
        """Schedule up to `room` of the row's tokens."""
        prefix, start = row.prefix, row.prefix.computed
        end = min(start + room, len(row.draft.tokens), *(stop for stop in row.stops if stop > start))
        tokens, before = row.draft.tokens[start:end], _slot(prefix.state)
        self._being_read.append(prefix.state)
        writes = self.cache.extend(prefix, tokens)
        chunk = Chunk(prefix.member, tokens, writes, prefix.slots[:end], before, _slot(prefix.state))
        if end in row.stops:
            self.cache.checkpoint(prefix)
        return chunk


def _slot(state: State | None) -> int:
    return SPARE if state is None else state.slot
