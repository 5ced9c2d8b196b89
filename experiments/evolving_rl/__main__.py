"""python -m experiments.evolving_rl [key=value ...]: experiments/evolving_rl/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("evolving_rl", "studies", "methods", "seeds", "model", "alfworld", "mind2web")
    from experiments.evolving_rl.tables import fill
    from experiments.planning import carry_out

    carry_out(fill, given)


if __name__ == "__main__":
    run(main)
