"""The Ray actor. Every call but a job can be repeated without harm, since `Workers` starts over after a loss."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from esopt.config import Config, SamplingConfig
from esopt.engines.loading import open_local_engine
from esopt.engines.protocol import LocalEngine, Reply, Request
from esopt.es.update import Member, Parameters, Update
from esopt.pool.bundle import TaskBundle
from esopt.rollout import Rollout, answer
from esopt.rollout.meter import Meter
from esopt.tasks.episode import Episode


class Description(NamedTuple):
    """Of the engine as it loaded. All workers must agree on `base`."""

    base: dict[str, Any]  # name, revision, dtype and fingerprint
    tokenizer: Any
    parameter_count: int
    context: int
    rows: int


class Worker:
    def __init__(self, directory: Path) -> None:
        with suppress(OSError):  # another machine may not have it
            os.chdir(directory)
        self._description: Description | None = None
        self._applied = 0
        self._peaks: dict[str, int] = {}
        self._bundle: TaskBundle | None = None
        self._opened, self._closing = ExitStack(), ExitStack()  # the task's environments, and the engine

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def load(self, config: Config, spill_dir: Path, neighbours: int) -> Description:
        """`neighbours` counts the workers of this machine, which share its cores and its memory."""
        if self._description is None:
            import torch

            from esopt.es.memory import host_cache_budget

            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // neighbours, 1))
            if not ray.get_gpu_ids():
                share = config.batch.cache_gb or host_cache_budget() / neighbours / 1e9
                model, batch = replace(config.model, device="cpu"), replace(config.batch, cache_gb=share)
                config = replace(config, model=model, batch=batch)
            engine = self._closing.enter_context(
                closing(open_local_engine(config, spill_dir if spill_dir.is_dir() else Path()))
            )
            base = {**engine.base, "fingerprint": engine.fingerprint()}
            self.engine: LocalEngine = engine
            self._description = Description(
                base, engine.chat.tokenizer, engine.parameter_count, engine.context, engine.rows
            )
        return self._description

    def catch_up(self, first: int, updates: Sequence[Update], publish: bool) -> Any:
        """`updates` are the history's, from number `first`. Returns where followers find the result."""
        with self._metered():
            for update in updates[self._applied - first :]:
                self.engine.apply(update)
                self._applied += 1
            return self.engine.publish() if publish else None

    def follow(self, address: Any) -> bool:
        """False if the worker that published it has died since."""
        try:
            self.engine.follow(address)
        except FileNotFoundError:
            return False
        return True

    def play(
        self,
        members: list[Member | None],
        episodes: list[Episode],
        sampling: SamplingConfig,
        skill: str,
        bundle: TaskBundle,
    ) -> tuple[list[Episode], int]:
        if bundle != self._bundle:
            self._opened.close()
            self._task, self._environments = self._opened.enter_context(bundle.opened())
            self._bundle = bundle
        rollout = Rollout(self.engine, self._task, self._environments, sampling)
        rollout.skill = skill
        with self._metered():
            rollout.play_together(members, episodes)
        return episodes, rollout.computed_tokens

    def answer(
        self, members: list[Member | None], requests: list[Request], sampling: SamplingConfig
    ) -> tuple[list[Reply], int]:
        with self._metered():
            return answer(self.engine, members, requests, sampling)

    def capacity(self, member: Member | None) -> int:
        return self.engine.capacity(member)

    def batchable(self) -> Parameters:
        return self.engine.batchable()

    def obstacle_to_batching(self, member: Member) -> str | None:
        return self.engine.obstacle_to_batching(member)

    def trainable(self, parameters: Parameters) -> Parameters:
        return self.engine.trainable(parameters)

    def predict(self, tokens: Sequence[int]) -> Any:
        return self.engine.predict(tokens)

    def checksum(self) -> str:
        return self.engine.checksum()

    def fingerprint(self) -> str:
        return self.engine.fingerprint()

    def peaks(self) -> dict[str, int]:
        peaks, self._peaks = self._peaks, {}
        return peaks

    def close(self) -> None:
        self._opened.close()
        self._closing.close()

    @contextmanager
    def _metered(self) -> Iterator[None]:
        with Meter(self.engine) as meter:
            yield
        self._peaks = {key: max(peak, self._peaks.get(key, 0)) for key, peak in meter.peaks.items()}
