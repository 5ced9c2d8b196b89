"""python -m experiments.heuristics.score PROBLEM FILE [SET]: the cost of a program, by default on the training set."""

import sys
from importlib.util import decode_source
from pathlib import Path

from esopt import EsoptError
from experiments.command import run
from experiments.heuristics.problem import BUILT_IN, load_problem
from experiments.heuristics.scoring import Scorer

MAX_BYTES = 1_000_000


def read_program(path: Path) -> str:
    """As Python itself reads a file: UTF-8 unless it declares otherwise, with or without a BOM, with any line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise EsoptError(f"{path} is too large for a program: it has over {MAX_BYTES:,} bytes.")
        return decode_source(content)
    except OSError as error:
        raise EsoptError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, UnicodeDecodeError) as error:
        raise EsoptError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def main(arguments: list[str]) -> None:
    if len(arguments) not in (2, 3):
        raise EsoptError(f"{__doc__}\nPROBLEM is one of {', '.join(BUILT_IN)}, or the .py file of your own.")
    name, file, which = (*arguments, "train")[:3]
    code, problem = read_program(Path(file)), load_problem(name)
    if which not in (sets := ("train", *problem.TESTS)):
        raise EsoptError(f"SET must be one of {', '.join(sets)}.")
    with Scorer(problem) as scorer:
        cost, error = scorer.score(code, which)
    if error:
        raise EsoptError(f"{file} is invalid: {error}")
    print(cost)


if __name__ == "__main__":
    run(lambda: main(sys.argv[1:]))
