"""python -m experiments.fair_evaluation [key=value ...]: experiments/fair_evaluation/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("fair_evaluation", "studies", "methods", "seeds", "model", "jobs")
    from experiments.fair_evaluation.tables import fill

    fill(given)


if __name__ == "__main__":
    run(main)
