"""Runs the cells of an experiment: each in a process of its own, and none of them twice."""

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

import torch

import esopt
from analysis.rows import read_rows
from esopt.seeds import digest
from experiments.results import launcher, provenance, replace_rows

Row = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    labels: Row  # the columns that tell it from the table's other cells
    work: Callable[..., list[Row]]  # work(folder, *arguments); called again after an interruption
    arguments: Sequence[Any]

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
    failed: list[str] = field(default_factory=list)
    launcher: esopt.Launcher | None = field(default_factory=launcher)

    def __post_init__(self) -> None:
        # A fork server pays for the imports once, not once a cell, but CUDA does not survive a fork.
        self._context = get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self._context.set_forkserver_preload(["esopt.training", "transformers.modeling_utils", "baselines.trainer"])

    def folder(self, table: str, cell: Cell) -> Path:
        return self.runs / table / cell.name

    def run(self, table: str, cells: Sequence[Cell]) -> list[Row]:
        """Returns the rows of the cells that succeed, and puts them in `table`.csv beside those of other cells."""
        path, found = self.out / f"{table}.csv", []
        try:
            read_rows(path)  # before hours of work, and not after
        except esopt.EsoptError as error:
            raise SystemExit(str(error)) from error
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

    def stop_on_failures(self) -> None:
        if self.failed:
            raise SystemExit("\n  ".join(["These cells failed. The same command tries them again.", *self.failed]))

    def _launch(self, launcher: esopt.Launcher, table: str, cells: Sequence[Cell]) -> None:
        commands = {}
        (self.runs / table).mkdir(parents=True, exist_ok=True)
        for cell in cells:
            if not Path(f"{(folder := self.folder(table, cell))}.json").exists():
                Path(f"{folder}.cell").write_bytes(pickle.dumps(cell))
                commands[Path(f"{folder}.log")] = [sys.executable, "-m", __name__, str(folder)]
        try:
            launcher.run(commands, self.runs / table)
        except esopt.EsoptError as error:
            raise SystemExit(str(error)) from error

    def _rows(self, table: str, cell: Cell) -> list[Row] | None:
        folder = self.folder(table, cell)
        result = Path(f"{folder}.json")
        if not (result.exists() or self.launcher):
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                with ProcessPoolExecutor(1, self._context, _end_with_parent) as process:
                    process.submit(_work, cell, folder, self.jobs).result()
            except Exception:
                with Path(f"{folder}.log").open("a", encoding="utf-8") as file:
                    traceback.print_exc(file=file)
        if not result.exists():
            return None
        return [{"scale": self.scale} | cell.labels | row for row in json.loads(result.read_text())]


def _end_with_parent() -> None:
    """An orphan would keep its run locked against the command that resumes it."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[parent_process()], daemon=True).start()


def _work(cell: Cell, folder: Path, jobs: int) -> None:
    with Path(f"{folder}.log").open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // jobs, 1))
    origin = provenance("cuda" if torch.cuda.is_available() else "cpu") | {"threads": torch.get_num_threads()}
    draft = Path(f"{folder}.part")
    draft.write_text(json.dumps([row | origin for row in cell.work(folder, *cell.arguments)]))
    draft.replace(f"{folder}.json")


if __name__ == "__main__":  # a launched cell
    _work(pickle.loads(Path(f"{sys.argv[1]}.cell").read_bytes()), Path(sys.argv[1]), jobs=1)
