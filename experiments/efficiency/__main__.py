"""python -m experiments.efficiency [key=value ...]: experiments/efficiency/README.md describes the keys."""

from experiments.command import ROOT, SCALES, Arguments, run


def main() -> None:
    given = Arguments(scale="desk", workloads="all", contenders="all", out=str(ROOT / "results/efficiency"))
    given.one_of("scale", SCALES)
    from experiments.efficiency.tables import fill

    fill(given)


if __name__ == "__main__":
    run(main)
