"""Jobs on this machine: what they keep, and what is left of them."""

import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from esopt import CellJob, CellRunner
from esopt.jobs.fork_server import IMPORTS
from tests.support import ROOT, cells


@pytest.fixture(scope="module")
def runner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("esopt.jobs.fork_server.IMPORTS", ["numpy.random"])  # the others take seconds
        return CellRunner(2)


def survivors():
    found = []
    for file in Path().glob("pid-*"):
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(int(file.name.removeprefix("pid-")))).status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_modules_that_the_server_imports_exist():
    """It passes over one that has moved, and every cell would then be slower without a word."""
    assert all(map(find_spec, IMPORTS))


def test_two_commands_at_one_job_do_its_work_once(runner):
    job = CellJob(Path("job"), cells.slow)
    assert list(runner.run([job, job])) == [True, True] == list(runner.run([job, job]))
    assert len(list(Path().glob("ran-*"))) == 1 and job.result.read_text() == '"result"'


def test_a_job_without_a_stored_result_runs_every_time_as_a_program_of_its_own_would(runner):
    job = CellJob(Path("job"), cells.note_a_random_number, once=False)
    assert list(runner.run([job])) == [True] == list(runner.run([job]))
    assert len(set(Path("numbers").read_text().split())) == 2
    assert [file.name for file in Path().iterdir()] == ["numbers"]


def test_a_finished_job_leaves_no_daemon(runner):
    assert list(runner.run([CellJob(Path("job"), cells.leave_a_daemon)])) == [True]
    assert list(Path().glob("pid-*")) and not survivors()


def test_a_stop_ends_the_running_job_in_good_order(runner):
    outcomes = runner.run([CellJob(Path("quick"), print), CellJob(Path("stalls"), cells.stall)])
    assert next(outcomes)
    wait_until(Path("stalled").exists)
    assert len(survivors()) == 2
    outcomes.close()
    assert Path("closed").exists() and not survivors() and not Path("stalls.json").exists()


def test_a_killed_command_ends_even_a_job_that_ignores_the_request(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program = (
        "import esopt, functools, pathlib, esopt.jobs.fork_server as server, tests.support.cells as cells\n"
        "server.IMPORTS = ()\n"
        "list(esopt.CellRunner().run([esopt.CellJob(pathlib.Path('job'), functools.partial(cells.stall, deaf=True))]))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as command:
        try:
            wait_until(Path("stalled").exists)
            for child in psutil.Process(command.pid).children(recursive=True):
                Path(f"pid-{child.pid}").touch()
        finally:
            command.kill()
    wait_until(lambda: not survivors())
