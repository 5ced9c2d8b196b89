"""The cells of one task."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import esopt
from experiments.grid import Cell, Row
from experiments.math_docvqa import cells
from experiments.math_docvqa.protocol import TESTS, Settings, Study, arguments_of
from experiments.skills import Endpoint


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
        found = [Cell(self._labels(method, seed, method == "coevolution"), cells.assess, [*plain, None, None])]
        if with_skills and method != "coevolution":
            distilled = [*plain, self.study.distilling, self.analyst]
            found.append(Cell(self._labels(method, seed, True), cells.assess, distilled))
        return found

    def _job(self, method: str, seed: int, run: Path | None = None) -> cells.Job:
        more = self.more | {"seed": seed} | ({"run_dir": run} if run else {})
        content = b"".join(file.read_bytes() for file in self.files.values())
        return cells.Job(arguments_of(self.task, self.study, method, self.files, more), sha256(content).hexdigest())

    def _labels(self, method: str, seed: int, with_skill: bool) -> Row:
        model = esopt.configure(*self._job(method, seed).arguments).model.name
        analyst = "" if not with_skill else self.analyst.model if self.analyst else "self"
        return {"task": self.task, "model": model, "method": method, "analyst": analyst, "seed": seed}
