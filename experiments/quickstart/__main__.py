"""python -m experiments.quickstart [key=value ...]: experiments/quickstart/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("quickstart", "contenders", "seeds", "jobs", tables="race")
    from experiments.quickstart.tables import fill

    fill(given)


if __name__ == "__main__":
    run(main)
