"""From the protocol to cells, and the order in which they run."""

import json
from itertools import product
from pathlib import Path

import esopt
from experiments.command import Arguments
from experiments.grid import Cell, Grid
from experiments.settings import Settings, as_arguments
from experiments.skills.options import JUDGE, endpoint
from experiments.webarena import cells
from experiments.webarena.protocol import SCALES

METHODS = ("base", "es")
FILES = ("train", "validation", "eval")


def fill(given: Arguments) -> None:
    studies, methods, grid = SCALES[given["scale"]], given.among("methods", METHODS) or METHODS, Grid.of(given)
    tasks = given.among("tasks", studies) or (("miniwob_easy",) if grid.scale == "smoke" else tuple(studies))
    seeds, with_skill = given.numbers("seeds"), given.flag("skills")
    analyst = endpoint(given, grid.runs / "cache")

    common = {task: _arguments(task, studies[task].settings, given, grid.runs) for task in tasks}
    configs = {task: esopt.configure(*common[task]) for task in tasks}
    for task, config in configs.items():
        made = esopt.make_task(config.task)  # the browser, the sites and the judge, before any model loads
        how = studies[task].skilling
        if with_skill and (how.seeds > 1 or how.steps > how.every):
            made.seeds("validation")  # on which one of several skills is chosen
    grid.check_hardware()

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
            scoring = Cell(labels, cells.assess, [settings, studies[task], with_skill, analyst])
            grid.run("scores", [scoring])
            if with_skill:
                grid.keep("scores", scoring, "skill.json", "skills/{}.json")
    grid.stop_on_failures()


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
    return as_arguments(chosen)
