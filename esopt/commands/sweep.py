"""`esopt train -m`: a run for each combination of values."""

import runpy
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from esopt.config.arguments import CommandLine, parse_arguments
from esopt.config.compose import configure
from esopt.config.sweeps import sweep_cells
from esopt.errors import EsoptError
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
    with suppress(EsoptError):  # the command reports it
        config, typed = configure(*words), parse_arguments(words).values
        if not Path(typed["run_dir"], "config.yaml").exists():
            words = [*words, *(f"{key}={value}" for key, value in config.in_a_sweep.items() if key not in typed)]
    sys.argv = ["esopt", "train", *words]
    runpy.run_module("esopt", run_name="__main__")
