"""From the protocol to cells, and the order in which they run."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import esopt
from experiments.command import Arguments
from experiments.grid import Cell, Grid
from experiments.settings import Settings, as_arguments
from experiments.skills.options import JUDGE, endpoint
from experiments.webarena import cells
from experiments.webarena.protocol import SCALES, Study

METHODS = ("base", "es")
FILES = ("train", "validation", "eval")


def fill(given: Arguments, grid: Grid) -> None:
    studies, methods = SCALES[given["scale"]], given.among("methods", METHODS) or METHODS
    tasks = given.among("tasks", studies) or tuple(studies)
    seeds, with_skill = given.numbers("seeds"), given.flag("skills")
    analyst = endpoint(given, grid.runs / "cache")

    common = {task: _arguments(task, studies[task].settings, given, grid.runs) for task in tasks}
    configs = {task: esopt.configure(*common[task]) for task in tasks}
    for task, config in () if grid.is_listing else configs.items():
        made: Any = esopt.make_task(config.task)  # the browser, the sites and the judge, before any model loads
        how = studies[task].skilling
        if with_skill and (how.seeds > 1 or how.steps > how.every):
            made.seeds("validation")  # on which one of several skills is chosen
        made.check_logins()
        if analyst and with_skill:
            analyst.check()
    grid.check_ready()

    for task in tasks:
        every = seeds or studies[task].seeds
        for method, seed in product(methods, every):
            if method == "base" and seed != every[0]:
                continue
            labels = {"task": task, "model": configs[task].model.name, "method": method, "seed": seed}
            settings = [*common[task], f"seed={seed}"]
            if method == "es":
                if not grid.run("training", [training := Cell(labels, cells.train, settings)]):
                    continue
                settings = [*settings, f"run_dir={grid.folder('training', training)}"]
            labels |= {"analyst": "" if not with_skill else analyst.model if analyst else "self"}
            plays = _episodes_of(studies[task], with_skill, grown=method == "base")
            scoring = Cell(labels, cells.assess, [settings, studies[task], with_skill, analyst], plays=plays)
            grid.run("scores", [scoring])
            if with_skill:
                grid.keep("scores", scoring, "skill.json", "skills/{}.json")
    grid.stop_on_failures()


def _episodes_of(study: Study, with_skill: bool, grown: bool) -> int:
    """For a plan, on the paper's 165 test and 65 validation tasks."""
    how = study.skilling
    growing = how.steps * how.batch * how.rollouts + how.steps // how.every * 65 if grown else 65
    return 165 * study.passes + with_skill * (165 * study.passes + how.seeds * growing)


def _arguments(task: str, settings: Settings, given: Arguments, runs: Path) -> list[str]:
    """Training keeps its episodes for Trace2Skill."""
    chosen: Settings = {"preset": task, "log.episodes": -1, **settings}
    if given["model"]:
        chosen["model.name"] = given["model"]
    if task == "webarena":
        chosen |= {f"task.{split}": given.path(split) for split in FILES if given[split]}
        if given["train"] and not given["validation"]:  # no generation is chosen, so training may show test scores
            chosen["eval.split"] = "eval"
        judge = {key: given[key] for key in JUDGE if given[key]} | {"judge.cache": str(runs / "cache")}
        chosen |= {f"task.args.{key}": json.dumps(value, ensure_ascii=False) for key, value in judge.items()}
    return as_arguments(chosen, "es")
