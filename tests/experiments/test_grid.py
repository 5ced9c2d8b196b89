"""What all the experiments have in common: their shape, their command line, and how their cells run."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from analysis.rows import read_rows
from esopt import EsoptError
from experiments.command import ROOT
from experiments.grid import Cell, Grid

SHAPE = ("README.md", "__main__.py", "protocol.py", "tables.py", "cells.py")
NAMES = sorted({path.parent.name for path in ROOT.glob("experiments/*/__main__.py")} - {"skills", "quickstart"})


@pytest.mark.parametrize("name", NAMES)
def test_an_experiment_has_the_shape_and_answers_without_torch(name):
    folder = ROOT / "experiments" / name
    assert all((folder / file).exists() for file in SHAPE)
    command = [sys.executable, "-X", "importtime", "-m", f"experiments.{name}"]
    helped, refused = (
        subprocess.run([*command, word], cwd=ROOT, capture_output=True, text=True) for word in ("--help", "scale=big")
    )
    assert (helped.returncode, refused.returncode) == (0, 1) and "scale must be one of" in refused.stderr
    assert "| esopt.errors" in re.sub(" +", " ", helped.stderr) and "torch" not in helped.stderr + refused.stderr
    keys, text = re.findall(r"^  ([a-z0-9]+)", helped.stdout, re.MULTILINE), (folder / "README.md").read_text()
    assert "scale" in keys and not [key for key in keys if not re.search(rf"[` ]{key}[`.=]", text)]


def fragile(folder, how):
    if how == "raises":
        raise ValueError("the cause")
    if how == "dies":
        os._exit(1)
    if how == "stalls":
        Path(f"stalled-{os.getpid()}").touch()
        time.sleep(600)
    if how == "slow":
        Path(f"{folder}-{os.getpid()}.ran").touch()
        time.sleep(2)
    return [{"value": 1}]


def test_a_failed_cell_loses_no_other():
    grid = Grid("smoke", Path("runs").absolute(), Path(), jobs=2)
    grid.run("table", [Cell({"how": how}, fragile, [how]) for how in ("raises", "dies", "works")])
    assert [row["how"] for row in read_rows(Path("table.csv"))] == ["works"]
    assert len(grid.failed) == 2 and "the cause" in Path(grid.failed[0]).read_text()


def test_a_cell_ends_with_a_killed_grid(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    program = "from tests.experiments.test_grid import *\n"
    program += "Grid('', Path(), Path(), 1).run('t', [Cell({}, fragile, ['stalls'])])"
    with subprocess.Popen([sys.executable, "-c", program]) as grid:
        while not (stalled := list(Path().glob("stalled-*"))):
            assert grid.poll() is None
            time.sleep(0.1)
        cell = psutil.Process(int(stalled[0].name.removeprefix("stalled-")))
        grid.kill()
    assert not psutil.wait_procs([cell], timeout=10)[1]


def test_two_commands_at_one_cell_do_its_work_once():
    def command(_):
        return Grid("smoke", Path("runs").absolute(), Path(), 1).run("table", [Cell({"how": 1}, fragile, ["slow"])])

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(command, range(2))
    assert first == second != [] and len(list(Path("runs").rglob("*.ran"))) == len(read_rows(Path("table.csv"))) == 1


@pytest.mark.parametrize(
    ("file", "harmless", "edited", "named"),
    [
        ("configs/preset/parent.yaml", "# why\nes: {sigma: 0.10}", "es: {sigma: 0.2}", "preset mine: es: sigma"),
        ("rows.csv", "prompt", "prompt\nnew", "rows.csv"),
        ("model/inner/weights", "old", "new", "model"),
    ],
)
def test_a_result_does_not_pass_for_that_of_changed_inputs(file, harmless, edited, named):
    files = {"configs/preset/mine.yaml": "defaults: [parent]", "configs/preset/parent.yaml": "es: {sigma: 0.1}"}
    for name, text in (files | {"rows.csv": "prompt", "model/inner/weights": "old"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def command():
        cell = Cell({"how": 1}, fragile, [["preset=mine", "task.train=rows.csv"]], reads=["model.name=model"])
        return Grid("smoke", Path("runs").absolute(), Path(), 1).run("table", [cell])

    rows = command()
    Path(file).write_text(harmless)
    assert command() == rows != []
    Path(file).write_text(edited)
    with pytest.raises(EsoptError, match=f"a change to {named}.\nTo run anew"):
        command()
