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
from esopt.errors import EsoptError
from esopt.es.update import Update
from esopt.pool.worker import Description, Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 4  # at one job, or at one step that all workers take
PLACEMENT_SECONDS = 900  # for the cluster to find a worker its devices


@dataclass(eq=False)
class WorkerHandle:
    """What `Workers` knows of one actor."""

    actor: Any
    node: str = ""
    writes: bool | None = None  # None until it has loaded the base model
    applied: int = 0  # updates, if it writes


class _Lost(Exception):
    """A worker has died. Its replacement has been asked for, and has yet to catch up."""


class Workers:
    def __init__(self, config: Config, spill_dir: Path, options: dict[str, Any]) -> None:
        self._config, self._spill_dir = config, spill_dir.absolute()
        self._actor_class: Any = ray.remote(**options)(Worker)
        self._description: Description | None = None
        self._updates: list[Update] = []
        self._level = False
        self._handles = [self._start_worker() for _ in range(config.workers)]

    def __len__(self) -> int:
        return len(self._handles)

    def describe(self) -> Description:
        self._despite_losses(bool)
        assert self._description
        return self._description

    def apply(self, update: Update) -> None:
        self._updates.append(update)
        self._level = False
        self._despite_losses(bool)

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._despite_losses(lambda: self._each(self._handles, method, lambda _: arguments))

    def ask_one(self, method: str, *arguments: Any) -> Any:
        return self._despite_losses(lambda: self._each(self._handles[:1], method, lambda _: arguments))[0]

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
        running: dict[Any, tuple[WorkerHandle, int]] = {}
        while waiting or running:
            self._despite_losses(bool)
            busy = {handle for handle, _ in running.values()}
            for handle in self._handles:
                if waiting and handle not in busy:
                    index = waiting.popleft()
                    running[getattr(handle.actor, method).remote(*jobs[index])] = handle, index
            [done], _ = ray.wait(list(running))
            handle, index = running.pop(done)
            try:
                yield index, self._result(handle, done)
            except _Lost as loss:
                deaths[index] += 1
                if deaths[index] == ATTEMPTS:
                    raise EsoptError(f"Stopping: {ATTEMPTS} workers died on the same job. The last: {loss}") from loss
                waiting.appendleft(index)
        self.agreed("checksum")

    def close(self) -> None:
        """Idle workers close their environments. Those of a busy one see it die, and close by themselves."""
        ray.wait([handle.actor.close.remote() for handle in self._handles], num_returns=len(self), timeout=3)
        for handle in self._handles:
            ray.kill(handle.actor)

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
        new = [handle for handle in self._handles if handle.writes is None]
        if ray.wait([handle.actor.node.remote() for handle in new], num_returns=len(new), timeout=PLACEMENT_SECONDS)[1]:
            raise EsoptError(
                f"Ray has found no free devices for a worker in {PLACEMENT_SECONDS // 60} minutes. "
                "Resume when it has, or with fewer workers."
            )
        for handle, node in zip(new, self._each(new, "node"), strict=True):
            handle.node = node
        crowd = Counter(handle.node for handle in self._handles)
        loaded = self._each(new, "load", lambda handle: (self._config, self._spill_dir, crowd[handle.node]))
        for handle, description in zip(new, loaded, strict=True):
            if self._description is None:  # replacements must load this very revision, whatever is the latest by then
                self._description, base = description, description.base
                model = replace(self._config.model, revision=base["revision"], dtype=base["dtype"])
                self._config = replace(self._config, model=model)
            if description.base | {"stamp": ""} != self._description.base | {"stamp": ""}:  # copies have their own
                raise EsoptError(f"Workers hold different models: {self._description.base} and {description.base}.")
            handle.writes = not any(other.writes and other.node == handle.node for other in self._handles)

    def _catch_up(self) -> None:
        writers = [handle for handle in self._handles if handle.writes]
        readers = [handle for handle in self._handles if not handle.writes]
        followed = {handle.node for handle in readers}
        orphaned = followed - {handle.node for handle in writers}
        if losses := [self._replace(handle, "its writer has moved") for handle in readers if handle.node in orphaned]:
            raise losses[0]
        published = self._each(
            writers,
            "catch_up",
            lambda handle: (handle.applied, self._updates[handle.applied :], handle.node in followed),
        )
        addresses = {handle.node: address for handle, address in zip(writers, published, strict=True)}
        for handle in writers:
            handle.applied = len(self._updates)
        if not all(self._each(readers, "follow", lambda handle: (addresses[handle.node],))):
            raise _Lost("the worker that held its master weights has died")

    def _each(
        self,
        handles: list[WorkerHandle],
        method: str,
        arguments: Callable[[WorkerHandle], tuple[Any, ...]] = lambda _: (),
    ) -> list[Any]:
        calls = {handle: getattr(handle.actor, method).remote(*arguments(handle)) for handle in handles}
        results, losses = [], []
        for handle, call in calls.items():
            try:
                results.append(self._result(handle, call))
            except _Lost as loss:
                losses.append(loss)
        if losses:
            raise losses[0]
        return results

    def _result(self, handle: WorkerHandle, call: Any) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:  # the worker lives, and raised
            if isinstance(error.cause, EsoptError):
                raise error.cause from None
            raise
        except RayError as error:
            raise self._replace(handle, " ".join(str(error).split())[:600]) from error

    def _replace(self, handle: WorkerHandle, cause: str) -> _Lost:
        with suppress(ValueError):  # it was replaced already
            index = self._handles.index(handle)
            log.warning(f"Worker {index} is lost. Another will take its place and redo its work. The cause: {cause}")
            ray.kill(handle.actor)
            self._handles[index], self._level = self._start_worker(handle.node), False
        return _Lost(cause)

    def _start_worker(self, node: str = "") -> WorkerHandle:
        """On the same machine while that lasts, so that its other workers are not left without a writer."""
        place = NodeAffinitySchedulingStrategy(node, soft=True) if node else "DEFAULT"
        return WorkerHandle(self._actor_class.options(scheduling_strategy=place).remote(Path.cwd()), node)
