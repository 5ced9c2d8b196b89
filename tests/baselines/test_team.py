"""Several processes of a gradient method end cleanly."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

CALLER = """
import json, os, sys, time
from pathlib import Path
import esopt

def gloo_threads():
    return {task.name for task in Path("/proc/self/task").iterdir() if "gloo_runloop" in (task / "comm").read_text()}

def switches(thread):
    return Path(f"/proc/self/task/{thread}/status").read_text().partition("voluntary_ctxt_switches")[2]

def fail(generation):
    raise esopt.EsoptError("the hook failed")

from esopt_baselines.distributed.team import Team
Team(esopt.configure(*sys.argv[1:]))
time.sleep(1)  # for the default group's threads to fall asleep
idle, report, errors = {thread: switches(thread) for thread in gloo_threads()}, [], []
assert idle
for name, hook in (("first", None), ("failing", fail), ("last", None)):
    try:
        esopt.train(esopt.configure(*sys.argv[1:], f"run_dir={name}"), hook)
        ending = "done"
    except esopt.EsoptError as error:
        errors.append(error)  # with its traceback, as an uncaught one has at exit
        ending = str(error)
    time.sleep(0.2)  # a joined thread is listed for a moment longer
    worked = [thread for thread in gloo_threads() if idle.get(thread) != switches(thread)]
    report.append([ending, len(worked)])
    Path(f"report-{os.environ['RANK']}").write_text(json.dumps(report))
    if worked:
        break
"""


@pytest.mark.slow
def test_no_thread_that_ran_a_collective_outlives_its_run(arguments):
    """Such a thread may want the GIL while Python exits, which aborts the process. A run also follows a failed one."""
    for name in ("baselines", "configs"):
        Path(name).symlink_to(ROOT / name)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    settings = [argument for argument in arguments if not argument.startswith("es.")]
    settings += ["method=ppo", "rl.generations=1", "rl.group=2", "rl.batch=2", "eval.episodes=1"]
    launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", CALLER, *settings],
            env=os.environ | launch | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    try:
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    leader, follower = (json.loads(Path(f"report-{rank}").read_text()) for rank in "01")
    assert leader == [["done", 0], ["the hook failed", 0], ["done", 0]]
    assert follower == [["done", 0], [follower[1][0], 0], ["done", 0]] and "has lost the others" in follower[1][0]
    assert statuses == [0, 0]
