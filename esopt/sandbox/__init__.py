"""Where code that a model wrote may run. docs/sandbox.md says what that protects, and what it does not."""

import math
import os
import socket
import threading
import weakref
from collections.abc import Mapping
from typing import Self

from esopt.errors import EsoptError
from esopt.sandbox.bubblewrap import launch, shut_down
from esopt.sandbox.process import Outcome, Process

__all__ = ["Outcome", "Process", "Sandbox"]

MAX_COMMAND_BYTES = 100_000  # Linux passes an argument of 128 KiB at most
_connections: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Sandbox:
    """A shell, one command at a time, whose working directory /workspace lasts until `close`."""

    def __init__(
        self,
        files: Mapping[str, str | os.PathLike[str]] | None = None,  # read-only: {path inside: file or folder here}
        *,
        timeout: float = 20.0,
        memory_mb: int = 2048,
        processes: int = 64,
        disk_mb: int = 256,
        output_bytes: int = 65_536,
    ) -> None:
        sizes = {"memory_mb": memory_mb, "processes": processes, "disk_mb": disk_mb, "output_bytes": output_bytes}
        for name, value in sizes.items():
            if not (isinstance(value, int) and 0 < value < 2**31):
                raise EsoptError(f"The sandbox's {name} must be a whole number above 0, not {value!r}.")
        if not 0 < timeout < math.inf:
            raise EsoptError(f"The sandbox's timeout must be a finite number above 0, not {timeout!r}.")
        self._timeout, self._output_bytes = timeout, output_bytes
        self._turn = threading.RLock()
        self._latest: Process | None = None
        self._connection, bubblewrap, supervisor = launch(files or {}, memory_mb << 20, processes, disk_mb << 20)
        _connections.add(self._connection)
        self._shut_down = weakref.finalize(self, shut_down, self._connection, bubblewrap, supervisor)

    def run(self, command: str, stdin: str = "", timeout: float | None = None) -> Outcome:
        """Run a bash command to its end, or to a limit. Nothing that it started outlives the call."""
        with self._turn, self.start(command) as process:
            return process.finish(stdin, timeout)

    def start(self, command: str) -> Process:
        """Start a bash command that stays, to answer lines on its standard input."""
        script = command.encode(errors="replace")
        if len(script) > MAX_COMMAND_BYTES or b"\0" in script:  # a model's mistake, so an outcome and not an error
            script = b"echo 'A command may have %d bytes at most, and no NUL.' >&2; exit 126" % MAX_COMMAND_BYTES
        with self._turn:
            if not self._shut_down.alive:
                raise EsoptError("The sandbox is closed.")
            if self._latest and self._latest.running:
                raise EsoptError("A sandbox runs one command at a time: stop() the one that was started.")
            self._latest = Process(self._connection, script, self._timeout, self._output_bytes)
            return self._latest

    def close(self) -> None:
        """End every process, and discard the files."""
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _disown() -> None:
    """A sandbox ends when its connection closes, so a fork of the owner must not hold that open."""
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_disown)
