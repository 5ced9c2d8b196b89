"""What cells do alike: a run of `esopt train` on all the GPUs there are, and a check that a test is whole."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import esopt
from esopt import read_run
from experiments.command import REHEARSING
from experiments.grid import Row, gpus


def train(folder: Path, *arguments: str, hook: esopt.Hook | None = None, task: esopt.Task | None = None) -> list[Row]:
    """`hook` and `task` are for ES."""
    arguments = (*as_a_cell(arguments), f"run_dir={folder}")
    config = esopt.configure(*arguments)
    if config.method != "es" and _devices() > 1:  # a 4B model's optimiser does not fit on one
        launch = ["accelerate.commands.launch", "--multi_gpu", f"--num_processes={_devices()}", "--main_process_port=0"]
        if status := subprocess.call([sys.executable, "-m", *launch, "-m", "esopt", "train", *arguments]):
            raise esopt.EsoptError(f"The run in {folder} failed with exit status {status}.")
    else:
        esopt.train(on_every_gpu(config), hook, task=task)
    return [row | {"gpus": gpus()} for row in read_run(folder)]


def as_a_cell(arguments: Sequence[str]) -> list[str]:
    """A cell is never extended, so a finished one needs no optimiser state, which is six times its weights."""
    return [*arguments, *["rl.keep_optimizer=false"] * ("rl" in esopt.configure(*arguments).sections)]


def on_every_gpu(config: esopt.Config) -> esopt.Config:
    """Without GPUs, Ray starts only where the tests may start it."""
    return replace(config, workers=_devices() if gpus() or os.environ.get("ESOPT_TEST_RAY") else 1)


def _devices() -> int:
    """Two CPU processes stand in for GPUs in a rehearsal."""
    return gpus() or (2 if REHEARSING in os.environ else 1)


def refuse_losses(episodes: Sequence[esopt.Episode], share: float = 0.0) -> None:
    """If infrastructure errors cost more than this share, what is left is another test."""
    lost = [episode for episode in episodes if episode.ending == "machinery"]
    if len(lost) > share * len(episodes):
        raise esopt.EsoptError(f"{len(lost)} of {len(episodes)} episodes were lost. The first:\n{lost[0].error}")
