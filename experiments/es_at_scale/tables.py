"""From the protocol to cells, and the order in which they run."""

from dataclasses import dataclass, replace
from itertools import product

from experiments.command import Arguments
from experiments.es_at_scale.cells import train_and_measure
from experiments.es_at_scale.protocol import METHODS, SCALES, Study
from experiments.grid import Cell, Grid, Row
from experiments.settings import TUNING_SEED, VALIDATION, Settings, as_arguments, best, label
from experiments.training import train


def fill(given: Arguments, grid: Grid) -> None:
    studies, methods = SCALES[given["scale"]], given.among("methods", METHODS) or METHODS
    names, models, seeds = given.among("tables", studies) or studies, given.listed("models"), given.numbers("seeds")
    grid.check_ready()
    for name in names:
        study = studies[name]
        table = StudyCells(name, replace(study, models=models or study.models, seeds=seeds or study.seeds), methods)
        tuning = grid.run(f"{name}_tuning", table.tuning())
        grid.stop_on_failures()
        grid.run(name, table.runs(tuning))
    grid.stop_on_failures()


@dataclass(frozen=True)
class StudyCells:
    name: str  # also that of its preset
    study: Study
    methods: tuple[str, ...]

    def tuning(self) -> list[Cell]:
        """Each candidate is a whole run, on a seed of its own, scored on validation problems."""
        more = VALIDATION | {"eval.every": 0}
        return [
            self._cell(model, method, candidate, TUNING_SEED, more)
            for model, method in product(self.study.models, self.methods)
            for candidate in self.study.candidates.get(method, ())
        ]

    def runs(self, tuning: list[Row]) -> list[Cell]:
        return [
            self._cell(model, method, self._best(model, method, tuning) | swept, seed, {})
            for seed, model, method in product(self.study.seeds, self.study.models, self.methods)
            for swept in self.study.swept.get(method, [{}])
        ]

    def _best(self, model: str, method: str, tuning: list[Row]) -> Settings:
        """By the reward that the table reports."""
        own = [row for row in tuning if (row["model"], row["method"]) == (model, method)]
        reward = "sampled_reward" if self.study.samples else "reward"
        return best(self.study.candidates.get(method, []), own, "setting", reward)

    def _cell(self, model: str, method: str, own: Settings, seed: int, more: Settings) -> Cell:
        settings = {"preset": self.name, "method": method, "model.name": model, "seed": seed}
        arguments = as_arguments(settings | self.study.settings | own | more)
        labels = {"model": model, "method": method, "setting": label(own), "seed": seed}
        if self.study.samples:
            return Cell(labels, train_and_measure, [self.study.samples, *arguments])
        return Cell(labels, train, arguments)
