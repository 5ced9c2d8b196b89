"""Where environments run: inline for our own cheap tasks, in worker processes for users' code."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Protocol, TypeVar

from esopt.errors import EsoptError
from esopt.processes import ProcessTree
from esopt.tasks.environments.protocol import Factory, Fault, Instance, Transition

T = TypeVar("T")


class Host(Protocol):
    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Run `work`, which calls the methods below, after the work submitted before it."""

    def reset(self, episode: int, factory: Factory, seed: int) -> Transition | Fault: ...

    def step(self, episode: int, reply: str) -> Transition | Fault | None:
        """None if the episode's environment was lost with its process."""

    def close(self, episode: int) -> None: ...

    def shut_down(self) -> None: ...


class InlineHost:
    def __init__(self) -> None:
        self._instances: dict[int, Instance] = {}

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(work())
        return future

    def reset(self, episode: int, factory: Factory, seed: int) -> Transition | Fault:
        self._instances[episode] = Instance(factory)
        return self._instances[episode].reset(seed)

    def step(self, episode: int, reply: str) -> Transition | Fault:
        return self._instances[episode].step(reply)

    def close(self, episode: int) -> None:
        if episode in self._instances:
            self._instances.pop(episode).close()

    def shut_down(self) -> None:
        for episode in list(self._instances):
            self.close(episode)


class ProcessHost:
    """One worker process, started when first needed and again whenever it dies, and a thread that talks to it."""

    def __init__(self, code: str, key: str, timeout: float) -> None:
        self._code, self._key, self._timeout = code, key, timeout
        self._thread = ThreadPoolExecutor(1)
        self._process: ProcessTree | None = None
        self._episodes: set[int] = set()
        self._fingerprint: str | None = None
        self._open = True

    def submit(self, work: Callable[[], T]) -> Future[T]:
        return self._thread.submit(work)

    def code_fingerprint(self) -> str:
        """Starts the process, which imports the user's code."""
        if self._process is None:
            if not self._open:
                raise EsoptError("The run has stopped.")
            self._connection, theirs = Pipe()
            program = (  # not multiprocessing, which would run the user's main script again
                f"import sys; sys.path[:] = {[*map(str, sys.path), str(Path.cwd())]!a}\n"
                "from esopt.tasks.environments.worker import serve\n"
                f"serve({theirs.fileno()}, {self._timeout})"
            )
            with theirs:
                self._process = ProcessTree(
                    [sys.executable, "-c", program],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C reaches only the run, which stops its workers in good order
                )
            loaded = self._call("load", self._code, self._key)
            if isinstance(loaded, Fault):
                raise EsoptError(loaded.detail)
            if self._fingerprint not in (None, loaded):
                raise EsoptError(f"The code of {self._key}={self._code} changed during the run.")
            self._fingerprint = loaded
        assert self._fingerprint
        return self._fingerprint

    def sources(self) -> dict[str, bytes]:
        """The files that the fingerprint covers."""
        self.code_fingerprint()
        return self._call("sources")

    def reset(self, episode: int, factory: Factory, seed: int) -> Transition | Fault:
        self.code_fingerprint()
        self._episodes.add(episode)
        return self._call("reset", episode, factory, seed)

    def step(self, episode: int, reply: str) -> Transition | Fault | None:
        return self._call("step", episode, reply) if episode in self._episodes else None

    def close(self, episode: int) -> None:
        if episode in self._episodes:
            self._episodes.remove(episode)
            self._call("close", episode)

    def shut_down(self) -> None:
        self._open = False
        self._thread.shutdown(wait=False, cancel_futures=True)
        if process := self._process:
            process.terminate()  # the worker closes its environments
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.end()
        self._thread.shutdown()

    def _call(self, *call: Any) -> Any:
        process, started = self._process, time.monotonic()
        assert process
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(call)
            # A process that the environment forked may hold the connection open after the worker has died.
            while not self._connection.poll(0.5) and process.poll() is None:
                pass
            if self._connection.poll():
                return self._connection.recv()
        process.end()
        self._connection.close()
        self._process, self._episodes = None, set()
        if time.monotonic() - started > self._timeout:
            return Fault("timeout", f"no answer within task.timeout={self._timeout:g} seconds")
        return Fault("exception", f"the process running {self._code} died (exit status {process.returncode})")
