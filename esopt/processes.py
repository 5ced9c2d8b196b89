"""Ends what a run has started, however the run ends.

A process tree is known by a mark that all its members inherit: a random number in the soft limit on file locks, which
Linux does not enforce. Unlike a parent, a session or an environment variable, the mark survives `setsid`, a double
fork and `env -i`, and Slurm does not pass it to its jobs. A process that was killed outright cannot end its trees, so
each tree has a watchdog. That runs this file as a script, and so the file imports nothing of ours.
"""

import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

RLIMIT_LOCKS = 10
LOWEST_MARK = 1 << 62  # far above any limit that someone would set
PID_BITS = 22  # a mark ends in the pid of its tree's root
ROOT_GRACE = 5.0  # seconds in which a root whose owner has died may still close its environments
GRACE = 1.0  # seconds from SIGTERM to SIGKILL for the others
SCRIPT = [sys.executable, "-I", "-S", __file__]


class ProcessTree(subprocess.Popen[bytes]):
    """A command that ends with all its descendants, at `end()` or when this process dies."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._tree = _new_tree()
        self._watchdog = _start_watchdog(self._tree)
        try:
            super().__init__([*SCRIPT, "root", str(self._tree), str(os.getpid()), *command], **options)
        except BaseException:
            self._stop_watchdog()
            raise

    def end(self) -> None:
        self.kill()
        self.wait()
        _end(self._tree)
        self._stop_watchdog()

    def _stop_watchdog(self) -> None:
        self._watchdog.kill()
        self._watchdog.wait()


@contextmanager
def ending_descendants() -> Iterator[None]:
    """What any thread starts inside this block ends with this process. So it is for commands, not for libraries."""
    if _tree_of(0):  # whoever started this process sees to that, and finds it by the mark that it has
        yield
        return
    tree, limits = _new_tree(), resource.getrlimit(RLIMIT_LOCKS)
    _watchdogs.append(_start_watchdog(tree))
    _mark(tree)
    try:
        yield
    finally:
        resource.setrlimit(RLIMIT_LOCKS, limits)


_watchdogs: list[subprocess.Popen[bytes]] = []  # they act after the exit handlers, which may still need their children


def let_outlive(pid: int = 0) -> None:
    """Takes a process, by default this one, and its future children out of their tree."""
    hard = resource.prlimit(pid, RLIMIT_LOCKS)[1]
    resource.prlimit(pid, RLIMIT_LOCKS, (hard, hard))


def kill_started_since(moment: float) -> None:
    """The other members of this process's tree that began after this reading of CLOCK_BOOTTIME."""
    if tree := _tree_of(0):
        _kill(tree, int(moment * os.sysconf("SC_CLK_TCK")))


def _new_tree() -> int:
    return (LOWEST_MARK | int.from_bytes(os.urandom(8)) % LOWEST_MARK) >> PID_BITS


def _mark(tree: int) -> None:
    if resource.getrlimit(RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:  # else there is no room for a mark
        resource.setrlimit(RLIMIT_LOCKS, (tree << PID_BITS | os.getpid(), resource.RLIM_INFINITY))


def _mark_of(pid: int) -> int:
    with suppress(OSError):  # it has ended, or is another user's
        if (limit := resource.prlimit(pid, RLIMIT_LOCKS)[0]) >= LOWEST_MARK:
            return limit
    return 0


def _tree_of(pid: int) -> int:
    return _mark_of(pid) >> PID_BITS


def _members(tree: int, since: int = 0) -> Iterator[int]:
    """Those that still run, but for this process. `since` is in clock ticks from boot."""
    for pid in (int(folder.name) for folder in Path("/proc").iterdir() if folder.name.isdigit()):
        if pid != os.getpid() and _tree_of(pid) == tree:
            with suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                state, threads, started = fields[0], int(fields[17]), int(fields[19])
                if started >= since and (state != b"Z" or threads > 1):
                    yield pid


def _send(number: int, pids: Iterator[int]) -> bool:
    """Whether any process got the signal."""
    reached = False
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
            reached = True
    return reached


def _terminate(tree: int, grace: float, only_root: bool = False) -> None:
    def chosen() -> Iterator[int]:
        return (pid for pid in _members(tree) if not only_root or _mark_of(pid) == tree << PID_BITS | pid)

    deadline = time.monotonic() + grace
    if _send(signal.SIGTERM, chosen()):
        while any(chosen()) and time.monotonic() < deadline:
            time.sleep(0.02)


def _kill(tree: int, since: int = 0) -> None:
    """Again and again, since members may fork meanwhile. One that hangs in the kernel is not awaited for long."""
    deadline = time.monotonic() + ROOT_GRACE
    while _send(signal.SIGKILL, _members(tree, since)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _end(tree: int) -> None:
    _terminate(tree, GRACE)
    _kill(tree)


def _start_watchdog(tree: int) -> subprocess.Popen[bytes]:
    """In no tree and in a session of its own, so that what ends its owner leaves it to do its work."""
    null, command = subprocess.DEVNULL, [*SCRIPT, "watchdog", str(tree), str(os.getpid())]
    watchdog = subprocess.Popen(command, stdin=null, stdout=null, stderr=null, start_new_session=True)
    let_outlive(watchdog.pid)
    return watchdog


def _watch(tree: int, owner: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Slurm signals every process of a job
    # PR_SET_PDEATHSIG would fire when the owner's thread ends, and a pipe would be held open by the owner's forks.
    while os.getppid() == owner:
        time.sleep(0.1)
    _terminate(tree, ROOT_GRACE, only_root=True)
    _end(tree)


def _become_root(tree: int, owner: int, command: list[str]) -> None:
    _mark(tree)
    if os.getppid() == owner:  # else the watchdog may have come and gone before there was a mark
        os.execvp(command[0], command)


if __name__ == "__main__":
    if sys.argv[1] == "root":
        _become_root(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
    else:
        _watch(int(sys.argv[2]), int(sys.argv[3]))
