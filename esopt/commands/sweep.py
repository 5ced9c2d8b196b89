"""`esopt train -m`: a run for each combination of values."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from esopt.config.arguments import Arguments
from esopt.config.sweeps import sweep_cells
from esopt.jobs.launcher import Launcher, call

log = logging.getLogger(__name__)


def sweep(given: Arguments) -> int:
    """Each cell is a process of its own, so no crash or lack of memory in one can harm the next."""
    launcher = Launcher.take_from(given.values)
    commands = {
        folder: [sys.executable, "-m", "esopt", "train", *words] for folder, words in sweep_cells(given).items()
    }
    root = next(iter(commands)).parent
    if launcher:
        log.info(f"Launching {len(commands)} cells. Each writes its output to a .log file in {root}")
        statuses = launcher.run({Path(f"{folder}.log"): command for folder, command in commands.items()}, root)
    else:
        statuses = list(_in_turn(commands))
    for folder, status in zip(commands, statuses, strict=True):
        print(f"{'failed' if status else 'done':<7} {folder}")
    return int(any(statuses))


def _in_turn(commands: dict[Path, list[str]]) -> Iterator[int]:
    for number, (folder, command) in enumerate(commands.items(), 1):
        log.info(f"Cell {number} of {len(commands)}: {folder.name}")
        yield call(command)
