"""Training and scoring. Each function is the work of one cell, given its folder and `esopt train`'s arguments."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

import esopt
from analysis.runs import read_run
from experiments.grid import Row


def score(folder: Path, *arguments: str) -> list[Row]:
    return [{"generation": 0, "success": esopt.evaluate(esopt.configure(*arguments)).success}]


def train(folder: Path, *arguments: str) -> list[Row]:
    arguments = (*arguments, f"run_dir={folder}")
    config, gpus = esopt.configure(*arguments), torch.cuda.device_count()
    if config.method != "es" and gpus > 1:  # a 4B model's optimiser does not fit on one
        launch = ["accelerate.commands.launch", "--multi_gpu", f"--num_processes={gpus}"]
        subprocess.run([sys.executable, "-m", *launch, "-m", "esopt", "train", *arguments], check=True)
    else:
        esopt.train(replace(config, workers=max(gpus, 1)))
    return [row | {"gpus": gpus} for row in read_run(folder)]


def train_and_choose(folder: Path, *arguments: str) -> list[Row]:
    """Also the test score of the generation that does best on validation puzzles."""
    rows = train(folder, *arguments)
    rows[-1]["best_success"] = esopt.evaluate(folder, "best").success
    return rows
