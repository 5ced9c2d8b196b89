"""The workers as one engine, and as a rollout whose environments run beside the workers' engines."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from esopt.config import Config, SamplingConfig
from esopt.engines.chat import Chat
from esopt.engines.protocol import Decoder, Engine, Reply, Request
from esopt.es.update import Member, Parameters, Update
from esopt.pool.cluster import connected
from esopt.pool.shares import shares
from esopt.rollout import Rollout
from esopt.tasks import Task
from esopt.tasks.environments.sessions import Environments
from esopt.tasks.episode import Episode

BATCHES_PER_JOB = 4  # more would leave some workers idle at the end, fewer would drain each engine's batch too often


class WorkerPool(Engine):
    def __init__(self, config: Config, spill_dir: Path, check: Callable[[Chat], object]) -> None:
        with ExitStack() as connection:
            options = connection.enter_context(connected(config))
            from esopt.pool.workers import Workers  # not before: `connected` says if Ray is missing

            self.workers = Workers(config, spill_dir, options)
            connection.callback(self.workers.close)
            described = self.workers.describe()
            self.base, tokenizer, self.parameter_count, self.context, self.rows = described
            self.chat = Chat(tokenizer)
            check(self.chat)
            self._fingerprint: str | None = self.base["fingerprint"]
            self._connection = connection.pop_all()

    def capacity(self, member: Member | None) -> int:
        return sys.maxsize

    def batchable(self) -> Parameters:
        return self.workers.ask_one("batchable")

    def obstacle_to_batching(self, member: Member) -> str | None:
        return self.workers.ask_one("obstacle_to_batching", member)

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        yield _PoolDecoder(self, members, sampling)

    def trainable(self, parameters: Parameters) -> Parameters:
        return self.workers.ask_all("trainable", parameters)[0]

    def apply(self, update: Update) -> None:
        self._fingerprint = None
        self.workers.apply(update)

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or self.workers.agreed("fingerprint")
        return self._fingerprint

    def checksum(self) -> str:
        return self.workers.agreed("checksum")

    def predict(self, tokens: Sequence[int]) -> Any:
        return self.workers.ask_one("predict", tokens)

    def peaks(self) -> dict[str, int]:
        """Of the worker that needed most, since this was last asked."""
        reports = self.workers.ask_all("peaks")
        return {key: max(report.get(key, 0) for report in reports) for key in set().union(*reports)}

    def close(self) -> None:
        self._connection.close()

    def rollout(self, task: Task, environments: Environments, sampling: SamplingConfig) -> Rollout:
        return _PoolRollout(self, task, environments, sampling)

    def distribute(
        self, method: str, members: Sequence[Member | None], items: Sequence[Any], *arguments: Any
    ) -> Iterator[tuple[list[int], Any]]:
        """Has workers do episodes or requests. Yields the places of some of them in `items`, and what came of those."""
        owners, capacity = [item.member for item in items], self.workers.ask_one("capacity", members[0])
        cut = shares(owners, len(self.workers), capacity, BATCHES_PER_JOB * self.rows)
        jobs = []
        for places in cut:
            local = {owner: index for index, owner in enumerate(dict.fromkeys(owners[place] for place in places))}
            own = [replace(items[place], member=local[owners[place]]) for place in places]
            jobs.append(([members[owner] for owner in local], own, *arguments))
        for index, result in self.workers.run(method, jobs):
            yield cut[index], result


class _PoolRollout(Rollout):
    def __init__(self, pool: WorkerPool, task: Task, environments: Environments, sampling: SamplingConfig) -> None:
        import ray

        from esopt.pool.bundle import TaskBundle

        super().__init__(pool, task, environments, sampling)
        self._pool, self._bundle = pool, ray.put(TaskBundle.pack(task, environments))

    def play_together(self, members: Sequence[Member | None], episodes: list[Episode]) -> None:
        finished = self._pool.distribute("play", members, episodes, self.sampling, self.skill, self._bundle)
        for places, (played, computed_tokens) in finished:
            self.computed_tokens += computed_tokens
            for place, episode in zip(places, played, strict=True):
                episodes[place] = episode
                self.on_episode(episode)


class _PoolDecoder:
    """A step answers everything that has been asked."""

    def __init__(self, pool: WorkerPool, members: Sequence[Member | None], sampling: SamplingConfig) -> None:
        self._pool, self._members, self._sampling = pool, members, sampling
        self._requests: list[Request] = []
        self.computed_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def submit(self, request: Request) -> None:
        self._requests.append(request)

    def step(self) -> list[Reply]:
        requests, self._requests = self._requests, []
        finished = self._pool.distribute("answer", self._members, requests, self._sampling) if requests else ()
        results = [result for _, result in finished]
        self.computed_tokens += sum(computed_tokens for _, computed_tokens in results)
        return sorted((reply for replies, _ in results for reply in replies), key=lambda reply: reply.episode)

    def release(self, episode: int) -> None:
        """Nothing is kept between turns."""
