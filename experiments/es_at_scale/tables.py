"""The cells of a table, and the choice among its candidates."""

from dataclasses import dataclass
from itertools import product

from experiments.es_at_scale.divergence import train_and_measure
from experiments.es_at_scale.protocol import Study
from experiments.grid import Cell, Row
from experiments.training import TUNING_SEED, VALIDATION, Settings, as_arguments, train


@dataclass(frozen=True)
class Table:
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
        """By the reward that the table reports, after the last generation. The earlier of equals."""
        reward = "sampled_reward" if self.study.samples else "reward"
        last = {row["setting"]: row for row in tuning if (row["model"], row["method"]) == (model, method)}
        candidates = self.study.candidates.get(method)
        return max(candidates, key=lambda candidate: float(last[_label(candidate)][reward])) if candidates else {}

    def _cell(self, model: str, method: str, own: Settings, seed: int, more: Settings) -> Cell:
        settings = {"preset": self.name, "method": method, "model.name": model, "seed": seed}
        settings |= self.study.settings | own | more
        unread = "rl." if method == "es" else "es."
        arguments = as_arguments({key: value for key, value in settings.items() if not key.startswith(unread)})
        labels = {"model": model, "method": method, "setting": _label(own), "seed": seed}
        if self.study.samples:
            return Cell(labels, train_and_measure, [self.study.samples, *arguments])
        return Cell(labels, train, arguments)


def _label(settings: Settings) -> str:
    return ",".join(as_arguments(settings))
