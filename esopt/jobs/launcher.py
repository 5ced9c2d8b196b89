"""Runs work as jobs of Hydra's submitit launcher, on Slurm or on this machine.

This module is also the Hydra application that gets launched. Its job calls one function, which must resume when it
is called again: that is all that a job needs to survive pre-emption.
"""

import argparse
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any

import hydra
from hydra.core.override_parser.types import Quote, QuotedString

from esopt.errors import EsoptError
from esopt.processes import ProcessTree

KEY, SETTINGS = "hydra/launcher", "hydra.launcher."
SLURM, LOCAL = "submitit_slurm", "submitit_local"
TIMEOUTS = 20  # that a Slurm job outlives, where the plugin's default is none
LARGEST_ARRAY = 1000  # that Slurm takes by default
RUN_PICKLE = "import pathlib, pickle, sys; pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())()"

LoggedWork = tuple[Callable[[], Any], Path]  # a function, and the file for its output


@dataclass(frozen=True)
class Launcher:
    overrides: dict[str, str]  # Hydra's own

    @classmethod
    def take_from(cls, given: dict[str, str]) -> "Launcher | None":
        """The launcher that these arguments ask for, if any. Its keys are removed from them."""
        own = {key.lstrip("+"): given.pop(key) for key in list(given) if key.lstrip("+").startswith((KEY, SETTINGS))}
        if not own:
            return None
        if own.get(KEY) not in (SLURM, LOCAL):
            raise EsoptError(f"{KEY} must be {SLURM} or {LOCAL}.")
        if not (find_spec("submitit") and find_spec("hydra_plugins")):
            raise EsoptError(f"{KEY} needs Hydra's plugin. In the esopt checkout, run: pip install '.[slurm]'")
        usual = {"name": "esopt"} | ({"max_num_timeout": str(TIMEOUTS)} if own[KEY] == SLURM else {})
        return cls({SETTINGS + key: value for key, value in usual.items()} | own)

    def run(self, jobs: Sequence[LoggedWork], root: Path) -> list[int]:
        """Each job's exit status, in order. `root` gets Hydra's files."""
        # The local launcher starts at once all that it is given.
        together = LARGEST_ARRAY if self.overrides[KEY] == SLURM else len(os.sched_getaffinity(0))
        (root / ".jobs").mkdir(parents=True, exist_ok=True)
        statuses = []
        for first in range(0, len(jobs), together):
            folder = Path(mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=root / ".jobs")).absolute()
            statuses += self._launch(jobs[first : first + together], folder)
        return statuses

    def _launch(self, jobs: Sequence[LoggedWork], folder: Path) -> list[int]:
        for number, (work, log) in enumerate(jobs):
            (folder / f"{number}.job").write_bytes(pickle.dumps(work))
            (folder / f"{number}.log").symlink_to(log.absolute())
        quoted = QuotedString(str(folder), Quote.single).with_quotes()
        sweep = ["--multirun", f"+job=range({len(jobs)})", f"+folder={quoted}", "hydra.sweep.dir=${folder}"]
        # Hydra wants a + before a key that is new, as those of `additional_parameters` are.
        settings = [f"{'+' * ('additional_parameters.' in key)}{key}={text}" for key, text in self.overrides.items()]
        with (folder / "launcher.log").open("w") as output:
            failed = call([sys.executable, "-m", __name__, *sweep, *settings], output)
        if failed:
            cause = (folder / "launcher.log").read_text(errors="replace")[-1500:].strip()
            raise EsoptError(f"The launcher failed. Any jobs in Slurm go on. From {output.name}:\n{cause}")
        return [int((folder / f"{job}.status").read_text()) for job in range(len(jobs))]


def call(command: Sequence[str], output: IO[str] | None = None) -> int:
    """If the caller is stopped or killed, the command is stopped in good order. Nothing that it started is left."""
    process = ProcessTree(command, stdout=output, stderr=output)
    try:
        return process.wait()
    finally:
        try:
            process.terminate()
            process.wait()
        finally:
            process.end()


@hydra.main(version_base="1.3")
def _job(config: Any) -> None:
    """Slurm signals every process of a job that it pre-empts. This one must not take that for the command's end."""
    job = Path(config.folder, f"{config.job}.job")
    warnings: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: warnings.append(number))
    while True:
        with job.with_suffix(".log").open("a") as output:
            status = call([sys.executable, "-c", RUN_PICKLE, str(job)], output)
        time.sleep(1 if status else 0)  # the signal may have reached the command first
        if not (status and warnings):
            break
        warnings.clear()
    job.with_suffix(".status").write_text(str(status))


if __name__ == "__main__":
    # Python 3.14 checks help texts as they are added, and one of Hydra 1.3's is not a string.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    _job()
