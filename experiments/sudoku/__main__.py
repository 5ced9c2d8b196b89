"""python -m experiments.sudoku [key=value ...]: experiments/sudoku/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("sudoku", "tables", "methods", "horizons", "populations", "seeds", "noises", "jobs")
    from experiments.planning import carry_out
    from experiments.sudoku.tables import fill

    carry_out(fill, given, jobs=8)


if __name__ == "__main__":
    run(main)
