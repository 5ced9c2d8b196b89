"""The sandbox's promises, each tried with a harmless program, against files and listeners that the test made."""

import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from esopt import EsoptError, Sandbox
from tests.support import ROOT
from tests.support.needs import missing


@pytest.fixture(autouse=True)
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("needs bubblewrap: apt install bubblewrap")


@pytest.fixture
def box():
    with Sandbox(memory_mb=100, processes=8, disk_mb=2, output_bytes=1000) as sandbox:
        yield sandbox


def python(program):
    return f"python -S -c {shlex.quote(program)}"


def named(name):
    """The processes of this machine that were started with `exec -a name`."""
    return [process for process in psutil.process_iter(["cmdline"]) if (process.info["cmdline"] or [""])[0] == name]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_files_last_from_call_to_call_and_are_private(box):
    first = box.run("cat > note; pwd; echo oops > /dev/stderr; cd /; exit 3", stdin="é\n")
    assert (first.stdout, first.stderr, first.status, first.limit) == ("/workspace\n", "oops\n", 3, None)
    assert box.run("cat note").stdout == "é\n"
    with Sandbox() as other:
        assert other.run("ls -A").stdout == ""


def test_python_has_the_installed_packages_but_not_the_checkout():
    with Sandbox() as box:
        shown = box.run("python -c 'import sys, psutil; print(sys.version, psutil.__version__)'").stdout
        assert shown == f"{sys.version} {psutil.__version__}\n"
        assert box.run(f"test -e {shlex.quote(str(ROOT / 'pyproject.toml'))}").status == 1


def test_a_project_that_is_its_own_virtual_environment_shows_only_its_packages(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "installed.py").write_text("print('installed')")
    (tmp_path / "private.txt").write_text("private")
    command = f"python -m installed; ls {tmp_path}"
    program = (  # that environment lacks what the rest of esopt imports
        "import sys; package = sys.modules['esopt'] = type(sys)('esopt')\n"
        f"package.__path__ = [{str(ROOT / 'esopt')!r}]\n"
        f"from esopt.sandbox import Sandbox; print(Sandbox().run({command!r}).stdout)"
    )
    assert subprocess.check_output([tmp_path / "bin/python", "-c", program], text=True).split() == ["installed", "lib"]


def test_only_the_chosen_files_are_shown_and_they_are_read_only(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "private")
    (folder := tmp_path / "my códe").mkdir(0o700)
    for file in (tmp_path / "page", tmp_path / "private", folder / "main"):
        file.write_text(file.name)
        file.chmod(0o600 if file.name == "page" else 0o666)
    with Sandbox({"page.png": tmp_path / "page", "/code": folder}) as box:
        assert box.run("cat page.png /code/main").stdout == "pagemain"
        for refused in (f"cat {tmp_path}/private", "rm page.png", "echo > /code/main", "touch /new", "touch /dev/new"):
            assert box.run(refused).status == 1
        assert "private" not in box.run("env; cat /proc/*/environ").stdout
    assert (folder / "main").read_text() == "main"


def test_the_owners_listeners_are_out_of_reach(box):
    name = f"\0{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server(name, family=socket.AF_UNIX) as unix:
        for server, address in ((tcp, tcp.getsockname()), (unix, name)):
            command = python(f"import socket; socket.socket({server.family.value}).connect({address!r})")
            subprocess.run([sys.executable, *shlex.split(command)[1:]], check=True)
            assert "ConnectionRefusedError" in box.run(command).stderr


def test_time(box):
    outcome = box.run("trap '' TERM; echo begun; sleep 60", timeout=0.5)
    assert (outcome.stdout, outcome.status, outcome.limit) == ("begun\n", 137, "time")
    assert box.run("echo next").stdout == "next\n"


def test_the_memory_of_one_process_and_of_several(box):
    assert "MemoryError" in box.run(python("bytearray(120 << 20)")).stderr
    holder = python("import sys, time; held = b'x' * (45 << 20); time.sleep(float(sys.argv[1]))")
    assert box.run(f"{holder} 0.1").status == 0
    assert box.run(f"{holder} 60 & {holder} 60 & {holder} 60").limit == "memory"
    assert (
        box.run(python("import mmap, time; m = mmap.mmap(-1, 120 << 20); m[::4096]; time.sleep(60)")).limit == "memory"
    )


def test_empty_files_count_as_memory():
    with Sandbox(memory_mb=8) as box:
        assert box.run("for ((i = 0; i < 9000; i++)); do : > $i; done; sleep 60").limit == "memory"


