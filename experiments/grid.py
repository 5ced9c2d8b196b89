"""The cells of an experiment's tables, and their way into the result CSVs. No cell runs twice."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import esopt
from experiments.command import REHEARSING, Arguments
from experiments.inputs import Inputs
from experiments.results import provenance, replace_rows

Row = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    labels: Row  # the columns that tell it from the table's other cells
    work: Callable[..., list[Row]]  # work(folder, *arguments); called again after an interruption
    arguments: Sequence[Any]
    reads: Sequence[str] = ()  # as key=value, any inputs that the arguments name in another way
    plays: int | None = None  # for a plan: the episodes of a cell that trains nothing
    like: Sequence[str] = ()  # for a plan: a run of `esopt train` that costs as much, if its arguments are not one

    @property
    def name(self) -> str:
        """Other arguments give another name, so an old result never passes for a new one."""
        words = [str(value).rpartition("/")[2] for value in self.labels.values() if value != ""]
        return "-".join([*words, esopt.digest(list(self.arguments))])


@dataclass
class Grid:
    scale: str
    runs: Path
    out: Path
    jobs: int
    launcher: esopt.Launcher | None = None
    failed: list[str] = field(default_factory=list)
    check_plan: Callable[[], object] = bool
    _inputs: Inputs = field(default_factory=Inputs)
    is_listing: ClassVar[bool] = False  # whether its cells are only being listed, which needs no data

    @classmethod
    def of(cls, given: Arguments, jobs: int = 1) -> Self:
        """`jobs` is the most cells at a time, at the desk scale and unless the command line says."""
        scale, asked = given["scale"], given.numbers("jobs", 1, 256) if "jobs" in given else ()
        jobs = max(asked, default=min(len(os.sched_getaffinity(0)), jobs) if scale == "desk" else 1)
        return cls(scale, given.path("runs") / scale, given.path("out") / scale, jobs, given.launcher)

    @cached_property
    def runner(self) -> esopt.CellRunner:
        return esopt.CellRunner(self.jobs, self.launcher, imports=["esopt_baselines.trainer"])

    def check_ready(self) -> None:
        """Launched cells run elsewhere, so then this machine need not be."""
        if not self.launcher:
            if self.scale == "paper" and not gpus():
                raise esopt.EsoptError("scale=paper needs a CUDA device. scale=rehearsal runs its code without one.")
            self.check_plan()

    def folder(self, table: str, cell: Cell) -> Path:
        return self.runs / table / cell.name

    def run(self, table: str, cells: Sequence[Cell]) -> list[Row]:
        """Returns the rows of the cells that succeed, and puts them in `table`.csv beside those of other cells."""
        path, found = self.out / f"{table}.csv", []
        esopt.read_rows(path)  # a damaged table shows before hours of work, and not after
        if stale := [cause for cell in cells if (cause := self._staleness(table, cell))]:
            advice = "To run anew, give other runs=DIR, or delete those folders and the .json file beside each."
            raise esopt.EsoptError("\n".join(["These cells are stale:", *stale, advice]))
        jobs = [self._job(table, cell) for cell in cells]
        with closing(self.runner.run(jobs)) as outcomes:
            for number, (cell, job, succeeded) in enumerate(zip(cells, jobs, outcomes, strict=True), 1):
                if succeeded:
                    rows = [{"scale": self.scale} | cell.labels | row for row in json.loads(job.result.read_text())]
                    replace_rows(path, cell.labels, rows)
                    found += rows
                else:
                    self.failed.append(str(job.log))
                print(f"{table} {number}/{len(cells)} {'done' if succeeded else 'failed'}: {cell.name}", flush=True)
        return found

    def keep(self, table: str, cell: Cell, name: str, pattern: str) -> None:
        """Make a file of the cell a result. `pattern` is its path beside the CSVs, with {} for the cell's labels."""
        file, copy = self.folder(table, cell) / name, self.out / pattern.format(cell.name.rpartition("-")[0])
        if file.exists():
            esopt.write_whole(copy, file.read_bytes())
        elif self._job(table, cell).finished:  # it finished with none, so an older one must not pass for its own
            copy.unlink(missing_ok=True)

    def stop_on_failures(self) -> None:
        if self.failed:
            lines = ["These cells failed. The same command tries them again.", *self.failed]
            raise esopt.EsoptError("\n  ".join(lines))

    def _staleness(self, table: str, cell: Cell) -> str | None:
        folder = self.folder(table, cell)
        named, noted = [cell.arguments, cell.reads], Path(f"{folder}.inputs")
        if not self._job(table, cell).finished:
            self._inputs.note(cell.work, named, noted)
        elif changed := self._inputs.changed(cell.work, named, noted):
            return f"  {folder} finished before a change to {changed}."
        return None

    def _job(self, table: str, cell: Cell) -> esopt.CellJob:
        folder, sharing = self.folder(table, cell), 1 if self.launcher else self.jobs
        return esopt.CellJob(folder, partial(_work, cell, folder, sharing))


def gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _work(cell: Cell, folder: Path, sharing: int) -> list[Row]:
    """`sharing` is the number of cells among which the cores are divided."""
    import torch

    if REHEARSING not in os.environ:
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // sharing, 1))
    origin = provenance("cuda" if gpus() else "cpu") | {"threads": torch.get_num_threads()}
    return [row | origin for row in cell.work(folder, *cell.arguments)]
