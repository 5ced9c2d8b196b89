"""python -m experiments.heuristics [scale=desk|smoke|paper] [key=value ...]: the README beside it lists the keys."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from esopt import EsoptError
from experiments.grid import Cell, Grid, Row
from experiments.heuristics import cells
from experiments.heuristics.problem import load_problem
from experiments.heuristics.protocol import SCALES, Scale
from experiments.heuristics.scoring import Scorer
from experiments.heuristics.settings import METHODS, Settings
from experiments.results import ROOT, among, arguments, need_gpu, numbers, one_of


def main() -> None:
    given = arguments(
        scale="desk",
        **dict.fromkeys(("problems", "methods", "budgets", "seeds", "model", "noise"), ""),
        plan="false",
        runs=str(ROOT / "runs/heuristics"),
        out=str(ROOT / "results/heuristics"),
    )
    name, plan = one_of(given, "scale", SCALES), one_of(given, "plan", ("false", "true"))
    searches = _narrowed(SCALES[name], given).searches()
    problems = {problem: load_problem(problem) for problem in {settings.problem for settings in searches}}
    total = sum(step.size for settings in searches for step in settings.steps())
    print(f"{len(searches)} searches, with {total:,} candidates in all.", flush=True)
    if plan == "true":
        return
    if name == "paper":
        need_gpu()
    with Scorer(problems[searches[0].problem]):  # with no sandbox, say so before a model loads
        fingerprints = {key: problem.fingerprint() for key, problem in problems.items()}

    grid = Grid(name, Path(given["runs"], name), Path(given["out"], name), jobs=1)
    planned = [Cell(_labels(one), cells.search, [one, fingerprints[one.problem]]) for one in searches]
    progress = grid.run("progress", planned)
    finished = [cell for cell in planned if any(cell.labels.items() <= row.items() for row in progress)]
    scoring = []
    for cell in finished:
        folder = grid.folder("progress", cell)
        _publish(folder / "best.py", grid.out / "programs" / f"{cell.name.rpartition('-')[0]}.txt")
        scoring.append(Cell(cell.labels, cells.score_best, [cell.arguments[0], folder]))
    grid.run("scores", scoring)
    grid.stop_on_failures()
    print(f"Each search has a folder in {grid.runs / 'progress'}. The tables are in {grid.out}.")


def _narrowed(scale: Scale, given: dict[str, str]) -> Scale:
    """Any of the four lists replaces the scale's blocks with its first, changed."""
    lists: dict[str, Any] = {key: numbers(given, key, 0, 10**6) for key in ("budgets", "seeds") if given[key]}
    lists |= {"problems": tuple(given["problems"].split(","))} if given["problems"] else {}
    lists |= {"methods": among(given, "methods", METHODS)} if given["methods"] else {}
    noise = one_of(given, "noise", ("shared", "independent")) if given["noise"] else scale.settings.noise
    settings = replace(scale.settings, model=given["model"] or scale.settings.model, noise=noise)
    return Scale(settings, (replace(scale.blocks[0], **lists),) if lists else scale.blocks)


def _labels(settings: Settings) -> Row:
    names = {"model": Path(settings.model).name, "problem": Path(settings.problem).name}
    return names | {key: getattr(settings, key) for key in ("method", "noise", "budget", "seed")}


def _publish(best: Path, copy: Path) -> None:
    """As .txt, so that nothing imports it."""
    copy.parent.mkdir(exist_ok=True)
    copy.unlink(missing_ok=True)
    if best.exists():
        shutil.copyfile(best, copy)


if __name__ == "__main__":
    try:
        main()
    except EsoptError as error:
        raise SystemExit(str(error)) from error
