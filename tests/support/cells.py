"""Work for cells, which must be importable in the cells' own processes, and a way to do without those."""

import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

from tests.support import ROOT

left_open = []


def run_cells_here(patch):
    """In this process, which has its imports done already. For tests of what cells compute, not of how they are run."""

    def run(_, jobs):
        for job in jobs:
            job()
            yield True

    patch.setattr("esopt.jobs.runner.CellRunner.run", run)
    patch.setattr(os, "dup2", lambda *_: None)
    patch.setattr("torch.set_num_threads", lambda _: None)


def run_experiment_here(name, *arguments, monkeypatch):
    with monkeypatch.context() as patch:
        run_cells_here(patch)
        patch.chdir(ROOT)
        patch.setattr(sys, "argv", ["", *arguments])
        import_module(f"experiments.{name}.__main__").main()


def fragile(folder, how):
    if how == "raises":
        raise ValueError("the cause")
    if how == "dies":
        os._exit(7)
    return [{"value": 1}]


def slow():
    Path(f"ran-{os.getpid()}").touch()
    time.sleep(0.5)
    return "result"


def leave_a_daemon():
    script = "trap '' TERM; sleep 300 >/dev/null 2>&1 & : > pid-$!"
    subprocess.run(["/bin/sh", "-c", script], env={"PATH": os.defpath}, start_new_session=True)


def stall(deaf=False):
    if deaf:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    leave_a_daemon()
    try:
        Path(f"pid-{os.getpid()}").touch()
        Path("stalled").touch()
        time.sleep(300)
    finally:
        Path("closed").touch()


def note_a_random_number():
    import numpy

    left_open.append(file := Path("numbers").open("a"))  # noqa: SIM115
    print(numpy.random.random(), file=file)
