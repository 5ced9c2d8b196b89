"""Starts processes that have their imports done already, as forks of a server that did them once.

The server forks a supervisor for each piece of work, and the supervisor forks the process that does it. A supervisor
runs none of that work, so it can always end the process and what that started. The fork server of `multiprocessing`
offers no such cleanup, and its processes skip Python's own exit, which flushes the files that a user's hook left open.
"""

import os
import pickle
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from math import inf
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from esopt.processes import ROOT_GRACE, ProcessTree, ending_descendants, kill_started_since, let_outlive

IMPORTS = ("esopt.training.trainer", "esopt.engines.transformers", "transformers.modeling_utils")
_until_exit = ExitStack()


class ForkServer:
    """Starts when it is first needed, and ends with this object."""

    def __init__(self, imports: Sequence[str]) -> None:
        self._imports = (*IMPORTS, *imports)
        self._process: ProcessTree | None = None

    def start(self, work: Callable[[], Any]) -> Connection:
        """The connection brings the exit status. Any message on it stops the process, and so does closing it."""
        if not self._process or self._process.poll() is not None:
            self._requests, served = socket.socketpair()
            with served:
                command = [sys.executable, "-c", f"import {__name__} as server; server.serve()", str(served.fileno())]
                self._process = ProcessTree([*command, *self._imports], pass_fds=[served.fileno()])
            weakref.finalize(self, self._process.end)
            self._requests.recv(1)  # once the imports are done
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        ours.send((Path.cwd(), sys.path, pickle.dumps(work)))
        return ours


def exit_status(connection: Connection) -> int:
    with connection, suppress(EOFError, OSError):
        return int(connection.recv())
    return -signal.SIGKILL  # the supervisor itself was killed


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command
    requests = socket.socket(fileno=int(sys.argv[1]))
    for module in () if _has_gpu() else sys.argv[2:]:  # an import may start CUDA, which does not survive a fork
        with suppress(Exception):  # work that needs the module will report this
            import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors are not waited for
    requests.send(b".")
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if not os.fork():
                requests.close()
                _fork_work(connection)


def _has_gpu() -> bool:
    """Asked in a fork, because asking starts CUDA."""
    import torch

    if not (pid := os.fork()):
        os._exit(torch.cuda.is_available())
    return os.waitpid(pid, 0)[1] != 0


def _fork_work(connection: Connection) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder, sys.path, work = connection.recv()
    let_outlive()  # out of the server's process tree, into one of its own
    _until_exit.enter_context(ending_descendants())
    if pid := os.fork():
        status = _supervise(pid, connection)
        kill_started_since(0)
        with suppress(OSError):
            connection.send(status)
        os._exit(0)
    connection.close()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that environments are closed
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C comes as the command's stop, and must not interrupt twice
    os.chdir(folder)
    import_module("numpy.random").seed()  # or every fork would draw the same numbers
    pickle.loads(work)()
    raise SystemExit


def _supervise(pid: int, connection: Connection) -> int:
    """A command that asks for a stop waits for it. One that has died cannot, so then the process has a deadline."""
    deadline, stopping = inf, False
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            return -signal.SIGKILL
        time.sleep(0.02)
        if connection.poll():
            if not stopping:
                os.kill(pid, signal.SIGTERM)
                stopping = True
            try:
                connection.recv()
            except (EOFError, OSError):
                deadline = min(deadline, time.monotonic() + ROOT_GRACE)
    return os.waitstatus_to_exitcode(ended[1])
