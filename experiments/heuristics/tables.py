"""From the protocol to cells, and the order in which they run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from experiments.command import Arguments
from experiments.grid import Cell, Grid, Row
from experiments.heuristics import cells
from experiments.heuristics.problem import load_problem
from experiments.heuristics.protocol import SCALES, Study
from experiments.heuristics.scoring import Scorer
from experiments.heuristics.settings import METHODS, Settings
from experiments.settings import as_arguments


def fill(given: Arguments, grid: Grid) -> None:
    searches = _narrowed(SCALES[grid.scale], given).searches()
    problems = {problem: load_problem(problem) for problem in {settings.problem for settings in searches}}
    if grid.is_listing:
        grid.run("progress", [Cell(_labels(one), cells.search, [one], like=_as_a_run(one)) for one in searches])
        return
    total = sum(step.size for settings in searches for step in settings.steps())
    print(f"{len(searches)} searches, with {total:,} candidates in all.", flush=True)
    grid.check_ready()
    with Scorer(problems[searches[0].problem]):  # with no sandbox, say so before a model loads
        fingerprints = {key: problem.fingerprint() for key, problem in problems.items()}

    planned = [
        Cell(_labels(one), cells.search, [one, fingerprints[one.problem]], reads=[f"model.name={one.model}"])
        for one in searches
    ]
    progress = grid.run("progress", planned)
    finished = [cell for cell in planned if any(cell.labels.items() <= row.items() for row in progress)]
    scoring = []
    for cell in finished:
        grid.keep("progress", cell, "best.py", "programs/{}.txt")  # .txt, so that nothing imports it
        scoring.append(Cell(cell.labels, cells.score_best, [cell.arguments[0], grid.folder("progress", cell)]))
    grid.run("scores", scoring)
    grid.stop_on_failures()
    print(f"Each search has a folder in {grid.runs / 'progress'}. The tables are in {grid.out}.")


def _narrowed(study: Study, given: Arguments) -> Study:
    """Any of the four lists replaces the scale's blocks with its first, changed."""
    lists: dict[str, Any] = {key: given.numbers(key, 0, 10**6) for key in ("budgets", "seeds") if given[key]}
    lists |= {"problems": given.listed("problems")} if given["problems"] else {}
    lists |= {"methods": given.among("methods", METHODS)} if given["methods"] else {}
    noise = given.one_of("noise", ("shared", "independent")) if given["noise"] else study.settings.noise
    settings = replace(study.settings, model=given["model"] or study.settings.model, noise=noise)
    return Study(settings, (replace(study.blocks[0], **lists),) if lists else study.blocks)


def _as_a_run(settings: Settings) -> list[str]:
    """For a plan. Unperturbed candidates share a batch, as low-rank members do. Scoring the programs is not counted."""
    steps, perturbs = settings.steps(), METHODS[settings.method].perturbs
    sizes = {"es.generations": len(steps), "es.population": max(step.size for step in steps), "es.batch": 1}
    named = {
        "model.name": settings.model,
        "task": "custom",
        "task.env": "Heuristics",
        "eval.episodes": 1,
        "eval.every": 0,
    }
    return as_arguments({**sizes, **named, "es.noise": settings.noise if perturbs else "low_rank"})


def _labels(settings: Settings) -> Row:
    names = {"model": Path(settings.model).name, "problem": Path(settings.problem).name}
    return names | {key: getattr(settings, key) for key in ("method", "noise", "budget", "seed")}
