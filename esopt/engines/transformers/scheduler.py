"""Continuous batching: each step prefills waiting requests if there is room for any, and decodes otherwise."""

import logging
from bisect import insort
from dataclasses import dataclass, field

import torch

from esopt.engines import Reply, Request
from esopt.engines.transformers.batch import Chunk
from esopt.engines.transformers.cache import SPARE, Cache, State, Trail
from esopt.engines.transformers.network import Network
from esopt.engines.transformers.sampler import Draft, Sampler
from esopt.errors import EsoptError

log = logging.getLogger(__name__)

CHECKPOINT_GAIN = 16  # tokens that a checkpoint at a fork must save


@dataclass
class Limits:
    rows: int
    prefill_tokens: int
    cache_bytes: int

    def shrink(self, rows_in_use: int) -> None:
        """After running out of memory."""
        if self.rows == 1 and self.prefill_tokens <= 64:
            raise EsoptError("One episode alone runs out of memory. Lower sampling.max_context or sampling.max_tokens.")
        self.rows = max(min(self.rows, rows_in_use) // 2, 1)
        self.prefill_tokens = max(self.prefill_tokens // 2, 64)
        self.cache_bytes //= 2
        log.warning(f"Out of memory: continuing with at most {self.rows} replies at a time.")


@dataclass(eq=False)
class Row:
    draft: Draft
    trail: Trail
    stops: list[int] = field(default_factory=list)  # lengths at which to checkpoint the recurrent state

    @property
    def uncomputed(self) -> int:
        return len(self.draft.tokens) - self.trail.computed


class Scheduler:
    def __init__(self, network: Network, cache: Cache, sampler: Sampler, limits: Limits) -> None:
        self.network, self.cache, self.sampler, self.limits = network, cache, sampler, limits
        self.computed_tokens = 0
        self._waiting: list[Draft] = []  # oldest episode first
        self._running: list[Row] = []
        self._resting: dict[int, Trail] = {}  # by episode, between its turns

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        self._enqueue(Draft(request))

    def release(self, episode: int) -> None:
        if episode in self._resting:
            self.cache.release(self._resting.pop(episode))

    def step(self) -> list[Reply]:
        try:
            return self._run(self._plan_prefill() or {row: self._advance(row, 1) for row in self._running})
        except torch.OutOfMemoryError:
            self.limits.shrink(len(self._running))
        for row in self._running:
            self._enqueue(row.draft)
        self._running, self._resting = [], {}
        self.cache.reset()
        return []

    def _enqueue(self, draft: Draft) -> None:
        insort(self._waiting, draft, key=lambda draft: draft.request.episode)

    def _run(self, plan: dict[Row, Chunk]) -> list[Reply]:
        if not plan:
            return []
        logits = self.network.logits(list(plan.values()), self.cache)
        self.computed_tokens += sum(len(chunk.tokens) for chunk in plan.values())
        ready = {row: index for index, row in enumerate(plan) if not row.uncomputed}
        if not ready:
            return []
        logits = logits if len(ready) == len(plan) else logits[list(ready.values())]
        replies = dict(zip(ready, self.sampler.extend([row.draft for row in ready], logits), strict=True))
        for row, reply in replies.items():
            if reply:
                if row.draft.request.lasting == len(row.draft.request.prompt):  # so the reply may last too
                    self.cache.checkpoint(row.trail)
                row.trail.state = None
                self._resting[reply.episode] = row.trail
        self._running = [row for row in self._running if not replies.get(row)]
        return [reply for reply in replies.values() if reply]

    def _plan_prefill(self) -> dict[Row, Chunk]:
        plan: dict[Row, Chunk] = {}
        room = self.limits.prefill_tokens
        for row in self._running:
            if row.uncomputed > 1 and room > 0:
                plan[row] = self._advance(row, room)
                room -= len(plan[row].tokens)
        promised = sum(map(self._growth, self._running)) if self._waiting else 0
        unwritten = {row.trail.state for row in plan}
        index = 0
        while index < len(self._waiting) and room > 0 and len(self._running) < self.limits.rows:
            row = self._resume(self._waiting[index])
            if row.trail.state is not None and row.trail.state in unwritten:  # this pass computes it: wait for the next
                self.cache.release(row.trail)
                index += 1
                continue
            if not self._make_room(row, promised):
                self.cache.release(row.trail)
                break
            del self._waiting[index]
            self.release(row.draft.request.episode)
            self._running.append(row)
            plan[row] = self._advance(row, self.limits.prefill_tokens)  # better a full pass than a split prompt
            room -= len(plan[row].tokens)
            promised += self._growth(row)
            unwritten.add(row.trail.state)
        return plan

    def _resume(self, draft: Draft) -> Row:
        """A row that starts from whatever is cached. The last token always runs, for its logits."""
        row = Row(draft, self.cache.find(draft.request.member, draft.tokens[:-1]))
        if self.cache.recurrent:
            fork = len(row.trail.slots)
            row.stops = [fork] if fork - row.trail.computed >= CHECKPOINT_GAIN else []
            row.stops.append(draft.request.lasting)
        return row

    def _growth(self, row: Row) -> int:
        """The most bytes that the row can still add to the cache."""
        request = row.draft.request
        tokens = len(request.prompt) + request.max_tokens - len(row.trail.slots)
        states = (row.trail.state is None) + sum(stop >= row.trail.computed for stop in row.stops)
        return tokens * self.cache.tokens.slot_bytes + states * self.cache.states.slot_bytes

    def _make_room(self, row: Row, promised: int) -> bool:
        """Evict younger episodes, which will prefill again, until the row fits. A lone row always runs."""
        needed = promised + self._growth(row)
        while self.cache.used_bytes + needed > self.limits.cache_bytes:
            youngest = max(self._resting, default=-1)
            if youngest < 0 or (self._running and youngest < row.draft.request.episode):
                return not self._running
            self.release(youngest)
        return True

    def _advance(self, row: Row, room: int) -> Chunk:
        """Schedule up to `room` of the row's tokens."""
        trail, start = row.trail, row.trail.computed
        end = min(start + room, len(row.draft.tokens), *(stop for stop in row.stops if stop > start))
        tokens, before = row.draft.tokens[start:end], _slot(trail.state)
        writes = self.cache.extend(trail, tokens)
        chunk = Chunk(trail.member, tokens, writes, trail.slots[:end], before, _slot(trail.state))
        if end in row.stops:
            self.cache.checkpoint(trail)
        return chunk


def _slot(state: State | None) -> int:
    return SPARE if state is None else state.slot
