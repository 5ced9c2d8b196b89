"""Runs the cells of an experiment: each in a process of its own, and none of them twice."""

import fcntl
import json
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context, parent_process
from pathlib import Path
from typing import Any

import esopt
from analysis.rows import read_rows
from esopt.io import write_whole
from esopt.seeds import digest
from experiments.command import Arguments
from experiments.inputs import Inputs
from experiments.results import provenance, replace_rows

Row = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    labels: Row  # the columns that tell it from the table's other cells
    work: Callable[..., list[Row]]  # work(folder, *arguments); called again after an interruption
    arguments: Sequence[Any]
    reads: Sequence[str] = ()  # as key=value, any inputs that the arguments name in another way

    @property
    def name(self) -> str:
        """Other arguments give another name, so an old result never passes for a new one."""
        words = [str(value).rpartition("/")[2] for value in self.labels.values() if value != ""]
        return "-".join([*words, digest(list(self.arguments))])


@dataclass
class Grid:
    scale: str
    runs: Path
    out: Path
    jobs: int
    launcher: esopt.Launcher | None = None
    failed: list[str] = field(default_factory=list)
    _inputs: Inputs = field(default_factory=Inputs)

    @classmethod
    def of(cls, given: Arguments, jobs: int = 1) -> "Grid":
        """`jobs` is the most cells at a time, below the paper's scale and unless the command line says."""
        scale, asked = given["scale"], given.numbers("jobs", 1, 256) if "jobs" in given else ()
        jobs = max(asked, default=1 if scale == "paper" else min(len(os.sched_getaffinity(0)), jobs))
        return cls(scale, given.path("runs") / scale, given.path("out") / scale, jobs, given.launcher)

    def check_hardware(self) -> None:
        """Launched cells run elsewhere, so then this machine needs none."""
        if self.scale == "paper" and not (self.launcher or gpus()):
            raise esopt.EsoptError("scale=paper needs a CUDA device.")

    def folder(self, table: str, cell: Cell) -> Path:
        return self.runs / table / cell.name

    def run(self, table: str, cells: Sequence[Cell]) -> list[Row]:
        """Returns the rows of the cells that succeed, and puts them in `table`.csv beside those of other cells."""
        path, found = self.out / f"{table}.csv", []
        read_rows(path)  # a damaged table shows before hours of work, and not after
        if stale := [cause for cell in cells if (cause := self._staleness(self.folder(table, cell), cell))]:
            advice = "To run anew, give other runs=DIR, or delete those folders and the .json file beside each."
            raise esopt.EsoptError("\n".join(["These cells are stale:", *stale, advice]))
        if self.launcher:
            self._launch(self.launcher, table, cells)
        threads = ThreadPoolExecutor(self.jobs)
        try:
            for index, rows in enumerate(threads.map(lambda cell: self._rows(table, cell), cells)):
                cell = cells[index]
                if rows is None:
                    self.failed.append(f"{self.folder(table, cell)}.log")
                else:
                    replace_rows(path, cell.labels, rows)
                    found += rows
                print(
                    f"{table} {index + 1}/{len(cells)} {'failed' if rows is None else 'done'}: {cell.name}", flush=True
                )
        finally:
            threads.shutdown(cancel_futures=True)
        return found

    def keep(self, table: str, cell: Cell, name: str, pattern: str) -> None:
        """Make a file of the cell a result. `pattern` is its path beside the CSVs, with {} for the cell's labels."""
        file, copy = self.folder(table, cell) / name, self.out / pattern.format(cell.name.rpartition("-")[0])
        if file.exists():
            write_whole(copy, file.read_bytes())
        elif Path(f"{file.parent}.json").exists():  # it finished with none, so an older one must not pass for its own
            copy.unlink(missing_ok=True)

    def stop_on_failures(self) -> None:
        if self.failed:
            lines = ["These cells failed. The same command tries them again.", *self.failed]
            raise esopt.EsoptError("\n  ".join(lines))

    def _staleness(self, folder: Path, cell: Cell) -> str | None:
        named, noted = [cell.arguments, cell.reads], Path(f"{folder}.inputs")
        if not Path(f"{folder}.json").exists():
            self._inputs.note(cell.work, named, noted)
        elif changed := self._inputs.changed(cell.work, named, noted):
            return f"  {folder} finished before a change to {changed}."
        return None

    def _launch(self, launcher: esopt.Launcher, table: str, cells: Sequence[Cell]) -> None:
        commands = {}
        for cell in cells:
            if not Path(f"{(folder := self.folder(table, cell))}.json").exists():
                write_whole(Path(f"{folder}.cell"), pickle.dumps(cell))
                commands[Path(f"{folder}.log")] = [sys.executable, "-m", __name__, str(folder)]
        launcher.run(commands, self.runs / table)

    def _rows(self, table: str, cell: Cell) -> list[Row] | None:
        folder = self.folder(table, cell)
        result = Path(f"{folder}.json")
        if not (result.exists() or self.launcher):
            try:
                with ProcessPoolExecutor(1, _context(), _end_with_parent) as process:
                    process.submit(_work, cell, folder, self.jobs).result()
            except Exception:
                with Path(f"{folder}.log").open("a", encoding="utf-8") as file:
                    traceback.print_exc(file=file)
        if not result.exists():
            return None
        return [{"scale": self.scale} | cell.labels | row for row in json.loads(result.read_text())]


def gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _context() -> Any:
    """A fork server pays for the imports once, not once a cell, but CUDA does not survive a fork."""
    context = get_context("spawn" if gpus() else "forkserver")
    context.set_forkserver_preload(["esopt.training.trainer", "transformers.modeling_utils", "baselines.trainer"])
    return context


def _end_with_parent() -> None:
    """An orphan would keep its run locked against the command that resumes it."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[parent_process()], daemon=True).start()


def _work(cell: Cell, folder: Path, jobs: int) -> None:
    import torch

    with Path(f"{folder}.log").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)  # another command may be at this cell
        if (result := Path(f"{folder}.json")).exists():
            return
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // jobs, 1))
        origin = provenance("cuda" if gpus() else "cpu") | {"threads": torch.get_num_threads()}
        try:
            write_whole(result, json.dumps([row | origin for row in cell.work(folder, *cell.arguments)]))
        finally:
            fcntl.flock(log, fcntl.LOCK_UN)  # a process that the cell left behind holds the log open


if __name__ == "__main__":  # a launched cell
    _work(pickle.loads(Path(f"{sys.argv[1]}.cell").read_bytes()), Path(sys.argv[1]), jobs=1)
