"""python -m experiments.heuristics [key=value ...]: experiments/heuristics/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("heuristics", "problems", "methods", "budgets", "seeds", "model", "noise")
    from experiments.heuristics.tables import fill
    from experiments.planning import carry_out

    carry_out(fill, given)


if __name__ == "__main__":
    run(main)
