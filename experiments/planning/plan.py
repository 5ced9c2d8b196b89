"""Adds up `esopt plan`'s arithmetic over the cells of a grid."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import esopt
from esopt import EsoptError
from experiments.command import REHEARSING, Arguments
from experiments.grid import Cell, Grid, Row, gpus
from experiments.inputs import strings_in
from experiments.planning.episodes import typical_of, work_of
from experiments.planning.shapes import SHAPES
from experiments.training import as_a_cell

H100_GB, USUAL_GPUS = 85, 4


class Estimate(NamedTuple):
    hours: float
    fewest_gpus: float
    host_bytes: float
    disk_bytes: float = 0
    passing_disk_bytes: float = 0


@dataclass
class _Listing(Grid):
    """Notes cells and runs none. Each counts as a success with scores of 0, so that later cells are listed too."""

    is_listing = True
    cells: dict[str, list[Cell]] = field(default_factory=lambda: defaultdict(list))

    def run(self, table: str, cells: Sequence[Cell]) -> list[Row]:
        self.cells[table] += cells
        return [defaultdict(float, cell.labels) for cell in cells]

    def keep(self, table: str, cell: Cell, name: str, pattern: str) -> None:
        """There are no files."""

    def check_ready(self) -> None:
        """A plan is also for other machines."""


class GridPlan:
    def __init__(self, fill: Callable[[Arguments, Grid], None], given: Arguments) -> None:
        self._runs, listing = given.path("runs"), _Listing.of(given)
        fill(given, listing)
        self.gpus = max(given.numbers("gpus", 1, 64), default=gpus() or USUAL_GPUS)
        self._gb = torch.cuda.get_device_properties().total_memory / 1e9 if gpus() else H100_GB
        self._cells = {table: [(cell, _config_of(cell)) for cell in cells] for table, cells in listing.cells.items()}
        self._configs = [config for cells in self._cells.values() for _, config in cells if config]
        self.estimates = {
            table: {cell.name: self._estimate(config, cell.plays) for cell, config in cells if config}
            for table, cells in self._cells.items()
        }

    @property
    def every(self) -> list[Estimate]:
        return [estimate for table in self.estimates.values() for estimate in table.values()]

    @property
    def disk_bytes(self) -> float:
        return sum(e.disk_bytes for e in self.every) + max((e.passing_disk_bytes for e in self.every), default=0)

    @property
    def models(self) -> list[str]:
        embedders = [config.evolving.embedder for config in self._configs if hasattr(config, "evolving")]
        return sorted({*(config.model.name for config in self._configs), *embedders})

    def __str__(self) -> str:
        hours = {table: sum(e.hours for e in own.values()) for table, own in self.estimates.items() if own}
        lines = {table: f"{len(self.estimates[table])} cells, {own:,.1f} hours" for table, own in hours.items()}
        lines["in all"] = f"{sum(hours.values()):,.0f} hours, or {self.gpus * sum(hours.values()):,.0f} H100-hours"
        lines["downloads"] = ", ".join(f"{name} ({_sizes(name).weight_bytes / 1e9:.0f} GB)" for name in self.models)
        lines["disk"] = f"{self.disk_bytes / 1e9:,.0f} GB for the runs, beside the downloads"
        lines["host memory"] = f"{max((e.host_bytes for e in self.every), default=0) / 1e9:,.0f} GB"
        lines["fewest GPUs"] = f"{max((e.fewest_gpus for e in self.every), default=1):g} of {self._gb:.0f} GB"
        table = [f"  {name:20} {text}" for name, text in lines.items()]
        basis = (
            "Episodes' lengths are assumed in experiments/planning/episodes.py. Trace2Skill's analyst is not counted."
        )
        return "\n".join([f"Estimates for {self.gpus} H100s:", *table, basis])

    def check(self) -> None:
        """What would otherwise stop the grid after hours: its GPUs, disk, models, data, sandbox, sites and judge."""
        too_large = [name for own in self.estimates.values() for name, e in own.items() if e.fewest_gpus > self.gpus]
        if too_large:
            raise EsoptError(f"{len(too_large)} cells do not fit {self.gpus} of these GPUs, such as {too_large[0]}.")
        nearest = next(folder for folder in (self._runs, *self._runs.parents) if folder.exists())
        needed = max((e.disk_bytes + e.passing_disk_bytes for e in self.every), default=0)
        if needed > shutil.disk_usage(nearest).free:
            raise EsoptError(f"One run alone needs {needed / 1e9:,.0f} GB on disk. Give runs=DIR on a larger one.")
        for name in self.models:
            _downloaded_config(name)  # a gated model needs a token
        trained = [config.model.name for config in self._configs if config.method != "es"]
        if gpus() and any(_sizes(name).state_bytes for name in trained) and not find_spec("fla"):
            raise EsoptError("GRPO and PPO on this model need DeltaNet's kernels: pip install '.[kernels]'")
        played = (config.task for cells in self._cells.values() for cell, config in cells if config and not cell.like)
        for task in {repr(task): task for task in played}.values():
            esopt.make_task(task)

    def _estimate(self, config: Any, plays: int | None) -> Estimate:
        sizes, work = _sizes(config.model.name), work_of(config, typical_of(config))

        def costs_on(count: int) -> esopt.Costs:
            own = replace(config, workers=count if config.method == "es" else 1)
            return esopt.costs_of(own, sizes, work, esopt.Machine.of("cuda", self._gb, count))

        def seconds_to_play(episodes: float, count: int) -> float:
            playing = esopt.playing_costs(sizes, work, machine, config.batch, 1, episodes / count, sizes.weight_bytes)
            return playing.seconds + waiting(episodes / count)

        def waiting(episodes: float) -> float:
            side_by_side = min(getattr(config.task, "processes", None) or 16, episodes)
            return typical_of(config).step_seconds * work.turns * episodes / side_by_side

        machine = esopt.Machine.of("cuda", self._gb, self.gpus)
        if plays is not None:
            fits = sizes.weight_bytes < machine.usable
            return Estimate(seconds_to_play(plays, 1) / 3600, 1 if fits else math.inf, sizes.weight_bytes)
        costs, schedule, is_es = costs_on(self.gpus), config.schedule, config.method == "es"
        fewest = next(
            (count for count in (1, 2, 4, 8, 16, 32, 64) if costs_on(count).least_bytes <= machine.usable), math.inf
        )
        episodes = schedule.batch * (config.es.population if is_es else config.episodes_a_problem)
        evaluations = 1 + (schedule.generations // config.eval.every if config.eval.every else 1)
        seconds = schedule.generations * (costs.seconds + waiting(episodes / self.gpus))
        seconds += evaluations * seconds_to_play(config.eval.episodes or 256, self.gpus if is_es else 1)
        return Estimate(
            seconds / 3600, fewest, costs.host + (self.gpus - 1) * machine.runtime, costs.disk, costs.passing_disk
        )


def _config_of(cell: Cell) -> Any:
    """None for a cell that runs no model."""
    words = [word for word in cell.like or strings_in(cell.arguments) if "=" in word]
    return _configured(*(word for word in words if not word.startswith(("run_dir=", "seed=")))) if words else None


@cache
def _configured(*words: str) -> Any:
    """Most cells differ from another only in their seed."""
    return esopt.configure(*as_a_cell(words))


@cache
def _sizes(model: str) -> esopt.Sizes:
    is_known = model in SHAPES and REHEARSING not in os.environ
    return sizes_in_bfloat16(SHAPES[model] if is_known else _downloaded_config(model))


def sizes_in_bfloat16(config: Any) -> esopt.Sizes:
    with torch.device("meta"):
        return esopt.Sizes.of(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def _downloaded_config(model: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(Path(model).expanduser() if model.startswith("~") else model)
    except (OSError, ValueError) as error:
        raise EsoptError(f"Cannot get the model {model}: {' '.join(str(error).split()):.400}") from error
