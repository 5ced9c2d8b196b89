"""From the protocol to cells, and the order in which they run."""

from esopt import EsoptError
from experiments.command import Arguments
from experiments.grid import Cell, Grid
from experiments.quickstart.cells import race, validate
from experiments.quickstart.protocol import FIRST_SEED, SCALES, Contender
from experiments.settings import as_arguments


def fill(given: Arguments) -> None:
    if given["scale"] not in SCALES:
        raise EsoptError("The quickstart is in no paper, so scale must be desk or smoke.")
    if given.flag("plan"):
        raise EsoptError("The quickstart has no grid at a paper's scale to plan. For one run of it: esopt plan")
    tables = {name: SCALES[given["scale"]][name] for name in given.among("tables", SCALES[given["scale"]])}
    chosen = given.among("contenders", [name for contenders in tables.values() for name in contenders])
    for table, contenders in tables.items():
        grid = Grid.of(given, jobs=1 if table == "race" else 2)  # a command on the clock has the machine to itself
        cells = [
            _cell(table, name, contender, seed)
            for name, contender in contenders.items()
            if name in (chosen or contenders)
            for seed in given.numbers("seeds") or range(FIRST_SEED[table], FIRST_SEED[table] + contender.seeds)
        ]
        grid.run(table, sorted(cells, key=lambda cell: cell.labels["seed"]))  # so a slow hour slows all contenders
        grid.stop_on_failures()


def _cell(table: str, name: str, contender: Contender, seed: int) -> Cell:
    labels, arguments = {"contender": name, "seed": seed}, as_arguments(contender.settings | {"seed": seed})
    if table == "race":
        return Cell(labels, race, [contender.every, contender.commit, *arguments], reads=["preset=quickstart"])
    return Cell(labels, validate, arguments)
