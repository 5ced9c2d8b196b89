"""python -m experiments.efficiency [key=value ...]: experiments/efficiency/README.md describes the keys."""

from esopt import EsoptError, digest
from experiments.command import ROOT, Arguments, run

OWN_STUDY = ("model", "task", "settings", "horizons", "populations", "rows", "methods")


def main() -> None:
    given = Arguments(
        scale="desk", workloads="all", contenders="all", **dict.fromkeys(OWN_STUDY, ""), out="", plan="false"
    )
    given.read_scale()
    own = {key: given[key] for key in OWN_STUDY if given[key]}
    given["out"] = given["out"] or (f"runs/efficiency-{digest(own)}" if own else str(ROOT / "results/efficiency"))
    if given.launcher:
        raise EsoptError("The methods are timed side by side on one machine, so there is nothing to launch.")
    if given.flag("plan") and (own or given["scale"] != "paper"):
        raise EsoptError("plan=true is for scale=paper. For a model and task of your own, use `esopt plan`.")
    if own or given["workloads"] == "study":
        from experiments.efficiency.study import fill_study

        fill_study(given, is_users=bool(own))
    else:
        from experiments.efficiency.tables import fill

        fill(given)


if __name__ == "__main__":
    run(main)
