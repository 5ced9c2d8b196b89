"""The one evaluator, for search and test. A program runs in a sandbox; its cost is computed here, from its answers."""

import base64
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import LifoQueue
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

import esopt
from experiments.heuristics.problem import DesignProblem, pickled

SEED = 1234  # of the first instance, for the program and the solver alike
TEST_ALLOWANCE = 100  # times the training set's seconds: test sets have more and larger instances
GRACE = 5.0  # a program that waits uses no CPU time, so it is stopped after twice its seconds and these
MEMORY_MB = 2048
LONGEST_ANSWER = 64 << 20  # bytes, in base64
MOST_WORKERS = 16


class Fitness(NamedTuple):
    cost: float  # infinite if there is an error
    error: str = ""


class Invalid(Exception):
    """The program's own fault."""


class ProgramSandbox:
    """A sandbox with worker.py in it. It is replaced whenever a program breaks it or leaves a trace."""

    def __init__(self) -> None:
        self._sandbox: esopt.Sandbox | None = None
        self._patience = 0.0

    def open(self) -> None:
        if self._sandbox is None:
            files = {"/worker.py": Path(__file__).with_name("worker.py")}
            self._sandbox = esopt.Sandbox(files, memory_mb=MEMORY_MB, output_bytes=LONGEST_ANSWER)
            self._process = self._sandbox.start(f"exec python /worker.py {LONGEST_ANSWER}")
            if self._process.ask("", timeout=120) != "clean":
                complaint = self._process.stop().stderr
                self.close()
                raise esopt.EsoptError(f"The worker does not start in the sandbox. {complaint}")

    def begin(self, code: str, problem: DesignProblem, seconds: float) -> None:
        self.open()
        self._patience = 2 * seconds + GRACE
        self._ask((code, problem.function, problem.play_source(), seconds))

    def answer(self, instance: Any, seed: int) -> np.ndarray:
        """Only ever numbers: nothing that leaves the sandbox is unpickled."""
        shape, _, numbers = self._ask((instance, seed)).partition(":")
        return np.frombuffer(base64.b64decode(numbers), np.float64).reshape([*map(int, shape.split())])

    def end(self) -> None:
        if self._sandbox and self._process.ask("", timeout=GRACE) != "clean":
            self.close()

    def close(self) -> None:
        if self._sandbox:
            with self._sandbox, self._process:
                self._sandbox = None

    def _ask(self, request: Any) -> str:
        line, start = base64.b64encode(pickled(request)).decode(), time.monotonic()
        reply = self._process.ask(line, timeout=self._patience)
        self._patience -= time.monotonic() - start
        if reply is None:
            reply = f"!{self._process.stop().limit or 'it stopped its worker'}"
        if reply.startswith("!"):
            raise Invalid(reply[1:])
        return reply


class Scorer:
    """Use it in a `with` block. `seconds` replaces the problem's limit. By default there is a worker for each core."""

    def __init__(self, problem: DesignProblem, seconds: float | None = None, workers: int | None = None) -> None:
        self.problem, self._seconds, self._instances = problem, seconds or problem.SECONDS, cache(problem.instances)
        self._workers = [ProgramSandbox() for _ in range(workers or min(len(os.sched_getaffinity(0)), MOST_WORKERS))]
        self._idle: LifoQueue[ProgramSandbox] = LifoQueue()  # the latest is warm, and the others open only when needed
        for worker in self._workers:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        self._workers[-1].open()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    def score_all(self, codes: Sequence[str]) -> list[Fitness]:
        with ThreadPoolExecutor(len(self._workers)) as threads:
            return list(threads.map(self.score, codes))

    def score(self, code: str, which: str = "train") -> Fitness:
        """The mean cost over a set, to five decimals. One failed instance makes the program invalid."""
        if not code.strip():
            return Fitness(math.inf, "there is no code")
        if not len(instances := self._instances(which)):
            raise esopt.EsoptError(f"{self.problem.path} gives no instances for {which}.")
        seconds, worker = self._seconds * (1 if which == "train" else TEST_ALLOWANCE), self._idle.get()
        try:
            worker.begin(code, self.problem, seconds)
            return Fitness(round(fmean(self._cost(worker, one, SEED + i) for i, one in enumerate(instances)), 5))
        except Invalid as error:
            limits = {"time": f"it took over {seconds:g} s", "memory": f"it took over {MEMORY_MB} MB"}
            return Fitness(math.inf, "".join(filter(str.isprintable, limits.get(str(error), str(error)[:400]))))
        finally:
            try:
                worker.end()
            finally:
                self._idle.put(worker)

    def _cost(self, worker: ProgramSandbox, instance: Any, seed: int) -> float:
        try:
            cost = float(self.problem.cost(instance, worker.answer(instance, seed), seed))
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:  # all that an answer can cause
            raise Invalid(str(error) if type(error) is ValueError else repr(error)) from error
        if not math.isfinite(cost):
            raise Invalid(f"its cost is {cost}")
        return cost
