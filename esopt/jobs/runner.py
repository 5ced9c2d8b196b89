"""Runs the cells of a sweep or an experiment as jobs: each in a process of its own, here or through a launcher."""

import fcntl
import json
import logging
import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from esopt.io import write_whole
from esopt.jobs.fork_server import ForkServer, exit_status
from esopt.jobs.launcher import Launcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CellJob:
    folder: Path  # names the job. Its log and its result lie beside the folder.
    work: Callable[[], Any]  # is pickled, and must resume when it is called again
    # Whether what `work` returns is stored as JSON, so that it never runs again. If not, it is called every time and
    # prints to the terminal, as suits a training run, which has its own lock and checks what has changed.
    once: bool = True

    @property
    def log(self) -> Path:
        return Path(f"{self.folder}.log")

    @property
    def result(self) -> Path:
        return Path(f"{self.folder}.json")

    @property
    def finished(self) -> bool:
        return self.once and self.result.exists()

    def __call__(self) -> None:
        if not self.once:
            return self.work()
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as output:
            fcntl.flock(output, fcntl.LOCK_EX)  # another command may be at this job, and then this one waits for it
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
            if not self.finished:
                write_whole(self.result, json.dumps(self.work()))


class CellRunner:
    """A job that fails stops no other. When the caller is stopped or killed, so are its jobs on this machine."""

    def __init__(self, at_once: int = 1, launcher: Launcher | None = None, imports: Sequence[str] = ()) -> None:
        """`imports` names modules that jobs will need, to be imported once for all of them."""
        self.at_once, self.launcher, self._server = at_once, launcher, ForkServer(imports)

    def run(self, jobs: Sequence[CellJob]) -> Generator[bool, None, None]:
        """Yields whether each job succeeded, in order. Closing the generator stops those that are running."""
        waiting = {number: job for number, job in enumerate(jobs) if not job.finished}
        statuses = {number: 0 for number in range(len(jobs)) if number not in waiting}
        if self.launcher and waiting:
            root = jobs[0].folder.parent
            log.info(f"Launching {len(waiting)} jobs. Each writes its output to a .log file in {root}")
            statuses |= zip(waiting, self.launcher.run([(job, job.log) for job in waiting.values()], root), strict=True)
        running: dict[Connection, int] = {}
        try:
            for number, job in enumerate(jobs):
                while number not in statuses:
                    for new in list(waiting)[: self.at_once - len(running)]:
                        log.info(f"Cell {new + 1} of {len(jobs)}: {jobs[new].folder.name}")
                        running[self._server.start(partial(_run_here, waiting.pop(new)))] = new
                    ended: Any = wait(running)[0]
                    statuses[running.pop(ended)] = exit_status(ended)
                if statuses[number] and job.once:  # one that was killed has left no traceback
                    with job.log.open("a") as output:
                        print(f"The job ended with exit status {statuses[number]}.", file=output)
                yield job.finished if job.once else not statuses[number]
        finally:
            _stop(list(running))


def _run_here(job: CellJob) -> None:
    job()
    if job.once:  # its result is stored, and Python would take most of a second to unload torch
        sys.stdout.flush()
        os._exit(0)


def _stop(running: list[Connection]) -> None:
    for connection in running:
        with suppress(OSError):  # it has just ended
            connection.send("stop")
    for connection in running:
        exit_status(connection)
