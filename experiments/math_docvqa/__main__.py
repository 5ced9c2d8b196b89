"""python -m experiments.math_docvqa [key=value ...]: experiments/math_docvqa/README.md describes the keys."""

from experiments.command import experiment, run
from experiments.skills.options import ANALYST


def main() -> None:
    blank = ("tasks", "methods", "seeds", "model", "data", *ANALYST)
    given = experiment("math_docvqa", *blank, skills="true")
    from experiments.math_docvqa.tables import fill
    from experiments.planning import carry_out

    carry_out(fill, given)


if __name__ == "__main__":
    run(main)