FLOODS = {
    "files": "for name in names: open(name, 'w').close()",
    "links": "open(first := next(names), 'w').close()\nfor name in names: os.link(first, name)",
    "locked folders": "for name in names: os.mkdir(name); os.mkfifo(f'{name}/a'); os.chmod(name, 0)",
    "nested folders": "for name in names: os.mkdir(name); os.chdir(name)",
}


def flood(kind):
    return python(f"import os\nnames = (os.urandom(6).hex() for _ in iter(int, 1))\n{FLOODS[kind]}")


def count_files(box):
    usage = box.run("stat -f -c '%c %d' /workspace /tmp /dev/shm").stdout
    return sum(int(total) - int(free) for total, free in map(str.split, usage.splitlines()))


@pytest.mark.parametrize(("kind", "memory_mb"), [("files", 256), *((kind, 32) for kind in FLOODS)])
def test_a_sandbox_that_was_filled_with_files_stays_usable(kind, memory_mb):
    with Sandbox({"shown/page": __file__}, memory_mb=memory_mb, timeout=120) as box:
        box.run("echo kept > notes; sleep 0.02")
        assert box.run(flood(kind)).limit == "memory"
        ordinary = python("import time; held = b'x' * (5 << 20); time.sleep(0.1); open('new', 'w').write('made')")
        outcome = box.run(f"{ordinary} && cat notes new")
        assert (outcome.stdout, outcome.limit) == ("kept\nmade", None)
        assert box.run("sleep 0.1; rm notes").status == 0


def test_files_do_not_creep_past_the_memory_limit_command_by_command():
    with Sandbox(memory_mb=32) as box:
        at_first = count_files(box)  # more than the three folders if the checkout is shown under one of them
        limits = {box.run(f"mkdir {number}; cd {number}; touch {{1..2000}}").limit for number in range(12)}
        assert limits == {None, "memory"} and count_files(box) <= 16 * 1024
        assert box.run("ls 0 | wc -l").stdout == "2000\n"
        assert box.run("rm -r *").status == 0 and count_files(box) == at_first


def test_processes_are_counted_for_each_sandbox_alone(box):
    fill = python(
        "import os, signal\ninput()\nfor count in range(1, 30):\n"
        "    try: os.fork() or signal.pause()\n    except BlockingIOError: break\n"
        "print(count, flush=True); input()"
    )
    with Sandbox(processes=8) as other, box.start(f"exec {fill}") as first, other.start(f"exec {fill}") as second:
        assert first.ask("") == second.ask("") == "8"


@pytest.mark.parametrize("folder", ["/workspace", "/tmp", "/dev/shm"])
def test_disk(box, folder):
    outcome = box.run(f"head -c 3M /dev/zero > {folder}/big; stat -c %s {folder}/big")
    assert "No space left" in outcome.stderr and int(outcome.stdout) <= 2 << 20


def test_output_keeps_its_head_and_tail(box):
    generator = random.Random(0)
    for size in (0, 999, 1000, 1001, 65_536, 300_000):
        text = "".join(generator.choices("abc\n", k=size))
        kept = text if size <= 1000 else f"{text[:500]}\n[{size - 1000:,} bytes left out]\n{text[-500:]}"
        outcome = box.run("tee /dev/stderr", stdin=text)
        assert outcome.stdout == outcome.stderr == kept
    flood = box.run("yes")
    assert flood.limit == "output" and len(flood.stdout) < 1100


def test_calls_that_would_get_round_the_limits_are_refused(box):
    assert "not implemented" in box.run("unshare --user true").stderr
    memfd = "ctypes.CDLL(None, use_errno=True).memfd_create(b'x', 0); raise OSError(os.strerror(ctypes.get_errno()))"
    for call in (memfd, "resource.prlimit(1, resource.RLIMIT_NOFILE)", "os.setpriority(0, 0, 19)"):
        assert "not implemented" in box.run(python(f"import ctypes, os, resource; {call}")).stderr


def test_a_background_process_ends_with_its_call(box):
    name = str(uuid.uuid4())
    with box.start(f"setsid bash -c 'exec -a {name} sleep 60' & read") as process:
        assert eventually(lambda: named(name))
        assert process.finish("\n").status == 0
    assert not named(name)


@pytest.mark.parametrize(
    "command",
    [
        "kill -9 $PPID",
        "kill -STOP 1; kill -INT 1",
        "kill -9 0",
        "exec <&- >&- 2>&-",
        "chmod 0 . /tmp",
        "a\0b",
        "x" * 200_000,
    ],
    ids=lambda command: repr(command[:20]),
)
def test_a_command_cannot_disturb_the_next(box, command):
    box.run(command)
    assert box.run("echo fine > note; cp note /tmp; cat /tmp/note").stdout == "fine\n"
    assert "Permission denied" in box.run("readlink -v /proc/1/fd/0").stderr


