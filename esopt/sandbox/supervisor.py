"""The first process inside a sandbox: it runs each command, watches its memory, and ends whatever it leaves behind.

As pid 1 it gets no signal from inside that it does not ask for, and when it exits Linux ends the others. A request
on its standard input is a script and four descriptors: the command's three streams, and a line on which the owner
hangs up to stop the command, and is told how it ended. It imports little, since every sandbox waits for that.
"""

# ruff: noqa: PTH101, PTH106, PTH108, PTH123, PTH208
import contextlib
import ctypes
import os
import resource
import select
import signal
import socket
import stat
import sys
import time

WRITABLE = ("/workspace", "/tmp", "/dev/shm")
POLL_SECONDS = 0.02
INODE_BYTES = 1024  # of kernel memory for each file, which the size of a tmpfs does not count
FILES_SHARE = 0.5  # of the memory. Files outlast their command, so the rest is kept for the next one's processes.
DEEPEST = 15  # levels of folders: at 256 bytes a name, a deeper path may be too long to open
PR_SET_DUMPABLE = 4
CLOCK_REALTIME_COARSE = 5  # the clock of a file's times


def serve(memory: int, processes: int) -> None:
    if os.getpid() != 1:  # anywhere else, kill(-1) would end all of the user's processes
        raise SystemExit("The supervisor runs only as the first process of a sandbox.")
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # commands cannot trace it, or open its descriptors
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    os.closerange(3, 2**16)
    _limit(resource.RLIMIT_NPROC, processes + 1)
    if not os.fork():  # fails before Linux 5.14, which counts the user's processes outside the sandbox too
        os._exit(0)
    os.wait()
    owner = socket.socket(fileno=0)
    owner.send(b"ready")
    most_files = int(memory * FILES_SHARE / INODE_BYTES)
    while True:
        script, descriptors, _, _ = socket.recv_fds(owner, 2**17, 4)
        if not descriptors:
            return
        *streams, line = descriptors
        started = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        if not (command := os.fork()):
            _become(script, streams, memory)
        for stream in streams:
            os.close(stream)
        ending = _watch(command, line, memory, most_files)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(-1, signal.SIGKILL)
            while True:
                os.wait()
        for folder in WRITABLE:
            _unlock(folder)
        if _files() > most_files:
            ending = "memory"
            _remove_newest_files(most_files, started)
        with contextlib.suppress(ConnectionError):
            os.write(line, ending.encode())
        os.close(line)


def _become(script: bytes, streams: list[int], memory: int) -> None:
    try:
        os.setsid()  # `kill 0` must not reach bwrap, which is outside
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.closerange(3, 2**16)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python
            signal.signal(ignored, signal.SIG_DFL)
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, 256)  # pipes and sockets hold memory too
        _limit(resource.RLIMIT_DATA, memory)
        os.execv("/bin/bash", [b"bash", b"-c", b"--", script])
    finally:
        os._exit(126)


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def _watch(command: int, line: int, memory: int, most_files: int) -> str:
    """The exit status as a shell gives it, or "memory", or "stopped"."""
    while True:
        signal.sigtimedwait([signal.SIGCHLD], POLL_SECONDS)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                status = os.waitstatus_to_exitcode(ended[1])
                return str(status if status >= 0 else 128 - status)
        if select.select([0, line], [], [], 0)[0]:
            return "stopped"
        files = _files()
        held = sum(_memory_of(pid) for pid in os.listdir("/proc") if pid.isdigit() and pid != "1")
        if files > most_files or held + files * INODE_BYTES > memory:
            return "memory"


def _files() -> int:
    return sum(usage.f_files - usage.f_ffree for usage in map(os.statvfs, WRITABLE))


def _unlock(folder: str) -> None:
    if (mode := os.lstat(folder).st_mode) & stat.S_IRWXU != stat.S_IRWXU:
        with contextlib.suppress(OSError):
            os.chmod(folder, mode | stat.S_IRWXU)


def _remove_newest_files(most: int, started: int) -> None:
    """bwrap cannot limit the files of a tmpfs, so those that it should have refused are removed afterwards.

    Some more of the command's own go too, which leaves room for the next command's.
    """
    entries: list[tuple[int, str]] = []
    for folder in WRITABLE:
        _list_entries(folder, os.lstat(folder).st_dev, entries)
    entries.sort(key=lambda entry: -entry[0])
    for changed, path in entries:
        if _files() <= (most * 7 // 8 if changed >= started else most):
            break
        with contextlib.suppress(OSError):  # it holds one of the files that are shown read-only
            _remove(path)


def _list_entries(folder: str, device: int, entries: list[tuple[int, str]], depth: int = 1) -> int:
    """Adds (time of last change, path), a folder after its contents and no newer than they. Returns the oldest time."""
    oldest = os.lstat(folder).st_ctime_ns
    _unlock(folder)
    for name in os.listdir(folder):
        status = os.lstat(path := f"{folder}/{name}")
        if status.st_dev == device:
            is_opened = stat.S_ISDIR(status.st_mode) and depth < DEEPEST
            changed = _list_entries(path, device, entries, depth + 1) if is_opened else status.st_ctime_ns
            entries.append((changed, path))
            oldest = min(oldest, changed)
    return oldest


def _remove(path: str) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif os.access(path, os.R_OK) and not os.listdir(path):
        os.rmdir(path)
    else:  # these two programs reach any depth
        os.spawnv(os.P_WAIT, "/bin/bash", ["bash", "-c", 'exec <&-; chmod -R u+rwx "$0"; rm -rf "$0"', path])


def _memory_of(pid: str) -> int:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # the first may have ended, and then shows no memory
            with open(f"/proc/{pid}/task/{thread}/status", "rb") as status:
                sizes = [row.split()[1] for row in status if row.startswith((b"RssAnon:", b"RssShmem:", b"VmSwap:"))]
            if sizes:
                return 1024 * sum(map(int, sizes))
    return 0


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
