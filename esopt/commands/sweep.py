"""`esopt train -m`: a run for each combination of values."""

import runpy
import sys
from functools import partial

from esopt.config.arguments import CommandLine
from esopt.config.sweeps import sweep_cells
from esopt.jobs.launcher import Launcher
from esopt.jobs.runner import CellJob, CellRunner


def sweep(given: CommandLine) -> int:
    """Each cell is a process of its own, so no crash or lack of memory in one can harm the next."""
    runner = CellRunner(launcher=Launcher.take_from(given.values), imports=[__name__])
    jobs = [CellJob(folder, partial(_train, words), once=False) for folder, words in sweep_cells(given).items()]
    succeeded = list(runner.run(jobs))
    for job, success in zip(jobs, succeeded, strict=True):
        print(f"{'done' if success else 'failed':<7} {job.folder}")
    return int(not all(succeeded))


def _train(words: list[str]) -> None:
    """As `python -m esopt train` does, so that a cell and a single run cannot differ."""
    sys.argv = ["esopt", "train", *words]
    runpy.run_module("esopt", run_name="__main__")
