"""The replies of a rehearsal's models: a right and a wrong move for each of its puzzles."""

from collections.abc import Iterator
from contextlib import ExitStack

import esopt
from esopt import SudokuEnv
from experiments.command import Arguments
from experiments.rehearsal.sizes import SUDOKU
from experiments.settings import as_arguments


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    task = esopt.make_task(esopt.configure("task=sudoku", *as_arguments(SUDOKU)).task)
    return [move for split in ("train", "eval") for puzzle in task.data(split) for move in _moves(puzzle)]


def _moves(puzzle: list[list[int]]) -> Iterator[str]:
    solution = SudokuEnv.solve(puzzle)
    assert solution
    for row, column in SudokuEnv.blanks(puzzle):
        for digit in (solution[row][column], solution[row][column] % 9 + 1):
            yield f"set {row + 1} {column + 1} {digit}"
