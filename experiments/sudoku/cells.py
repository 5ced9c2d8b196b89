"""Training and scoring. Each function is the work of one cell, given its folder and `esopt train`'s arguments."""

from pathlib import Path

import esopt
from experiments.grid import Row
from experiments.training import train


def score(folder: Path, *arguments: str) -> list[Row]:
    return [{"generation": 0, "success": esopt.evaluate(esopt.configure(*arguments)).success}]


def train_and_choose(folder: Path, *arguments: str) -> list[Row]:
    """Also the test score of the generation that does best on validation puzzles."""
    rows = train(folder, *arguments)
    rows[-1]["best_success"] = esopt.evaluate(folder, "best").success
    return rows
