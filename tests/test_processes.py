"""Nothing outlives a run, and nothing that the run did not start is ended."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import esopt
from esopt.jobs.launcher import call
from esopt.tasks.environments.hosts import ProcessHost

USER_CODE = """
import os, signal, subprocess, time
from pathlib import Path

def escape():
    '''Leaves a process with another session, no parent and no environment variables, which ignores SIGTERM.'''
    script = "trap '' TERM; sleep 300 >/dev/null 2>&1 & : > pid-$!"
    subprocess.run(["/bin/sh", "-c", script], env={"PATH": os.defpath}, start_new_session=True)

def stall():
    Path(f"pid-{os.getpid()}").touch()
    Path("stalled").touch()
    time.sleep(300)

def hook(generation):
    escape()
    stall()

class Env:
    def reset(self, seed):
        return f"Problem {seed}.", {}

    def step(self, reply):
        if reply in ("return", "die", "hang"):
            escape()
        if reply == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if reply == "hang":
            stall()
        return "Done.", 0.0, False, False, {}

class Stalling(Env):
    def step(self, reply):
        escape()
        stall()

    def close(self):
        Path("closed").touch()
"""


def noted():
    return {int(file.name.removeprefix("pid-")) for file in Path().glob("pid-*")}


def running(pids):
    found = set()
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.add(pid)
    return found


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def kill_once_stalled(*command):
    """Returns the processes that are left."""
    with subprocess.Popen([sys.executable, *command]) as process:
        try:
            eventually(lambda: Path("stalled").exists() or process.poll() is not None, 300)
            assert process.poll() is None
            for child in psutil.Process(process.pid).children(recursive=True):
                Path(f"pid-{child.pid}").touch()
        finally:
            process.kill()
    eventually(lambda: not running(noted()))
    return running(noted())


@pytest.fixture(autouse=True)
def user_code(own_directory):
    Path("escaping.py").write_text(USER_CODE)
    yield
    for pid in running(noted()):
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).cwd() == str(Path.cwd()):
                process.kill()


@pytest.fixture
def started():
    """A host with one episode under way."""
    hosts = []

    def start(timeout=60):
        hosts.append(host := ProcessHost("escaping:Env", "task.env", timeout))
        factory = esopt.make_task(esopt.GymConfig(env="escaping:Env")).factory(esopt.Problem("train", 0))
        host.reset(0, factory, 0)
        return host

    yield start
    for host in hosts:
        host.shut_down()


def test_an_environments_daemon_ends_with_the_run_and_the_callers_own_processes_go_on(started):
    host = started()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as own:
        host.step(0, "return")
        assert running(noted())
        host.shut_down()
        assert not running(noted()) and own.poll() is None


def test_an_environments_daemon_ends_with_its_worker_and_another_workers_goes_on(started):
    started().step(0, "return")
    others = noted()
    assert "died" in started().step(0, "die").detail
    assert running(noted()) == others < noted()


def test_a_timeout_ends_the_daemon_of_that_step_and_no_earlier_one(started):
    host = started(timeout=2)
    host.step(0, "return")
    earlier = noted()
    time.sleep(0.05)  # start times are in clock ticks
    assert host.step(0, "hang").kind == "timeout"
    assert len(noted()) == 3 and running(noted()) == earlier | {host._process.pid}


def test_a_command_leaves_no_daemon():
    assert call([sys.executable, "-c", "import escaping; escaping.escape(); exit(3)"]) == 3
    assert noted() and not running(noted())


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=submitit_local"]], ids=["in_turn", "local_launcher"])
@pytest.mark.slow
def test_a_killed_sweep_ends_its_cell_in_good_order(arguments, launcher):
    assert not kill_once_stalled("-m", "esopt", "train", "-m", *arguments, "task.env=escaping:Stalling", *launcher)
    assert Path("closed").exists()


def test_a_killed_command_ends_what_its_hook_started(arguments):
    assert not kill_once_stalled("-m", "esopt", "train", *arguments, "hook=escaping:hook")
