"""Agentic Sudoku: one cell a turn, no history, and a reward only for a full, legal board."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

from esopt.config import SudokuConfig
from esopt.errors import EsoptError
from esopt.tasks import sudoku_puzzles
from esopt.tasks.base import Task
from esopt.tasks.environments.protocol import Factory
from esopt.tasks.episode import Problem
from esopt.tasks.records import Splits
from esopt.tasks.sudoku_puzzles import BOXES, SPLITS, Board, blanks, is_legal, solve
from esopt.text.thinking import final_answer

TURNS_PER_BLANK = 3
RULES = """\
You are solving a {size}x{size} Sudoku, and you fill in exactly one cell each turn.
Rows and columns are numbered from 1 to {size}: r1 is the top row and c1 is the leftmost column.
On the boards below a dot is a blank cell, and bars and dashed lines separate the {height}x{width} boxes.
Every row, every column and every box must end up with each digit from 1 to {size} exactly once.
Pick your cell from the list of blank cells. The digits given in the original puzzle must stay as they are.
Answer with a single line in this form, and nothing else:
set <row> <col> <value>"""

Move = tuple[int, int, int]  # row, column and digit, each from 1


class SudokuEnv:
    # For scripted players and supervised data, which need the rules too.
    blanks, options = staticmethod(sudoku_puzzles.blanks), staticmethod(sudoku_puzzles.options)
    draw, solve = staticmethod(sudoku_puzzles.draw), staticmethod(sudoku_puzzles.solve)

    def __init__(self, puzzle: Board, static_first: bool = False, end_early: bool = False) -> None:
        self.puzzle, self.static_first, self.end_early = puzzle, static_first, end_early
        self.size = len(puzzle)
        self.horizon = len(blanks(puzzle))

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.board = [list(row) for row in self.puzzle]
        self.turn = 0
        return self._prompt(feedback=""), {}

    def step(self, reply: str) -> tuple[list[dict[str, str]], float, bool, bool, dict[str, Any]]:
        feedback = self._play(parse_move(reply))
        self.turn += 1
        blanks_left, turns_left = len(blanks(self.board)), TURNS_PER_BLANK * self.horizon - self.turn
        full = blanks_left == 0
        solved = full and is_legal(self.board)
        lost = self.end_early and (blanks_left > turns_left or solve(self.board) is None)
        return self._prompt(feedback), float(solved), full or lost, not full and turns_left == 0, {"success": solved}

    def _play(self, move: Move | None) -> str:
        """A wrong digit is accepted like a right one, and cannot be taken back."""
        if move is None:
            return "Your reply held no move of the form set <row> <col> <value>."
        row, column, digit = move
        if not all(1 <= number <= self.size for number in move):
            return f"Your move was refused: row, column and value must each be from 1 to {self.size}."
        if self.puzzle[row - 1][column - 1]:
            return f"Your move was refused: r{row}c{column} is given in the original puzzle."
        if self.board[row - 1][column - 1]:
            return f"Your move was refused: r{row}c{column} is already filled."
        self.board[row - 1][column - 1] = digit
        return f"You wrote {digit} in r{row}c{column}."

    def _prompt(self, feedback: str) -> list[dict[str, str]]:
        height, width = BOXES[self.size]
        left = blanks(self.board)
        last_turn = f"Last turn: {feedback}" if feedback else ""
        original = f"Original puzzle ({self.horizon} blanks):\n{draw_board(self.puzzle)}"
        parts = [
            RULES.format(size=self.size, height=height, width=width),
            *((original, last_turn) if self.static_first else (last_turn, original)),
            f"Current board (turn {self.turn}, {len(left)} blanks left):\n{draw_board(self.board)}",
            "Blank cells: " + ", ".join(f"r{row + 1}c{column + 1}" for row, column in left),
        ]
        return [{"role": "user", "content": "\n\n".join(filter(None, parts))}]


def draw_board(board: Board) -> str:
    height, width = BOXES[len(board)]

    def line(label: str, cells: list[str]) -> str:
        return f"{label:<3} " + " | ".join(" ".join(cells[i : i + width]) for i in range(0, len(cells), width))

    lines = [line("", [f"c{column + 1}" for column in range(len(board))])]
    for index, row in enumerate(board):
        if index and index % height == 0:
            lines.append("    " + "-" * (len(lines[-1]) - 4))
        lines.append(line(f"r{index + 1}", [str(digit or ".") for digit in row]))
    return "\n".join(lines)


def parse_move(reply: str) -> Move | None:
    """The move of the final answer. A line that starts with # is a comment if another has a move, or else a heading."""
    answer = final_answer(reply)
    return _first_move(re.sub(r"(?m)^[ \t]*#.*", "", answer)) or _first_move(answer)


def _first_move(answer: str) -> Move | None:
    """The paper's order: a JSON object, a line with an action word, the whole answer."""
    for text in re.findall(r"\{[^{}]*\}", answer):
        for keys in (("row", "col", "value"), ("r", "c", "v")):
            with suppress(KeyError, TypeError, ValueError, OverflowError, RecursionError):
                row, column, digit = (int(json.loads(text)[key]) for key in keys)
                return row, column, digit
    lines = [line for line in answer.splitlines() if re.search(r"\b(set|fill|place|action)\b", line, re.IGNORECASE)]
    for text in (*lines, answer):
        cell = re.search(r"\br([1-9])\s*c([1-9])\D+([1-9])\b", text, re.IGNORECASE)
        digits = cell.groups() if cell else re.findall(r"\b[1-9]\b", text)[:3]
        if len(digits) == 3:
            row, column, digit = map(int, digits)
            return row, column, digit
    return None


class SudokuTask(Task):
    def __init__(self, config: SudokuConfig) -> None:
        if config.horizon >= config.size**2:
            raise EsoptError(f"task.horizon must be below {config.size**2} on a {config.size}x{config.size} board.")
        super().__init__(config)
        self._puzzles = Splits(sudoku_puzzles.generate(config.size, config.horizon, config.puzzles))
        for split in SPLITS:
            if path := getattr(config, split):
                self._puzzles[split] = sudoku_puzzles.load(path, config.size, config.horizon)
        if config.train and not config.validation:  # the file may hold puzzles of the same generator
            trained = set(map(str, self._puzzles["train"]))
            if unseen := [puzzle for puzzle in self._puzzles.pop("validation") if str(puzzle) not in trained]:
                self._puzzles["validation"] = unseen

    def seeds(self, split: str) -> range:
        return range(len(self._puzzles[split]))

    def data(self, split: str) -> Any:
        return self._puzzles[split]

    def factory(self, problem: Problem) -> Factory:
        puzzle = self._puzzles[problem.split][problem.seed]
        return partial(SudokuEnv, puzzle, self.config.static_first, self.config.end_early)
