"""Runs of `esopt train` as the work of a cell, and the settings that several experiments share."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

import esopt
from analysis.runs import read_run
from experiments.grid import Row

Settings = dict[str, object]

UNFILTERED: Settings = {
    "sampling.temperature": 1.0,
    "sampling.top_p": 1.0,
    "sampling.top_k": 0,
    "sampling.presence_penalty": 0.0,
}
VALIDATION: Settings = {"eval.split": "validation"}
TUNING_SEED = 100  # no reported run has it


def as_arguments(settings: Settings) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def train(folder: Path, *arguments: str) -> list[Row]:
    arguments = (*arguments, f"run_dir={folder}")
    config, gpus = esopt.configure(*arguments), torch.cuda.device_count()
    if config.method != "es" and gpus > 1:  # a 4B model's optimiser does not fit on one
        launch = ["accelerate.commands.launch", "--multi_gpu", f"--num_processes={gpus}"]
        subprocess.run([sys.executable, "-m", *launch, "-m", "esopt", "train", *arguments], check=True)
    else:
        esopt.train(replace(config, workers=max(gpus, 1)))
    return [row | {"gpus": gpus} for row in read_run(folder)]
