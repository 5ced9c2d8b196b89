"""Starts and ends one bubblewrap container, with the supervisor as its first process."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from esopt.errors import EsoptError
from esopt.sandbox import seccomp, view

NEEDS = (
    "Code that a model wrote runs only in a sandbox, which needs Linux 5.14 or later, user namespaces, and "
    "bubblewrap 0.8 or later (apt install bubblewrap, or conda-forge's)."
)
NOBODY = 65534
# Linux does not limit root's processes, so root becomes nobody. It keeps the right to read the files that it shows.
AS_NOBODY = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
    *("--inh-caps=-all,+dac_read_search", "--ambient-caps=-all,+dac_read_search"),
]


def launch(
    files: Mapping[str, str | os.PathLike[str]], memory: int, processes: int, disk: int
) -> tuple[socket.socket, "subprocess.Popen[bytes]", int]:
    """The connection to the supervisor, the bwrap process, and the supervisor's pid. Sizes are in bytes."""
    if sys.platform != "linux" or not (program := shutil.which("bwrap")):
        raise EsoptError(f"{NEEDS} There is no bwrap on the PATH.")
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        passed: list[int] = []

        def hand_over(descriptor: int) -> str:
            passed.append(descriptor)
            theirs.callback(os.close, descriptor)
            return str(descriptor)

        def readable(content: bytes) -> str:
            read, write = os.pipe()
            os.write(write, content)
            os.close(write)
            return hand_over(read)

        # Not --die-with-parent, which would end the sandbox with the thread that made it.
        options = ["--unshare-all", "--unshare-user", "--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"]
        options += ["--seccomp", readable(seccomp.program()), *view.mounts(files, disk, readable)]
        info, info_end = os.pipe()
        ours.callback(os.close, info)
        options += ["--info-fd", hand_over(info_end)]
        if root := _is_root():
            mapped_end, mapped = os.pipe()
            ours.callback(os.close, mapped)
            options += ["--userns-block-fd", hand_over(mapped_end)]
            for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_DAC_READ_SEARCH"):
                options += ["--cap-add", capability]
        connection, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        connection.setblocking(True)  # whatever socket.setdefaulttimeout says
        command = [*(AS_NOBODY if root else []), "python", "-I", "-S", view.SUPERVISOR, str(memory), str(processes)]
        with far_end:
            far_end.setblocking(True)
            bubblewrap = subprocess.Popen(
                [program, *options, "--", *command],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=passed,
                env=view.ENVIRONMENT,
                start_new_session=True,  # no terminal, and no Ctrl-C
            )
        theirs.close()
        assert bubblewrap.stderr
        ours.enter_context(bubblewrap.stderr)
        try:
            supervisor = json.loads(b"".join(iter(lambda: os.read(info, 4096), b"")))["child-pid"]
            if root:
                for name in ("uid_map", "gid_map"):
                    Path(f"/proc/{supervisor}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
                os.write(mapped, b"\n")
            if not connection.recv(16):
                raise ConnectionError("the supervisor did not start")
        except BaseException as error:
            connection.close()
            os.killpg(bubblewrap.pid, signal.SIGKILL)
            complaint = bubblewrap.communicate()[1].decode(errors="replace").strip()
            if isinstance(error, OSError | ValueError):
                raise EsoptError(f"{NEEDS} It does not start here: {complaint or error}") from error
            raise
    return connection, bubblewrap, supervisor


def shut_down(connection: socket.socket, bubblewrap: "subprocess.Popen[bytes]", supervisor: int) -> None:
    """Linux ends every process of the container with its first, and bwrap waits for that."""
    if connection.fileno() >= 0:  # else this is a fork of the owner
        if bubblewrap.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(supervisor, signal.SIGKILL)
        connection.close()
        bubblewrap.wait()


def _is_root() -> bool:
    """Of the machine. The root of a rootless container is an ordinary user."""
    return os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]
