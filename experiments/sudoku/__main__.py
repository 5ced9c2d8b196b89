"""python -m experiments.sudoku [scale=desk|smoke|paper] [key=value ...]: the README beside this file lists the keys."""

import os
from dataclasses import replace
from pathlib import Path

from experiments.grid import Cell, Grid, Row
from experiments.results import ROOT, among, arguments, need_gpu, numbers, one_of
from experiments.sudoku import cost, starting_model
from experiments.sudoku.protocol import METHODS, SCALES
from experiments.sudoku.tables import Tables

TABLES = ("horizons", "populations", "landscapes", "variance")
USEFUL_SUCCESS = (0.05, 0.70)


def main() -> None:
    given = arguments(
        scale="desk",
        tables=",".join(TABLES),
        methods=",".join(METHODS),
        **dict.fromkeys(("horizons", "populations", "seeds", "noises", "jobs"), ""),
        plan="false",
        runs=str(ROOT / "runs/sudoku"),
        out=str(ROOT / "results/sudoku"),
    )
    name, plan = one_of(given, "scale", SCALES), one_of(given, "plan", ("false", "true"))
    scale, wanted, methods = SCALES[name], among(given, "tables", TABLES), among(given, "methods", METHODS)
    scale = replace(
        scale,
        horizons=numbers(given, "horizons", 1, 80 if name == "paper" else 35) or scale.horizons,
        populations=numbers(given, "populations", 2, 65_536) or scale.populations,
        seeds=numbers(given, "seeds", 0, 2**31) or scale.seeds,
        noises=among(given, "noises", ("shared", "independent")) if given["noises"] else scale.noises,
    )
    usual_jobs = 1 if name == "paper" else min(len(os.sched_getaffinity(0)), 8)
    jobs = max(numbers(given, "jobs", 1, 256), default=usual_jobs)
    if name != "paper":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other scales' models are too small to gain from a GPU
    grid, tables = Grid(name, Path(given["runs"], name), Path(given["out"], name), jobs), Tables(scale, methods)
    if name == "paper":
        horizons = scale.horizons
    elif plan == "true":
        raise SystemExit("plan=true is for scale=paper. The other scales choose their grid as they run.")
    else:
        horizons = _prepare(grid, tables)

    middle = horizons[len(horizons) // 2]
    every = horizons if scale.horizons else tuple(range(1, horizons[-1] + 1))
    cells = {
        "horizons": tables.horizons(horizons),
        "populations": tables.populations(horizons[-1] if name == "paper" else middle),
        "landscapes": tables.landscapes(horizons),
        "variance": tables.variance(every),
    }
    cells = {table: cells[table] for table in wanted}
    if name == "paper":
        print(cost.describe(cells))
        if plan == "true":
            return
        need_gpu()
    for table, chosen in cells.items():
        grid.run(table, chosen)
    grid.stop_on_failures()


def _prepare(grid: Grid, tables: Tables) -> tuple[int, ...]:
    """Train the starting models, then choose the horizons and tune, all on validation puzzles."""
    scale = tables.scale
    models = [Cell({"model": model}, starting_model.make, recipe) for model, recipe in scale.recipes.items()]
    grid.run("models", models)
    grid.stop_on_failures()
    for model, cell in zip(scale.recipes, models, strict=True):
        tables.folders[model] = grid.folder("models", cell).absolute() / "slips"
    tables.folders[f"{tables.model}-no-slips"] = tables.folders[tables.model].with_name("no-slips")

    # Tuning keeps to the scale's own horizons, so that asking for others neither repeats nor changes it.
    usual = SCALES[grid.scale].horizons
    if not usual:
        scores = grid.run("starting", tables.starting(range(1, 11)))
        grid.stop_on_failures()
        usual = useful_horizons([row for row in scores if row["model"] == tables.model])
    tables.tune(grid.run("tuning", tables.tuning(usual[len(usual) // 2])))
    grid.stop_on_failures()
    return scale.horizons or usual


def useful_horizons(scores: list[Row]) -> tuple[int, ...]:
    """The shortest, middle and longest of those that are neither too easy nor too hard."""
    low, high = USEFUL_SUCCESS
    if not (useful := sorted(row["horizon"] for row in scores if low <= row["success"] <= high)):
        raise SystemExit(f"At no horizon does the starting model win {low:.0%} to {high:.0%} of its games.")
    return tuple(sorted({useful[0], useful[(len(useful) - 1) // 2], useful[-1]}))


if __name__ == "__main__":
    main()
