"""Sudoku boards: the rules, the paper's generator, and puzzle files."""

import random
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from esopt.errors import EsoptError
from esopt.tasks.records import read_records

Board = list[list[int]]  # 0 is a blank

BOXES = {9: (3, 3), 6: (2, 3), 4: (2, 2)}  # by board size: a box's height and width
SPLITS = ("train", "eval", "validation")
PAPER_SEED, PAPER_BLANKS, PAPER_PUZZLES = 20260701, (5, 10, 15, 20), 32


def blanks(board: Board) -> list[tuple[int, int]]:
    return [(row, column) for row, digits in enumerate(board) for column, digit in enumerate(digits) if not digit]


def is_legal(board: Board) -> bool:
    """No digit twice in a row, column or box."""
    height, width = BOXES[len(board)]
    claims = [
        (unit, digit)
        for row, digits in enumerate(board)
        for column, digit in enumerate(digits)
        if digit
        for unit in (("row", row), ("column", column), (row // height, column // width))
    ]
    return len(claims) == len(set(claims))


def options(board: Board, row: int, column: int) -> set[int]:
    """The digits that a blank cell's row, column and box do not hold yet."""
    height, width = BOXES[len(board)]
    top, left = row - row % height, column - column % width
    box = (digit for digits in board[top : top + height] for digit in digits[left : left + width])
    return set(range(1, len(board) + 1)).difference(board[row], (digits[column] for digits in board), box)


def solve(board: Board) -> Board | None:
    """A solution, if there is one: depth first, on the cell with the fewest digits left."""
    solution = [list(row) for row in board]

    def fill(cells: list[tuple[int, int]]) -> bool:
        if not cells:
            return True
        row, column = min(cells, key=lambda cell: len(options(solution, *cell)))
        for digit in sorted(options(solution, row, column)):
            solution[row][column] = digit
            if fill([cell for cell in cells if cell != (row, column)]):
                return True
        solution[row][column] = 0
        return False

    return solution if is_legal(board) and fill(blanks(board)) else None


def draw(generator: random.Random, size: int, blank_count: int) -> tuple[Board, Board]:
    """A puzzle and a solution: one valid pattern, shuffled. The order of the shuffles is the paper's."""
    height, width = BOXES[size]

    def shuffled(count: int) -> list[int]:
        items = list(range(count))
        generator.shuffle(items)
        return items

    rows = [height * band + offset for band in shuffled(width) for offset in shuffled(height)]
    columns = [width * stack + offset for stack in shuffled(height) for offset in shuffled(width)]
    digits = shuffled(size)
    solution = [[digits[(width * (r % height) + r // height + c) % size] + 1 for c in columns] for r in rows]
    hidden = set(shuffled(size * size)[:blank_count])
    return [[0 if r * size + c in hidden else solution[r][c] for c in range(size)] for r in range(size)], solution


def generate(size: int, blank_count: int, count: int) -> dict[str, list[Board]]:
    """`count` puzzles a split, all different. Where the paper has such puzzles, train and eval are those."""
    if size == 9 and blank_count in PAPER_BLANKS and count <= PAPER_PUZZLES:
        generator = random.Random(PAPER_SEED)
        drawn = {split: [draw(generator, 9, n)[0] for n in PAPER_BLANKS * PAPER_PUZZLES] for split in SPLITS}
        return {split: boards[PAPER_BLANKS.index(blank_count) :: 4][:count] for split, boards in drawn.items()}
    boards = list(islice(_distinct(size, blank_count, attempts=30 * count + 100), 3 * count))
    if len(boards) < 3 * count:
        raise EsoptError(f"There are too few {size}x{size} puzzles with {blank_count} blanks for task.puzzles={count}.")
    return {split: boards[index::3] for index, split in enumerate(SPLITS)}


def _distinct(size: int, blank_count: int, attempts: int) -> Iterator[Board]:
    generator, seen = random.Random(f"{PAPER_SEED}/{size}/{blank_count}"), set()
    for _ in range(attempts):
        board = draw(generator, size, blank_count)[0]
        if str(board) not in seen:
            seen.add(str(board))
            yield board


def load(path: str, size: int, blank_count: int) -> list[Board]:
    """The file's puzzles that have `blank_count` blanks."""
    boards = [_board(row["puzzle"], size, place) for place, row in read_records(path, "puzzle").items()]
    if matching := [board for board in boards if len(blanks(board)) == blank_count]:
        return matching
    counts = sorted({len(blanks(board)) for board in boards})
    raise EsoptError(f"{path} has no puzzle with task.horizon={blank_count} blanks. Its puzzles have {counts}.")


def _board(puzzle: Any, size: int, place: str) -> Board:
    def is_row(row: Any) -> bool:
        return isinstance(row, list) and len(row) == size and all(digit in range(size + 1) for digit in row)

    puzzle = str(puzzle) if type(puzzle) is int else puzzle
    if isinstance(puzzle, str) and re.fullmatch(r"[0-9.\s,\[\]]+", puzzle):  # one line of digits, or lists in a CSV
        digits = [int(mark) for mark in re.findall(r"\d", puzzle.replace(".", "0"))]
        puzzle = [digits[start : start + size] for start in range(0, len(digits), size)]
    if not (isinstance(puzzle, list) and len(puzzle) == size and all(map(is_row, puzzle))):
        raise EsoptError(
            f"{place}: 'puzzle' must be {size} lists of {size} numbers (task.size) or a text of {size**2} digits, with "
            "0 for a blank. A spreadsheet rounds such a text, unless its column is formatted as text."
        )
    board = [[int(digit) for digit in row] for row in puzzle]
    if not is_legal(board):
        raise EsoptError(f"{place}: the puzzle repeats a digit in a row, column or box.")
    return board
