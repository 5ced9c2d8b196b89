"""The cells of each table."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from experiments.grid import Cell, Row
from experiments.sudoku import cells, probes
from experiments.sudoku.protocol import ES_METHODS, LARGE_BASE, Scale, settings_of
from experiments.training import TUNING_SEED, UNFILTERED, VALIDATION, Settings, as_arguments, train


@dataclass
class Tables:
    scale: Scale
    methods: tuple[str, ...]
    folders: dict[str, Path] = field(default_factory=dict)  # of the models that were trained here
    tuned: dict[str, Settings] = field(default_factory=dict)

    @property
    def model(self) -> str:
        return self.scale.models[0]

    def arguments(self, model: str, method: str, horizon: int, more: Settings) -> list[str]:
        named = {"model.name": self.folders.get(model, model)}
        return as_arguments(settings_of(self.scale, method, horizon, self.tuned) | named | more)

    def starting(self, horizons: range) -> list[Cell]:
        """The starting models on validation puzzles."""
        return [
            Cell({"model": model, "horizon": horizon}, cells.score, self.arguments(model, "base", horizon, VALIDATION))
            for model, horizon in product(self.folders, horizons)
        ]

    def tuning(self, horizon: int) -> list[Cell]:
        """Every method gets as many candidates, each a whole run on one seed, scored on validation puzzles."""
        wanted = {"esopt" if method in ES_METHODS else method for method in self.methods}
        found = []
        for method, candidates in self.scale.candidates.items():
            for candidate in candidates if method in wanted else ():
                settings = settings_of(self.scale, method, horizon, {method: candidate}) | VALIDATION
                settings |= {"model.name": self.folders[self.model], "seed": TUNING_SEED, "eval.every": 0}
                settings |= {"es.noise": self.scale.noises[0]} if method in ES_METHODS else {}
                labels = {"method": method, "horizon": horizon, "candidate": ",".join(as_arguments(candidate))}
                found.append(Cell(labels | {"seed": TUNING_SEED}, train, as_arguments(settings)))
        return found

    def tune(self, rows: list[Row]) -> None:
        """Take each method's best candidate after its last generation, the earlier of equals."""
        for method, candidates in self.scale.candidates.items():
            scores = {row["candidate"]: float(row["success"] or 0) for row in rows if row["method"] == method}
            if scores:
                self.tuned[method] = max(candidates, key=lambda c: scores.get(",".join(as_arguments(c)), -1))

    def horizons(self, horizons: tuple[int, ...]) -> list[Cell]:
        """Tables 1 and 2, the learning curves, and turns per episode."""
        starts = [(self.model, horizon) for horizon in horizons]
        starts += [(f"{self.model}-no-slips", horizons[-1])] if self.folders else []
        runs = [(*start, method) for start, method in product(starts, self.methods)]
        if "base" in self.methods:
            runs += [(*start, "base_greedy") for start in starts if self.folders]
            runs += [(LARGE_BASE, horizon, "base") for horizon in horizons if not self.folders]
        found = []
        for seed, (model, horizon, method) in product(self.scale.seeds, runs):
            for noise in self.scale.noises if method in ES_METHODS else ("",):
                more: Settings = {"seed": seed, **({"es.noise": noise} if noise else {})}
                more |= {"sampling.temperature": 0.0} if method == "base_greedy" else {}
                labels = {"model": model, "method": method, "noise": noise, "horizon": horizon, "seed": seed}
                work = cells.score if method.startswith("base") else train
                found.append(Cell(labels, work, self.arguments(model, method, horizon, more)))
        return found

    def populations(self, horizon: int) -> list[Cell]:
        """Table 6: vanilla ES, on 8 puzzles a member."""
        scale, found = self.scale, []
        for seed, model, population in product(scale.seeds, scale.models, scale.populations):
            more: Settings = {"seed": seed, "es.population": population, "es.batch": 8, "es.noise": scale.noises[0]}
            labels = {"model": model, "population": population, "horizon": horizon, "seed": seed}
            found.append(Cell(labels, cells.train_and_choose, self.arguments(model, "vanilla_es", horizon, more)))
        return found

    def landscapes(self, horizons: tuple[int, ...]) -> list[Cell]:
        reach, points, episodes = self.scale.landscape
        more: Settings = {"eval.episodes": episodes}
        return [
            Cell(self._labels(h), probes.landscape, [reach, points, *self.arguments(self.model, "base", h, more)])
            for h in horizons
        ]

    def variance(self, horizons: tuple[int, ...]) -> list[Cell]:
        """The policy gradient is that of the distribution that is sampled, so no filter or penalty may come between."""
        more = UNFILTERED | {"eval.episodes": self.scale.variance_episodes}
        return [Cell(self._labels(h), probes.variance, self.arguments(self.model, "esopt", h, more)) for h in horizons]

    def _labels(self, horizon: int) -> Row:
        return {"model": self.model, "horizon": horizon, "seed": 0}
