"""Continuous batching: each step prefills waiting requests if there is room for any, and decodes otherwise.

On a GPU the host runs one pass ahead: it queues the next pass before it reads the tokens that the last one chose.
"""

import logging
from bisect import insort
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from esopt.engines.drafts import Draft
from esopt.engines.protocol import Reply, Request
from esopt.engines.transformers.batch import Chunk
from esopt.engines.transformers.cache import SPARE, CachedPrefix, State
from esopt.engines.transformers.network import PackedNetwork
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.transfer import Download, upload
from esopt.errors import EsoptError

log = logging.getLogger(__name__)

CHECKPOINT_GAIN = 16  # tokens that a checkpoint at a fork must save


@dataclass
class Limits:
    rows: int
    prefill_tokens: int
    cache_bytes: int
    run_ahead: bool  # it costs a token too many for each reply that ends before its limit

    def shrink(self, rows_in_use: int) -> None:
        """After running out of memory."""
        if self.rows == 1 and self.prefill_tokens <= 64:
            raise EsoptError("One episode alone runs out of memory. Lower sampling.max_context or sampling.max_tokens.")
        self.rows = max(min(self.rows, rows_in_use) // 2, 1)
        self.prefill_tokens = max(self.prefill_tokens // 2, 64)
        self.cache_bytes //= 2
        log.warning(f"Out of memory: continuing with at most {self.rows} replies at a time.")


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


class Scheduler:
    def __init__(self, network: PackedNetwork, sampler: Sampler, limits: Limits) -> None:
        self.network, self.cache, self.sampler, self.limits = network, network.cache, sampler, limits
        self.computed_tokens = 0
        self._waiting: list[Draft] = []  # oldest episode first
        self._running: list[RunningReply] = []
        self._resting: dict[int, CachedPrefix] = {}  # by episode, between its turns
        self._chosen: Chosen | None = None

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
        try:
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
        self._running, self._resting = [], {}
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
                    # Tokenised anew, a reply may merge with the prompt's last token. Then only the turn before is left.
                    self.cache.checkpoint(row.prefix, recent=2)
                row.prefix.state = None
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
        promised = sum(map(self._growth, self._running)) if self._waiting else 0
        unwritten = {row.prefix.state for row in plan}
        index = 0
        while index < len(self._waiting) and room > 0 and len(self._running) < self.limits.rows:
            row = self._resume(self._waiting[index])
            if (
                row.prefix.state is not None and row.prefix.state in unwritten
            ):  # this pass computes it: wait for the next
                self.cache.release(row.prefix)
                index += 1
                continue
            if not self._make_room(row, promised):
                self.cache.release(row.prefix)
                break
            del self._waiting[index]
            self.release(row.draft.request.episode)
            self._running.append(row)
            plan[row] = self._advance(row, self.limits.prefill_tokens)  # better a full pass than a split prompt
            room -= len(plan[row].tokens)
            promised += self._growth(row)
            unwritten.add(row.prefix.state)
        return plan

    def _resume(self, draft: Draft) -> RunningReply:
        """A row that starts from whatever is cached. The last token always runs, for its logits."""
        row = RunningReply(draft, self.cache.find(draft.request.member, draft.tokens[:-1]))
        if self.cache.recurrent:
            fork = len(row.prefix.slots)
            row.stops = [fork] if fork - row.prefix.computed >= CHECKPOINT_GAIN else []
            row.stops.append(draft.request.stable_prefix_length)
        return row

    def _growth(self, row: RunningReply) -> int:
        """The most bytes that the row can still add to the cache."""
        request = row.draft.request
        tokens = len(request.prompt) + request.max_tokens - len(row.prefix.slots)
        states = (row.prefix.state is None) + sum(stop >= row.prefix.computed for stop in row.stops)
        return tokens * self.cache.tokens.slot_bytes + states * self.cache.states.slot_bytes

    def _make_room(self, row: RunningReply, promised: int) -> bool:
        """Evict younger episodes, which will prefill again, until the row fits. A lone row always runs."""
        needed = promised + self._growth(row)
        while self.cache.used_bytes + needed > self.limits.cache_bytes:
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
        writes = self.cache.extend(prefix, tokens)
        chunk = Chunk(prefix.member, tokens, writes, prefix.slots[:end], before, _slot(prefix.state))
        if end in row.stops:
            self.cache.checkpoint(prefix)
        return chunk


def _slot(state: State | None) -> int:
    return SPARE if state is None else state.slot
