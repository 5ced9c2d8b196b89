"""From the protocol to cells, and the order in which they run."""

from dataclasses import dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path

import esopt
from experiments.command import Arguments
from experiments.grid import Cell, Grid, Row
from experiments.math_docvqa import cells, data
from experiments.math_docvqa.protocol import COMPARED, METHODS, SAMPLES, SCALES, TESTS, Study, arguments_of
from experiments.settings import Settings
from experiments.skills import Endpoint
from experiments.skills.options import endpoint

TESTED, TRAINING_PROBLEMS = 130 * SAMPLES, 400  # of Math, the larger task


def fill(given: Arguments, grid: Grid) -> None:
    scale, methods, with_skills = given["scale"], given.among("methods", METHODS) or COMPARED, given.flag("skills")
    seeds = given.numbers("seeds") or (0,)
    analyst, files = endpoint(given, grid.runs / "cache"), _files(given, grid)
    grid.check_ready()
    if analyst and not grid.is_listing:
        analyst.check()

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
        grid.run("scores", scoring)
        for cell in scoring:
            grid.keep("scores", cell, "skill.json", "skills/{}.json")
    grid.stop_on_failures()


def _files(given: Arguments, grid: Grid) -> dict[str, dict[str, Path]]:
    """Those of each task that is to run. Math's second test may be absent."""
    if given["data"] and list(SCALES[grid.scale]) == ["arithmetic"]:
        raise esopt.EsoptError("The desk scale has no use for data. Give scale=paper, or scale=rehearsal to try it.")
    tasks, folder = SCALES[grid.scale], Path(given["data"] or data.DATA).expanduser().absolute()
    found: dict[str, dict[str, Path]] = {}
    for task in given.among("tasks", tasks) or tasks:
        names = () if task == "arithmetic" else ("train", "validation", *TESTS[task])
        files = {name: folder / task / f"{name}.jsonl" for name in names}
        found[task] = {name: file for name, file in files.items() if name != "aime" or file.exists()}
        if not grid.is_listing and (absent := [file for file in found[task].values() if not file.exists()]):
            advice = "To download it: python -m experiments.math_docvqa.data"
            raise esopt.EsoptError(f"{task} needs {absent[0]}. {advice}")
    return found


@dataclass
class Plan:
    task: str
    study: Study
    files: dict[str, Path]  # by split or test; none for a task that makes its own problems
    analyst: Endpoint | None
    more: Settings

    def training(self, method: str, seed: int) -> Cell:
        how, analyst = (self.study.distilling, self.analyst) if method == "coevolution" else (None, None)
        return Cell(self._labels(method, seed, bool(how)), cells.train, [self._job(method, seed), how, analyst])

    def scoring(self, method: str, seed: int, run: Path | None, with_skills: bool) -> list[Cell]:
        """The weights as training left them, and then the same with a skill. Co-evolution has its own already."""
        tests = {name: str(self.files[name]) for name in TESTS[self.task] if name in self.files} or {self.task: ""}
        plain = [self._job(method, seed, run), tests, self.study.problems]
        found = [
            Cell(self._labels(method, seed, method == "coevolution"), cells.assess, [*plain, None, None], plays=TESTED)
        ]
        if with_skills and method != "coevolution":
            how = self.study.distilling
            for_skill = how.candidates * TESTED + (0 if run else how.base_samples * TRAINING_PROBLEMS)
            distilled = [*plain, self.study.distilling, self.analyst]
            found.append(Cell(self._labels(method, seed, True), cells.assess, distilled, plays=TESTED + for_skill))
        return found

    def _job(self, method: str, seed: int, run: Path | None = None) -> cells.Job:
        more = self.more | {"seed": seed} | ({"run_dir": run} if run else {})
        content = b"".join(file.read_bytes() for file in self.files.values() if file.exists())
        return cells.Job(arguments_of(self.task, self.study, method, self.files, more), sha256(content).hexdigest())

    def _labels(self, method: str, seed: int, with_skill: bool) -> Row:
        model = esopt.configure(*self._job(method, seed).arguments).model.name
        analyst = "" if not with_skill else self.analyst.model if self.analyst else "self"
        return {"task": self.task, "model": model, "method": method, "analyst": analyst, "seed": seed}
