"""Runs inside the sandbox, and imports nothing of ours. It stays warm, and forks a child for each program.

It passes each line of input to the child, and the child's one line back: first the program, then instance after
instance. An empty line ends the child, and is answered with "clean" only if it left nothing behind. The child has no
way to the real pipes, so it cannot pose as this process to the next program.
"""

import base64
import contextlib
import ctypes
import inspect  # noqa: F401  (imported once here, and not by every child)
import os
import pickle
import random
import resource
import signal
import socket
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.random

PR_SET_DUMPABLE = 4
FILE = "<program>"
WRITABLE = ("/workspace", "/tmp", "/dev/shm")


def serve(longest_line: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # a child cannot trace it, or open its descriptors
    untouched, requests = _traces(), sys.stdin.buffer
    while line := requests.readline():
        if line != b"\n":
            ours, theirs = socket.socketpair()
            if not (child := os.fork()):
                try:
                    ours.close()
                    _be_the_child(theirs)
                finally:
                    os._exit(1)
            theirs.close()
            with ours, ours.makefile("rb", 1 << 16) as replies:
                while line.strip():
                    reply = b""
                    with contextlib.suppress(ConnectionError):
                        ours.sendall(line)
                        reply = replies.readline(longest_line)
                    _say(reply if reply.endswith(b"\n") else _fate(child, reply))
                    line = requests.readline()
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        _say(b"clean\n" if _traces() == untouched else b"dirty\n")


def _say(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def _fate(child: int, unfinished: bytes) -> bytes:
    if unfinished:
        return b"!its result is too large, or was cut short\n"
    ending = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert ending
    if ending.si_code == os.CLD_EXITED:
        return b"!it exited with status %d\n" % ending.si_status
    return b"!time\n" if ending.si_status == signal.SIGPROF else b"!it crashed with signal %d\n" % ending.si_status


def _traces() -> list[Any]:
    """What a child could leave for the next: processes, files, and changes to the limits that it would inherit."""
    processes = set(Path("/proc").glob("[0-9]*"))
    limits = [resource.getrlimit(kind) for name, kind in vars(resource).items() if name.startswith("RLIMIT_")]
    return [processes, [Path(folder).stat().st_ctime_ns for folder in WRITABLE], limits, os.sched_getaffinity(0)]


def _be_the_child(channel: socket.socket) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    requests = (pickle.loads(base64.b64decode(line)) for line in channel.makefile("rb"))  # from outside, so trusted
    try:
        for reply in _replies(requests):
            channel.sendall(reply + b"\n")
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE]
        message = f"{type(error).__name__}: {error}"[:300] + (f" (line {lines[-1]})" if lines else "")
        channel.sendall(f"!{' '.join(message.split())}\n".encode(errors="replace"))


def _replies(requests: Iterator[Any]) -> Iterator[bytes]:
    code, name, play_source, seconds = next(requests)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # counts CPU time, so other work on the machine does not use it up
    np.random.bit_generator.randbits = random.getrandbits  # type: ignore[attr-defined]  # seeds default_rng() too
    _seed(0)
    problem: dict[str, Any] = {}
    exec(play_source, problem)
    program = sys.modules["program"] = types.ModuleType("program")
    exec(compile(code, FILE, "exec"), vars(program))
    names = (name + suffix for suffix in ("", "_v1", "_v2", "_v3"))  # as the programs of ReEvo and its heirs have
    if not (functions := [vars(program)[n] for n in names if callable(vars(program).get(n))]):
        raise NameError(f"the program defines no function {name}")
    yield b"ready"
    for instance, seed in requests:
        _seed(seed)
        answer = np.asarray(problem["play"](functions[0], instance), dtype=np.float64, order="C")
        yield f"{' '.join(map(str, answer.shape))}:".encode() + base64.b64encode(answer.tobytes())


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
