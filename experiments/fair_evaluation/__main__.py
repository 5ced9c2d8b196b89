"""python -m experiments.fair_evaluation [scale=desk|smoke|paper] [key=value ...]: the README lists the keys."""

import os
from pathlib import Path

from experiments.fair_evaluation import cells
from experiments.fair_evaluation.protocol import METHODS, SCALES, Scale
from experiments.grid import Cell, Grid
from experiments.results import ROOT, among, arguments, need_gpu, numbers, one_of
from experiments.training import TUNING_SEED, VALIDATION, Settings, as_arguments, train

STUDIES = ("base", "short", "long", "mixed")
TABLE = "fair_evaluation"


def main() -> None:
    given = arguments(
        scale="desk",
        studies=",".join(STUDIES),
        methods=",".join(METHODS),
        **dict.fromkeys(("seeds", "model", "jobs"), ""),
        runs=str(ROOT / "runs/fair_evaluation"),
        out=str(ROOT / "results/fair_evaluation"),
    )
    name, studies = one_of(given, "scale", SCALES), among(given, "studies", STUDIES)
    scale, methods = SCALES[name], among(given, "methods", METHODS)
    seeds = numbers(given, "seeds", 0, TUNING_SEED - 1) or scale.seeds
    jobs = max(numbers(given, "jobs", 1, 256), default=1 if name == "paper" else min(len(os.sched_getaffinity(0)), 2))
    if name == "paper":
        need_gpu()
    grid = Grid(name, Path(given["runs"], name), Path(given["out"], name), jobs)
    model: Settings = {"model.name": given["model"]} if given["model"] else {}

    chosen = [cell(scale, "base", "es", 0, model)] if "base" in studies else []
    if trained := [study for study in studies if study != "base"]:
        tuned = {method: tune(grid, scale, method, model) for method in methods}
        chosen += [cell(scale, s, m, seed, model, tuned[m]) for seed in seeds for s in trained for m in methods]
    grid.run(TABLE, chosen)
    grid.stop_on_failures()


def tune(grid: Grid, scale: Scale, method: str, model: Settings) -> Settings:
    """By the last reward on validation problems. The earlier of equals."""
    candidates, rewards = scale.candidates.get(method, []), {}
    cells = [cell(scale, "tuning", method, TUNING_SEED, model, candidate) for candidate in candidates]
    for row in grid.run(TABLE, cells):
        rewards[row["setting"]] = row["reward"]
    grid.stop_on_failures()
    return max(candidates, key=lambda candidate: float(rewards[",".join(as_arguments(candidate))]), default={})


def cell(scale: Scale, study: str, method: str, seed: int, model: Settings, tuned: Settings | None = None) -> Cell:
    settings = scale.settings | model | {"method": method, "seed": seed} | (tuned or {})
    if study in ("long", "mixed"):
        horizons = list(scale.mixed if study == "mixed" else scale.mixed[-1:])
        task = {"task": "custom", "task.env": "experiments.fair_evaluation.clues:MixedHorizons"}
        settings |= scale.long_settings | task | {"task.args.horizons": horizons}
    else:
        settings |= {"task.horizon": scale.horizon}
    read, unread = ("es.", "rl.") if method == "es" else ("rl.", "es.")
    settings["eval.every"] = int(str(settings[f"{read}generations"])) // scale.checks
    if study == "tuning":
        settings |= scale.tuning_settings | VALIDATION | {"eval.every": 0}
    labels = {"study": study, "model": settings["model.name"], "method": "" if study == "base" else method}
    work = {"base": cells.probe, "tuning": train, "short": cells.train_and_probe}.get(study, cells.train_on_horizons)
    return Cell(
        labels | {"setting": ",".join(as_arguments(tuned or {})), "seed": seed},
        work,
        as_arguments({key: value for key, value in settings.items() if not key.startswith(unread)}),
    )


if __name__ == "__main__":
    main()
