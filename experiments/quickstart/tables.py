"""From the protocol to cells, and the order in which they run."""

from dataclasses import replace

from experiments.command import Arguments
from experiments.grid import Cell, Grid
from experiments.quickstart.cells import race, validate
from experiments.quickstart.protocol import FIRST_SEED, SCALES, Contender
from experiments.settings import as_arguments


def fill(given: Arguments, grid: Grid) -> None:
    tables = {name: SCALES[given["scale"]][name] for name in given.among("tables", SCALES[given["scale"]])}
    chosen = given.among("contenders", [name for contenders in tables.values() for name in contenders])
    for table, contenders in tables.items():
        own = replace(grid, jobs=1) if table == "race" and not given["jobs"] else grid  # a command is timed alone
        cells = [
            _cell(table, name, contender, seed)
            for name, contender in contenders.items()
            if name in (chosen or contenders)
            for seed in given.numbers("seeds") or range(FIRST_SEED[table], FIRST_SEED[table] + contender.seeds)
        ]
        own.run(table, sorted(cells, key=lambda cell: cell.labels["seed"]))  # so a slow hour slows all contenders
        grid.stop_on_failures()


def _cell(table: str, name: str, contender: Contender, seed: int) -> Cell:
    labels, arguments = {"contender": name, "seed": seed}, as_arguments(contender.settings | {"seed": seed}, "es")
    if table == "race":
        return Cell(labels, race, [contender.every, contender.commit, *arguments], reads=["preset=quickstart"])
    return Cell(labels, validate, arguments)
