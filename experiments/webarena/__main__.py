"""python -m experiments.webarena [key=value ...]: experiments/webarena/README.md describes the keys."""

from experiments.command import experiment, run
from experiments.skills.options import ANALYST, JUDGE


def main() -> None:
    given = experiment(
        "webarena", "tasks", "methods", "seeds", "model", "train", "validation", "eval", *JUDGE, *ANALYST, skills="true"
    )
    from experiments.planning import carry_out
    from experiments.webarena.tables import fill

    carry_out(fill, given)


if __name__ == "__main__":
    run(main)
