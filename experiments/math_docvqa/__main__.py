"""python -m experiments.math_docvqa [scale=desk|smoke|paper] [key=value ...]: the README beside this lists the keys."""

import os
import shutil
from itertools import product
from pathlib import Path

import esopt
from experiments.grid import Cell, Grid
from experiments.math_docvqa import data
from experiments.math_docvqa.plan import Plan
from experiments.math_docvqa.protocol import METHODS, SCALES, TESTS
from experiments.results import ROOT, among, arguments, need_gpu, numbers, one_of
from experiments.skills.options import ANALYST, endpoint


def main() -> None:
    given = arguments(
        scale="desk",
        methods="base,grpo,es",
        skills="true",
        **dict.fromkeys(("tasks", "seeds", "model", "data"), ""),
        **ANALYST,
        samples=os.environ.get("ESOPT_TEST_DATA", ""),
        runs=str(ROOT / "runs/math_docvqa"),
        out=str(ROOT / "results/math_docvqa"),
    )
    scale, methods = one_of(given, "scale", SCALES), among(given, "methods", METHODS)
    seeds = numbers(given, "seeds", 0, 2**31) or (0,)
    with_skills = one_of(given, "skills", ("true", "false")) == "true"
    grid = Grid(scale, Path(given["runs"], scale).absolute(), Path(given["out"], scale), jobs=1)
    analyst, files = endpoint(given, grid.runs / "cache"), _files(given, grid)
    if scale == "paper":
        need_gpu()

    for task in files:
        study = SCALES[scale][task]
        plan = Plan(task, study, files[task], analyst, {"model.name": given["model"]} if given["model"] else {})
        training = {(m, seed): plan.training(m, seed) for seed, m in product(seeds, methods) if m != "base"}
        trained = {(row["method"], row["seed"]) for row in grid.run("training", list(training.values()))}
        scoring = []
        for seed, method in product(seeds, methods):
            if method == "base" or (method, seed) in trained:
                run = None if method == "base" else grid.folder("training", training[method, seed])
                scoring += plan.scoring(method, seed, run, with_skills)
        if study.other_base and "base" in methods and not given["model"]:
            other = Plan(task, study, files[task], None, {"model.name": study.other_base})
            scoring += other.scoring("base", seeds[0], None, with_skills=False)
        _score(grid, scoring)
    grid.stop_on_failures()


def _files(given: dict[str, str], grid: Grid) -> dict[str, dict[str, Path]]:
    """Those of each task that is to run. At the small scales, one that nobody asked for may lack its data."""
    tasks, small = SCALES[grid.scale], grid.scale != "paper"
    sampled = small and given["samples"] and not given["data"]
    folder = grid.runs / "data" if sampled else Path(given["data"] or data.DATA).expanduser().absolute()
    found: dict[str, dict[str, Path]] = {}
    for task in among(given, "tasks", tasks) if given["tasks"] else tasks:
        names = () if task == "arithmetic" else ("train", "validation", *TESTS[task])
        if names and sampled:
            data.from_samples(task, Path(given["samples"]).expanduser(), folder)
        files = {name: folder / task / f"{name}.jsonl" for name in names}
        if absent := [files[name] for name in names[:3] if not files[name].exists()]:
            message = f"{task} needs {absent[0]}. To download it: python -m experiments.math_docvqa.data"
            if given["tasks"] or not small:
                raise SystemExit(message)
            print(f"Skipped: {message}")
        else:
            found[task] = {name: file for name, file in files.items() if file.exists()}
    return found


def _score(grid: Grid, chosen: list[Cell]) -> None:
    """Skills are results too, so they are kept beside the scores."""
    grid.run("scores", chosen)
    for cell in chosen:
        if (skill := grid.folder("scores", cell) / "skill.json").exists():
            (grid.out / "skills").mkdir(parents=True, exist_ok=True)
            shutil.copy(skill, grid.out / "skills" / f"{cell.name.rpartition('-')[0]}.json")


if __name__ == "__main__":
    try:
        main()
    except esopt.EsoptError as error:
        raise SystemExit(str(error)) from error
