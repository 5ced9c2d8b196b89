"""The owner's side of one command: its pipes, its time limit, and what is kept of its output."""

import contextlib
import os
import select
import socket
import time
from dataclasses import dataclass
from io import FileIO
from typing import Literal, Self

from esopt.errors import EsoptError

Limit = Literal["time", "memory", "output"]

FLOOD_BYTES = 64 << 20  # of output left out, after which a command is stopped
GRACE = 300.0  # seconds for the supervisor to end a command, and perhaps to go through millions of its files
KILLED = 137
# Neither an EsoptError nor a ConnectionError: the episode is played again, and fails if its replies were the cause.
LOST = "The sandbox was closed or killed while it was in use."


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    status: int  # as a shell gives it: 128 + n after signal n
    limit: Limit | None = None  # the one at which the command was stopped


class _Output:
    """The head and the tail of a stream."""

    def __init__(self, pipe: FileIO, size: int) -> None:
        self.pipe, self.size, self.kept, self.dropped = pipe, size, bytearray(), 0

    def read(self) -> None:
        if chunk := self.pipe.read(65_536):
            self.kept += chunk
        else:
            self.pipe.close()

    def trim(self) -> None:
        if (excess := len(self.kept) - self.size) > 0:
            del self.kept[self.size // 2 : self.size // 2 + excess]
            self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self.kept[: self.size // 2] + gap + self.kept[self.size // 2 :]).decode(errors="replace")


class Process:
    """From `Sandbox.start`. For one thread at a time."""

    def __init__(self, supervisor: socket.socket, script: bytes, timeout: float, output_bytes: int) -> None:
        self._timeout, self._unsent = timeout, bytearray()
        self._outcome: Outcome | None = None
        self._line, far_end = socket.socketpair()
        self._line.settimeout(GRACE)
        (stdin, self._stdin), (out, stdout), (err, stderr) = _pipe(), _pipe(), _pipe()
        self._stdout, self._stderr = _Output(out, output_bytes), _Output(err, output_bytes)
        for end in (self._stdin, out, err):
            os.set_blocking(end.fileno(), False)
        with stdin, stdout, stderr, far_end:
            descriptors = [stdin.fileno(), stdout.fileno(), stderr.fileno(), far_end.fileno()]
            try:
                socket.send_fds(supervisor, [script or b":"], descriptors)
            except OSError as error:
                self._release()
                raise RuntimeError(LOST) from error

    @property
    def running(self) -> bool:
        """Until it is stopped, or seen to have ended."""
        return self._line.fileno() >= 0

    def ask(self, line: str, timeout: float | None = None) -> str | None:
        """Send a line and return the next line of output. None if it ended or met a limit: `stop` tells which."""
        if "\n" in line:
            raise EsoptError("ask() sends one line. Encode text that has line breaks, for example as JSON.")
        if not self.running:
            return None
        self._unsent += f"{line}\n".encode(errors="replace")
        output = self._stdout
        limit = self._exchange(timeout, one_line=True)
        if (end := output.kept.find(b"\n", 0, output.size + 1)) < 0:
            self._end(limit)
            return None
        answer, output.kept = output.kept[:end], output.kept[end + 1 :]
        return answer.decode(errors="replace")

    def finish(self, stdin: str = "", timeout: float | None = None) -> Outcome:
        """Send the rest of its input, and wait for it to end."""
        if not self.running:
            return self.stop()
        self._unsent += stdin.encode(errors="replace")
        return self._end(self._exchange(timeout, one_line=False))

    def stop(self) -> Outcome:
        """End it now, if it has not ended, with all that it started. The outcome has the output not yet taken."""
        return self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.running:
            with contextlib.suppress(RuntimeError):  # a lost sandbox has no process left to stop
                self.stop()

    def _exchange(self, timeout: float | None, one_line: bool) -> Limit | None:
        """Write and read until the command ends or meets a limit, or has given one line."""
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)
        stdout, stderr, searched = self._stdout, self._stderr, 0
        while not (one_line and stdout.kept.find(b"\n", searched, stdout.size + 1) >= 0):
            searched = len(stdout.kept)
            if not one_line:
                stdout.trim()
                if not self._unsent:
                    self._stdin.close()
            stderr.trim()
            if len(stdout.kept) > stdout.size or stdout.dropped + stderr.dropped > FLOOD_BYTES:
                return "output"
            if (left := deadline - time.monotonic()) <= 0:
                return "time"
            outputs = {output.pipe.fileno(): output for output in (stdout, stderr) if not output.pipe.closed}
            poll = select.poll()
            for descriptor in (*outputs, self._line.fileno()):
                poll.register(descriptor, select.POLLIN)
            if self._unsent:
                poll.register(self._stdin, select.POLLOUT)
            ready = dict(poll.poll(1000 * min(left, 3600)))
            if ready.keys() == {self._line.fileno()}:
                break
            for descriptor in ready.keys() & outputs:
                outputs[descriptor].read()
            if self._unsent and self._stdin.fileno() in ready:
                try:
                    del self._unsent[: self._stdin.write(self._unsent) or 0]
                except BrokenPipeError:
                    self._unsent.clear()
        return None

    def _end(self, limit: Limit | None) -> Outcome:
        if self.running:
            try:
                self._line.shutdown(socket.SHUT_WR)
                if ending := self._line.recv(16).decode():
                    for output in (self._stdout, self._stderr):
                        while not output.pipe.closed:
                            output.read()
                        output.trim()
                    status = int(ending) if ending.isdigit() else KILLED
                    limit = "memory" if ending == "memory" else limit
                    self._outcome = Outcome(self._stdout.text(), self._stderr.text(), status, limit)
            except OSError as error:
                raise RuntimeError(LOST) from error
            finally:
                self._release()
        if self._outcome is None:
            raise RuntimeError(LOST)
        return self._outcome

    def _release(self) -> None:
        for end in (self._line, self._stdin, self._stdout.pipe, self._stderr.pipe):
            end.close()


def _pipe() -> tuple[FileIO, FileIO]:
    read, write = os.pipe()
    os.fchmod(read, 0o666)  # so that a command can open /dev/stdout, even as another user
    return FileIO(read, "r"), FileIO(write, "w")
