"""python -m experiments.webarena [scale=desk|smoke|paper] [key=value ...]: the README beside this lists the keys."""

import json
import shutil
from itertools import product
from pathlib import Path

import esopt
from experiments.grid import Cell, Grid
from experiments.results import ROOT, among, arguments, need_gpu, numbers, one_of
from experiments.skills.options import ANALYST, endpoint
from experiments.training import Settings, as_arguments
from experiments.webarena import cells
from experiments.webarena.protocol import SCALES

METHODS = ("base", "es")
JUDGE = ("judge.url", "judge.model", "judge.key_variable")
FILES = ("train", "validation", "eval")


def main() -> None:
    given = arguments(
        scale="desk",
        methods=",".join(METHODS),
        skills="true",
        **dict.fromkeys(("tasks", "seeds", "model", *FILES, *JUDGE), ""),
        **ANALYST,
        runs=str(ROOT / "runs/webarena"),
        out=str(ROOT / "results/webarena"),
    )
    scale, methods = one_of(given, "scale", SCALES), among(given, "methods", METHODS)
    studies, seeds = SCALES[scale], numbers(given, "seeds", 0, 2**31)
    usual = ("miniwob_easy",) if scale == "smoke" else tuple(studies)
    tasks = among(given, "tasks", studies) if given["tasks"] else usual
    with_skill = one_of(given, "skills", ("true", "false")) == "true"
    grid = Grid(scale, Path(given["runs"], scale).absolute(), Path(given["out"], scale), jobs=1)
    analyst = endpoint(given, grid.runs / "cache")

    common = {task: _arguments(task, studies[task].settings, given, grid.runs) for task in tasks}
    configs = {task: esopt.configure(*common[task]) for task in tasks}
    for config in configs.values():
        esopt.make_task(config.task)  # the browser, the sites and the judge, before any model loads
    if scale == "paper":
        need_gpu()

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
            if grid.run("scores", [scoring]) and with_skill:  # skills are results too
                (grid.out / "skills").mkdir(exist_ok=True)
                kept = grid.out / "skills" / f"{scoring.name.rpartition('-')[0]}.json"
                shutil.copy(grid.folder("scores", scoring) / "skill.json", kept)
    grid.stop_on_failures()


def _arguments(task: str, settings: Settings, given: dict[str, str], runs: Path) -> list[str]:
    """Training keeps its episodes for Trace2Skill."""
    chosen: Settings = {"preset": task, "log.episodes": -1, **settings}
    if given["model"]:
        chosen["model.name"] = given["model"]
    if task == "webarena":
        chosen |= {f"task.{split}": Path(given[split]).expanduser().absolute() for split in FILES if given[split]}
        judge = {key: given[key] for key in JUDGE if given[key]} | {"judge.cache": str(runs / "cache")}
        chosen |= {f"task.args.{key}": json.dumps(value, ensure_ascii=False) for key, value in judge.items()}
    return as_arguments(chosen)


if __name__ == "__main__":
    try:
        main()
    except esopt.EsoptError as error:
        raise SystemExit(str(error)) from error
