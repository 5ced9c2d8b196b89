"""What all the experiments have in common: their shape, their command line, and how their cells run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from esopt import CellRunner, EsoptError, read_rows
from experiments.command import ROOT, experiment
from experiments.grid import Cell, Grid
from tests.support.cells import fragile

SHAPE = ("README.md", "__main__.py", "protocol.py", "tables.py", "cells.py")
NAMES = sorted({path.parent.name for path in ROOT.glob("experiments/*/__main__.py")} - {"skills"})


@pytest.mark.parametrize("name", NAMES)
def test_an_experiment_has_the_shape_and_answers_without_torch(name):
    folder = ROOT / "experiments" / name
    assert all((folder / file).exists() for file in SHAPE)
    command = [sys.executable, "-X", "importtime", "-m", f"experiments.{name}"]
    helped, refused = (
        subprocess.run([*command, word], cwd=ROOT, capture_output=True, text=True) for word in ("--help", "scale=big")
    )
    assert (helped.returncode, refused.returncode) == (0, 1) and "scale must be one of" in refused.stderr
    assert "| argparse" in re.sub(" +", " ", helped.stderr) and "torch" not in helped.stderr + refused.stderr
    keys, text = re.findall(r"^  ([a-z0-9]+)", helped.stdout, re.MULTILINE), (folder / "README.md").read_text()
    assert "scale" in keys and not [key for key in keys if not re.search(rf"[` ]{key}[`.=]", text)]


@pytest.mark.parametrize(
    ("word", "message"),
    [("sedes=1", "no argument sedes. Did you mean seeds"), ("seeds", "look like key=value"), ("-m", "no flag but")],
)
def test_a_mistake_on_the_command_line_is_named(word, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", word])
    with pytest.raises(EsoptError, match=message):
        experiment("any", "seeds")


def test_experiments_use_only_what_the_package_exports():
    inside = re.compile(r"^\s*(?:from|import) (?:esopt\.|analysis\b)", re.MULTILINE)
    assert not [file for file in ROOT.glob("experiments/**/*.py") if inside.search(file.read_text())]


@pytest.fixture(scope="module")
def make_grid():
    """The grids share one runner, and so import torch once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("esopt.jobs.fork_server.IMPORTS", ())  # these cells load no model
        runner = CellRunner(2)

    def make():
        grid = Grid("desk", Path("runs").absolute(), Path(), jobs=2)
        grid.runner = runner
        return grid

    return make


def test_a_failed_cell_loses_no_other(make_grid):
    grid = make_grid()
    grid.run("table", [Cell({"how": how}, fragile, [how]) for how in ("raises", "dies", "works")])
    assert [row["how"] for row in read_rows(Path("table.csv"))] == ["works"]
    assert len(grid.failed) == 2 and "the cause" in Path(grid.failed[0]).read_text()
    assert "exit status 7" in Path(grid.failed[1]).read_text()


@pytest.mark.parametrize(
    ("file", "harmless", "edited", "named"),
    [
        ("configs/preset/parent.yaml", "# why\nes: {sigma: 0.10}", "es: {sigma: 0.2}", "preset mine: es: sigma"),
        ("rows.csv", "prompt", "prompt\nnew", "rows.csv"),
        ("model/inner/weights", "old", "new", "model"),
    ],
)
def test_a_result_does_not_pass_for_that_of_changed_inputs(file, harmless, edited, named, make_grid):
    files = {"configs/preset/mine.yaml": "defaults: [parent]", "configs/preset/parent.yaml": "es: {sigma: 0.1}"}
    for name, text in (files | {"rows.csv": "prompt", "model/inner/weights": "old"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def command():
        cell = Cell({"how": 1}, fragile, [["preset=mine", "task.train=rows.csv"]], reads=["model.name=model"])
        return make_grid().run("table", [cell])

    rows = command()
    Path(file).write_text(harmless)
    assert command() == rows != []
    Path(file).write_text(edited)
    with pytest.raises(EsoptError, match=f"a change to {named}.\nTo run anew"):
        command()
