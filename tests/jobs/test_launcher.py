"""Sweeps and grids as jobs, through the real plugin's local mode."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import esopt
from esopt import read_rows
from esopt.cli import main
from experiments.command import ROOT, experiment
from experiments.grid import Cell, Grid
from tests.support import ENVS
from tests.support.cells import fragile

LOCAL = "hydra/launcher=submitit_local"


@pytest.mark.slow
def test_a_preempted_job_resumes(arguments, train, history):
    """Slurm sends SIGTERM to all of a job's processes, and SIGUSR2 when the job is to be requeued."""
    settings = [f"task.env={ENVS}:Stalling", "es.generations=3"]
    train(*settings, "run_dir=unbroken")
    Path("stall").touch()
    command = [sys.executable, "-m", "esopt", "train", "-m", *arguments, *settings, "run_dir=.", LOCAL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
        for how in (signal.SIGTERM, signal.SIGUSR2):
            while not (stalled := list(Path().glob("stalled-*"))):
                assert sweep.poll() is None
                time.sleep(0.1)
            stalled[0].unlink()
            run, job = psutil.Process(int(stalled[0].name.removeprefix("stalled-"))).parents()[:2]
            assert "submitit.core._submit" in job.cmdline()
            if how == signal.SIGUSR2:
                Path("stall").unlink()
            run.send_signal(how), job.send_signal(how)
        assert sweep.communicate()[0].split() == ["done", "run"]
    assert history() == history("unbroken")
    assert "Resuming" in Path("run.log").read_text()


def test_launched_cells_fail_alone_and_are_not_launched_twice(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    runs = Path("my runs, été's").absolute()
    monkeypatch.setattr(sys, "argv", ["", LOCAL, "hydra.launcher.timeout_min=5", f"runs={runs}", "out=."])
    grid, cells = Grid.of(experiment("any")), [Cell({"how": how}, fragile, [how]) for how in ("raises", "ok")]
    grid.run("table", cells)
    assert [row["how"] for row in read_rows(Path("desk/table.csv"))] == ["ok"]
    assert len(grid.failed) == 1 and "the cause" in Path(grid.failed[0]).read_text()
    assert len(grid.run("table", cells[1:])) == 1 == len(list(runs.glob("desk/table/.jobs/*")))


def test_the_slurm_example_reaches_sbatch(monkeypatch, capsys):
    """The stand-in for sbatch keeps the script and refuses it."""
    Path("sbatch").write_text('#!/bin/sh\ncp "$1" script; echo "no such partition" >&2; exit 1\n')
    Path("srun").touch()
    for name in ("sbatch", "srun"):
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    example = (ROOT / "docs/scaling.md").read_text().split("```sh\nesopt train -m")[1].split("```")[0]
    words = [word.strip("'") for word in example.split() if word != "\\" and not word.startswith("preset=")]
    assert main(["train", "-m", *words]) == 1
    assert "no such partition" in capsys.readouterr().err
    script = Path("script").read_text()
    for line in ("--array=0-2", "--gpus-per-node=4", "--partition=gpu", "--time=720", "--mail-type=END"):
        assert f"#SBATCH {line}" in script


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["-m", "hydra/launcher=joblib"], "must be submitit_slurm or submitit_local"),
        (["-m", "hydra.launcher.partition=gpu"], "must be submitit_slurm or submitit_local"),
        (["-m", LOCAL, "hydra.launcher.partition=gpu"], "Could not override 'hydra.launcher.partition'"),
        ([LOCAL], "Add -m"),
    ],
)
def test_mistakes_are_named(given, message, capsys):
    assert main(["train", *given]) == 1
    assert message in capsys.readouterr().err


def test_a_slurm_job_outlives_its_time_limit_unless_told_otherwise():
    key, given = "hydra.launcher.max_num_timeout", {"hydra/launcher": "submitit_slurm"}
    assert int(esopt.Launcher.take_from(dict(given)).overrides[key]) > 0
    assert esopt.Launcher.take_from(given | {key: "0"}).overrides[key] == "0"
