"""python -m experiments.quickstart [key=value ...]: experiments/quickstart/README.md describes the keys."""

from esopt import EsoptError
from experiments.command import experiment, run


def main() -> None:
    given = experiment("quickstart", "contenders", "seeds", "jobs", tables="race")
    if given["scale"] == "paper":
        raise EsoptError("The quickstart is in no paper, so scale must be desk or rehearsal.")
    from experiments.planning import carry_out
    from experiments.quickstart.tables import fill

    carry_out(fill, given, jobs=2, largest="desk")


if __name__ == "__main__":
    run(main)
