"""From the protocol to cells, and the order in which they run."""

import os
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import esopt
from experiments.command import Arguments
from experiments.grid import Cell, Grid, Row
from experiments.settings import TUNING_SEED, UNFILTERED, VALIDATION, Settings, as_arguments, best, label
from experiments.sudoku import cells, probes, starting_model
from experiments.sudoku.protocol import ES_METHODS, LARGE_BASE, METHODS, SCALES, Study, settings_of
from experiments.training import train

TABLES = ("horizons", "populations", "landscapes", "variance")
TEST_EPISODES = 96  # in the paper's presets
USEFUL_SUCCESS = (0.05, 0.70)


def fill(given: Arguments, grid: Grid) -> None:
    name = grid.scale
    wanted, methods = given.among("tables", TABLES) or TABLES, given.among("methods", METHODS) or METHODS
    study = SCALES[name]
    study = replace(
        study,
        horizons=given.numbers("horizons", 1, 35 if name == "desk" else 80) or study.horizons,
        populations=given.numbers("populations", 2, 65_536) or study.populations,
        seeds=given.numbers("seeds") or study.seeds,
        noises=given.among("noises", ("shared", "independent")) or study.noises,
    )
    if name == "desk":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # its models are too small to gain from a GPU
    tables = Tables(study, methods)
    horizons = _prepare(grid, tables) if name == "desk" else study.horizons

    middle = horizons[len(horizons) // 2]
    every = horizons if study.horizons else tuple(range(1, horizons[-1] + 1))
    planned = {
        "horizons": tables.horizons(horizons),
        "populations": tables.populations(middle if name == "desk" else horizons[-1]),
        "landscapes": tables.landscapes(horizons),
        "variance": tables.variance(every),
    }
    grid.check_ready()
    for table in wanted:
        grid.run(table, planned[table])
    grid.stop_on_failures()


def _prepare(grid: Grid, tables: "Tables") -> tuple[int, ...]:
    """Train the starting models, then choose the horizons and tune, all on validation puzzles."""
    study = tables.study
    models = [Cell({"model": model}, starting_model.make, recipe) for model, recipe in study.recipes.items()]
    grid.run("models", models)
    grid.stop_on_failures()
    for model, cell in zip(study.recipes, models, strict=True):
        tables.folders[model] = grid.folder("models", cell).absolute() / "slips"
    tables.folders[f"{tables.model}-no-slips"] = tables.folders[tables.model].with_name("no-slips")

    # Tuning keeps to the scale's own horizons, so that asking for others neither repeats nor changes it.
    usual = SCALES[grid.scale].horizons
    if not usual:
        scores = grid.run("starting", tables.starting(range(1, 11)))
        grid.stop_on_failures()
        usual = useful_horizons([row for row in scores if row["model"] == tables.model])
    tables.tune(grid.run("tuning", tables.tuning(usual[len(usual) // 2])))
    grid.stop_on_failures()
    return study.horizons or usual


def useful_horizons(scores: list[Row]) -> tuple[int, ...]:
    """The shortest, middle and longest of those that are neither too easy nor too hard."""
    low, high = USEFUL_SUCCESS
    if not (useful := sorted(row["horizon"] for row in scores if low <= row["success"] <= high)):
        raise esopt.EsoptError(f"At no horizon does the starting model win {low:.0%} to {high:.0%} of its games.")
    return tuple(sorted({useful[0], useful[(len(useful) - 1) // 2], useful[-1]}))


@dataclass
class Tables:
    study: Study
    methods: tuple[str, ...]
    folders: dict[str, Path] = field(default_factory=dict)  # of the models that were trained here
    tuned: dict[str, Settings] = field(default_factory=dict)

    @property
    def model(self) -> str:
        return self.study.models[0]

    def arguments(self, model: str, method: str, horizon: int, more: Settings) -> list[str]:
        named = {"model.name": self.folders.get(model, model)}
        return as_arguments(settings_of(self.study, method, horizon, self.tuned) | named | more)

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
        for method, candidates in self.study.candidates.items():
            for candidate in candidates if method in wanted else ():
                settings = settings_of(self.study, method, horizon, {method: candidate}) | VALIDATION
                settings |= {"model.name": self.folders[self.model], "seed": TUNING_SEED, "eval.every": 0}
                settings |= {"es.noise": self.study.noises[0]} if method in ES_METHODS else {}
                labels = {"method": method, "horizon": horizon, "candidate": label(candidate)}
                found.append(Cell(labels | {"seed": TUNING_SEED}, train, as_arguments(settings)))
        return found

    def tune(self, rows: list[Row]) -> None:
        for method, candidates in self.study.candidates.items():
            if own := [row for row in rows if row["method"] == method]:
                self.tuned[method] = best(candidates, own, "candidate", "success")

    def horizons(self, horizons: tuple[int, ...]) -> list[Cell]:
        """Tables 1 and 2, the learning curves, and turns per episode."""
        starts = [(self.model, horizon) for horizon in horizons]
        starts += [(f"{self.model}-no-slips", horizons[-1])] if self.folders else []
        runs = [(*start, method) for start, method in product(starts, self.methods)]
        if "base" in self.methods:
            runs += [(*start, "base_greedy") for start in starts if self.folders]
            runs += [(LARGE_BASE, horizon, "base") for horizon in horizons if not self.folders]
        found = []
        for seed, (model, horizon, method) in product(self.study.seeds, runs):
            for noise in self.study.noises if method in ES_METHODS else ("",):
                more: Settings = {"seed": seed, **({"es.noise": noise} if noise else {})}
                more |= {"sampling.temperature": 0.0} if method == "base_greedy" else {}
                labels = {"model": model, "method": method, "noise": noise, "horizon": horizon, "seed": seed}
                work, plays = (cells.score, TEST_EPISODES) if method.startswith("base") else (train, None)
                found.append(Cell(labels, work, self.arguments(model, method, horizon, more), plays=plays))
        return found

    def populations(self, horizon: int) -> list[Cell]:
        """Table 6: vanilla ES, on 8 puzzles a member."""
        study, found = self.study, []
        for seed, model, population in product(study.seeds, study.models, study.populations):
            more: Settings = {"seed": seed, "es.population": population, "es.batch": 8, "es.noise": study.noises[0]}
            labels = {"model": model, "population": population, "horizon": horizon, "seed": seed}
            found.append(Cell(labels, cells.train_and_choose, self.arguments(model, "vanilla_es", horizon, more)))
        return found

    def landscapes(self, horizons: tuple[int, ...]) -> list[Cell]:
        reach, points, episodes = self.study.landscape_reach, self.study.landscape_points, self.study.landscape_episodes
        more: Settings = {"eval.episodes": episodes}
        return [
            Cell(
                self._labels(h),
                probes.landscape,
                [reach, points, *self.arguments(self.model, "base", h, more)],
                plays=points**2 * episodes,
            )
            for h in horizons
        ]

    def variance(self, horizons: tuple[int, ...]) -> list[Cell]:
        """The policy gradient is that of the distribution that is sampled, so no filter or penalty may come between."""
        more = UNFILTERED | {"eval.episodes": self.study.variance_episodes}
        plays = 10 * self.study.variance_episodes  # each member plays alone, and each gradient takes a backward pass
        return [
            Cell(self._labels(h), probes.variance, self.arguments(self.model, "esopt", h, more), plays=plays)
            for h in horizons
        ]

    def _labels(self, horizon: int) -> Row:
        return {"model": self.model, "horizon": horizon, "seed": 0}
