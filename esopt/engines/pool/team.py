"""Keeps the workers alive and level with the history, and hands them jobs.

One worker of each machine is its writer: it applies the updates to that machine's one master, which the others
copy. A replacement for a writer starts from the base model and replays the history into a new master.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from esopt.config import Config
from esopt.engines.pool.worker import Description, Worker
from esopt.errors import EsoptError
from esopt.optimizer import Update

log = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 4  # at one job, or at one step that all workers take
PLACEMENT_SECONDS = 900  # for the cluster to find a worker its devices


@dataclass(eq=False)
class _Hand:
    """What the team knows of one actor."""

    actor: Any
    node: str = ""
    writes: bool | None = None  # None until it has loaded the base model
    applied: int = 0  # updates, if it writes


class _Lost(Exception):
    """A worker has died. Its replacement has been asked for, and has yet to catch up."""


class Team:
    def __init__(self, config: Config, spill_dir: Path, options: dict[str, Any]) -> None:
        self._config, self._spill_dir = config, spill_dir.absolute()
        self._actor_class: Any = ray.remote(**options)(Worker)
        self._description: Description | None = None
        self._updates: list[Update] = []
        self._level = False
        self._hands = [self._hire() for _ in range(config.workers)]

    def __len__(self) -> int:
        return len(self._hands)

    def describe(self) -> Description:
        self._despite_losses(bool)
        assert self._description
        return self._description

    def apply(self, update: Update) -> None:
        self._updates.append(update)
        self._level = False
        self._despite_losses(bool)

    def ask_all(self, method: str) -> list[Any]:
        return self._despite_losses(lambda: self._each(self._hands, method))

    def agreed(self, method: str) -> str:
        """The hash of their weights that all workers give."""
        hashes = self.ask_all(method)
        usual = Counter(hashes).most_common(1)[0][0]
        if odd := [str(index) for index, found in enumerate(hashes) if found != usual]:
            raise EsoptError(
                f"Stopping: the weights of worker {', '.join(odd)} differ from the others'. Their devices may be of "
                "another kind, or faulty. The history is unharmed, and resuming rebuilds every worker from it."
            )
        return usual

    def run(self, method: str, jobs: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Each job's index and result, as they finish. None may be trusted before the last check has passed."""
        waiting, deaths = deque(range(len(jobs))), Counter[int]()
        running: dict[Any, tuple[_Hand, int]] = {}
        while waiting or running:
            self._despite_losses(bool)
            busy = {hand for hand, _ in running.values()}
            for hand in self._hands:
                if waiting and hand not in busy:
                    index = waiting.popleft()
                    running[getattr(hand.actor, method).remote(*jobs[index])] = hand, index
            [done], _ = ray.wait(list(running))
            hand, index = running.pop(done)
            try:
                yield index, self._result(hand, done)
            except _Lost as loss:
                deaths[index] += 1
                if deaths[index] == ATTEMPTS:
                    raise EsoptError(f"Stopping: {ATTEMPTS} workers died on the same job. The last: {loss}") from loss
                waiting.appendleft(index)
        self.agreed("checksum")

    def close(self) -> None:
        """Idle workers close their environments. Those of a busy one see it die, and close by themselves."""
        ray.wait([hand.actor.close.remote() for hand in self._hands], num_returns=len(self), timeout=3)
        for hand in self._hands:
            ray.kill(hand.actor)

    def _despite_losses(self, step: Callable[[], T]) -> T:
        for _ in range(ATTEMPTS):
            try:
                if not self._level:
                    self._load_newcomers()
                    self._catch_up()
                    self._level = True
                return step()
            except _Lost as loss:
                cause = loss
        raise EsoptError(f"Stopping: workers keep dying. The last: {cause}")

    def _load_newcomers(self) -> None:
        new = [hand for hand in self._hands if hand.writes is None]
        if ray.wait([hand.actor.node.remote() for hand in new], num_returns=len(new), timeout=PLACEMENT_SECONDS)[1]:
            raise EsoptError(
                f"Ray has found no free devices for a worker in {PLACEMENT_SECONDS // 60} minutes. "
                "Resume when it has, or with fewer workers."
            )
        for hand, node in zip(new, self._each(new, "node"), strict=True):
            hand.node = node
        crowd = Counter(hand.node for hand in self._hands)
        loaded = self._each(new, "load", lambda hand: (self._config, self._spill_dir, crowd[hand.node]))
        for hand, description in zip(new, loaded, strict=True):
            if self._description is None:  # replacements must load this very revision, whatever is the latest by then
                self._description, base = description, description.base
                model = replace(self._config.model, revision=base["revision"], dtype=base["dtype"])
                self._config = replace(self._config, model=model)
            if description.base | {"stamp": ""} != self._description.base | {"stamp": ""}:  # copies have their own
                raise EsoptError(f"Workers hold different models: {self._description.base} and {description.base}.")
            hand.writes = not any(other.writes and other.node == hand.node for other in self._hands)

    def _catch_up(self) -> None:
        writers = [hand for hand in self._hands if hand.writes]
        readers = [hand for hand in self._hands if not hand.writes]
        followed = {hand.node for hand in readers}
        orphaned = followed - {hand.node for hand in writers}
        if losses := [self._replace(hand, "its writer has moved") for hand in readers if hand.node in orphaned]:
            raise losses[0]
        published = self._each(
            writers, "catch_up", lambda hand: (hand.applied, self._updates[hand.applied :], hand.node in followed)
        )
        addresses = {hand.node: address for hand, address in zip(writers, published, strict=True)}
        for hand in writers:
            hand.applied = len(self._updates)
        if not all(self._each(readers, "follow", lambda hand: (addresses[hand.node],))):
            raise _Lost("its writer's master is gone")

    def _each(
        self, hands: list[_Hand], method: str, arguments: Callable[[_Hand], tuple[Any, ...]] = lambda _: ()
    ) -> list[Any]:
        calls = {hand: getattr(hand.actor, method).remote(*arguments(hand)) for hand in hands}
        results, losses = [], []
        for hand, call in calls.items():
            try:
                results.append(self._result(hand, call))
            except _Lost as loss:
                losses.append(loss)
        if losses:
            raise losses[0]
        return results

    def _result(self, hand: _Hand, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:  # the worker lives, and raised
            if isinstance(error.cause, EsoptError):
                raise error.cause from None
            raise
        except RayError as error:
            raise self._replace(hand, " ".join(str(error).split())[:600]) from error

    def _replace(self, hand: _Hand, cause: str) -> _Lost:
        with suppress(ValueError):  # it was replaced already
            index = self._hands.index(hand)
            log.warning(f"Worker {index} is lost. Another will take its place and redo its work. The cause: {cause}")
            ray.kill(hand.actor)
            self._hands[index], self._level = self._hire(hand.node), False
        return _Lost(cause)

    def _hire(self, node: str = "") -> _Hand:
        """On the same machine while that lasts, so that its other workers are not left without a writer."""
        place = NodeAffinitySchedulingStrategy(node, soft=True) if node else "DEFAULT"
        return _Hand(self._actor_class.options(scheduling_strategy=place).remote(Path.cwd()), node)