def test_a_started_process_answers_lines_under_the_same_limits(box):
    server = "while read -r line; do eval $line; done"
    with box.start(server) as worker:
        assert [worker.ask("echo $((++count))") for _ in range(3)] == ["1", "2", "3"]
        assert worker.ask("head -c 1M /dev/zero >&2; echo heard") == "heard"
        with pytest.raises(EsoptError, match="one command at a time"):
            box.run("true")
    endings = {"sleep 60": (137, "time"), "cat /dev/zero": (137, "output"), "exit 4": (4, None)}
    for line, ending in endings.items():
        worker = box.start(server)
        assert worker.ask(line, timeout=0.1 if "sleep" in line else None) is None and worker.ask("echo") is None
        assert (worker.stop().status, worker.stop().limit) == ending


def test_sandboxes_outlive_the_threads_that_made_them():
    with ThreadPoolExecutor(6) as threads:
        boxes = list(threads.map(lambda _: Sandbox(), range(6)))
    with ThreadPoolExecutor(6) as threads:
        outcomes = threads.map(lambda number: boxes[number % 6].run(f"echo {number}"), range(24))
        assert [int(outcome.stdout) for outcome in outcomes] == list(range(24))
    for box in boxes:
        box.close()


def test_many_episodes_run_at_once_each_with_its_own_files():
    with ExitStack() as stack:
        boxes = [stack.enter_context(Sandbox(processes=2)) for _ in range(32)]
        workers = [box.start("read -r mine; echo $mine >> note; echo ready; read; cat note") for box in boxes]
        assert [worker.ask(str(number)) for number, worker in enumerate(workers)] == ["ready"] * 32
        assert [int(worker.finish("\n").stdout) for worker in workers] == list(range(32))


def test_an_interrupted_call_leaves_the_sandbox_usable(box):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        box.run("sleep 60")
    signal.signal(signal.SIGALRM, previous)
    assert box.run("echo next").stdout == "next\n"


def test_close_leaves_no_process_or_descriptor():
    me, name = psutil.Process(), str(uuid.uuid4())
    children, descriptors = set(me.children(recursive=True)), me.num_fds()
    with Sandbox() as box:
        worker = box.start(f"exec -a {name} sleep 60")
        assert eventually(lambda: named(name))
    assert not named(name) and set(me.children(recursive=True)) <= children
    with pytest.raises(RuntimeError, match="closed or killed"):
        worker.ask("")
    assert me.num_fds() <= descriptors
    with pytest.raises(EsoptError, match="closed"):
        box.run("true")


def test_a_killed_owner_leaves_no_process_even_if_its_fork_lives():
    name = str(uuid.uuid4())
    program = (
        "import os, sys, esopt; box = esopt.Sandbox(); assert 'torch' not in sys.modules\n"
        f"box.start('exec -a {name} sleep 60'); os.fork(); print(flush=True); sys.stdin.read()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe, cwd=ROOT) as owner:
        assert owner.stdout.readline() and owner.stdout.readline() and eventually(lambda: named(name))
        owner.kill()
        assert eventually(lambda: not named(name))


def test_without_a_working_bubblewrap_it_refuses(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EsoptError, match="no bwrap"):
        Sandbox()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(EsoptError, match=r"user namespaces.*No permissions"):
        Sandbox()


@pytest.mark.parametrize("wrong", [{"disk_mb": 0}, {"timeout": float("nan")}, {"files": {"a": "absent.png"}}])
def test_bad_settings_are_named(wrong):
    with pytest.raises(EsoptError, match=r"disk_mb|timeout|absent\.png"):
        Sandbox(**wrong)


@pytest.mark.skipif(os.getuid() != 0, reason="the tests above ran as an ordinary user")
@pytest.mark.slow
def test_all_of_this_holds_for_an_ordinary_user():
    """Root's interpreter may be in a folder that others cannot enter, so that user gets a view of its own."""
    needed = sorted(
        {form for path in map(Path, (sys.base_prefix, sys.prefix, ROOT)) for form in (path, path.resolve())}
    )
    closed = {folder for path in needed for folder in path.parents if not folder.stat().st_mode & 1}
    view = ["bwrap", "--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/tmp"]
    view += [word for folder in sorted(closed) for word in ("--tmpfs", folder)]
    view += [word for path in needed for word in ("--dir", path, "--ro-bind", path, path)]
    user = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups", "env", "HOME=/tmp", "TMPDIR=/tmp"]
    tests = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", __file__]
    result = subprocess.run([*view, *user, *tests], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0 and "passed, 1 skipped" in result.stdout, result.stdout + result.stderr
