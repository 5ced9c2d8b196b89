"""The process in which users' environments run: many episodes, one call at a time, on the main thread."""

import contextlib
import faulthandler
import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from esopt.errors import EsoptError
from esopt.processes import kill_started_since
from esopt.tasks.environments.protocol import Fault, Instance, StepTimeout
from esopt.usercode import importing

GRACE = 5.0  # seconds after its time limit at which a call that ignores signals ends the whole process


class EnvironmentServer:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.instances: dict[int, Instance] = {}
        self._random_states: dict[int, list[Any]] = {}
        signal.signal(signal.SIGALRM, self._interrupt)

    def load(self, name: str, key: str) -> str | Fault:
        """Import the user's code, and return a hash of it."""
        ours = set(sys.modules)
        try:
            importing.import_named(name, key)
        except EsoptError as error:
            return Fault("protocol", str(error))
        location = name.rpartition(":")[0]
        module = Path(location).stem if location.endswith(".py") else location
        # As for a built-in task, an upgrade of esopt is no change to the environment.
        self._sources = importing.sources(sys.modules.keys() - ours, "" if module.startswith("esopt.") else module)
        return importing.fingerprint(self._sources)

    def sources(self) -> dict[str, bytes]:
        return self._sources

    def reset(self, episode: int, factory: Any, seed: int) -> Any:
        self.instances[episode] = Instance(factory)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        with self._turn_of(episode):
            return self.instances[episode].reset(seed)

    def step(self, episode: int, reply: str) -> Any:
        with self._turn_of(episode):
            return self.instances[episode].step(reply)

    def close(self, episode: int) -> None:
        with self._turn_of(episode):
            self.instances.pop(episode).close()
        del self._random_states[episode]

    @contextlib.contextmanager
    def _turn_of(self, episode: int) -> Iterator[None]:
        """With the episode's own global random state, and under the time limit."""
        generators: list[tuple[Any, Any]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
        ]
        if torch := sys.modules.get("torch"):
            generators.append((torch.get_rng_state, torch.set_rng_state))
        for (_, restore), state in zip(generators, self._random_states.get(episode, ()), strict=False):
            restore(state)
        self._started = time.clock_gettime(time.CLOCK_BOOTTIME)
        faulthandler.dump_traceback_later(self.timeout + GRACE, exit=True)  # a C thread, which needs no GIL
        signal.setitimer(signal.ITIMER_REAL, self.timeout)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.cancel_dump_traceback_later()
            self._random_states[episode] = [save() for save, _ in generators]

    def _interrupt(self, *_: Any) -> None:
        kill_started_since(self._started)  # older processes may belong to other episodes
        raise StepTimeout(f"no answer within task.timeout={self.timeout:g} seconds")


def serve(descriptor: int, timeout: float) -> None:
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    worker = EnvironmentServer(timeout)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(worker, method)(*arguments))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for episode in list(worker.instances):
            worker.close(episode)
        sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)  # an ordinary exit would wait for the threads that environments have left
