"""python -m experiments.sudoku [key=value ...]: experiments/sudoku/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment(
        "sudoku", "tables", "methods", "horizons", "populations", "seeds", "noises", "jobs", plan="false"
    )
    from experiments.sudoku.tables import fill

    fill(given)


if __name__ == "__main__":
    run(main)
