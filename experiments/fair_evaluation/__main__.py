"""python -m experiments.fair_evaluation [key=value ...]: experiments/fair_evaluation/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("fair_evaluation", "studies", "methods", "seeds", "model", "jobs")
    from experiments.fair_evaluation.tables import cells_at_a_time, fill
    from experiments.planning import carry_out

    carry_out(fill, given, jobs=cells_at_a_time())


if __name__ == "__main__":
    run(main)
