"""python -m experiments.es_at_scale [scale=desk|smoke|paper] [key=value ...]: the README beside this has the keys."""

from dataclasses import replace
from pathlib import Path

from experiments.es_at_scale.protocol import METHODS, SCALES
from experiments.es_at_scale.tables import Table
from experiments.grid import Grid
from experiments.results import ROOT, among, arguments, need_gpu, numbers, one_of


def main() -> None:
    given = arguments(
        scale="desk",
        methods=",".join(METHODS),
        **dict.fromkeys(("tables", "models", "seeds"), ""),
        runs=str(ROOT / "runs/es_at_scale"),
        out=str(ROOT / "results/es_at_scale"),
    )
    scale, methods = one_of(given, "scale", SCALES), among(given, "methods", METHODS)
    studies = SCALES[scale]
    models, seeds = tuple(dict.fromkeys(filter(None, given["models"].split(",")))), numbers(given, "seeds", 0, 2**31)
    if scale == "paper":
        need_gpu()
    grid = Grid(scale, Path(given["runs"], scale), Path(given["out"], scale), jobs=1)
    for name in among(given, "tables", studies) if given["tables"] else studies:
        study = studies[name]
        table = Table(name, replace(study, models=models or study.models, seeds=seeds or study.seeds), methods)
        tuning = grid.run(f"{name}_tuning", table.tuning())
        grid.stop_on_failures()
        grid.run(name, table.runs(tuning))
    grid.stop_on_failures()


if __name__ == "__main__":
    main()
