"""From the protocol to cells, and the order in which they run."""

from esopt import host_memory
from experiments.command import Arguments
from experiments.fair_evaluation import cells
from experiments.fair_evaluation.protocol import METHODS, SCALES, Study
from experiments.grid import Cell, Grid
from experiments.settings import TUNING_SEED, VALIDATION, Settings, as_arguments, best, label
from experiments.training import train

STUDIES = ("base", "short", "long", "mixed")
PROBED = 10 * 256  # episodes
TABLE = "fair_evaluation"
TWO_CELLS_BYTES = 24 * 10**9  # if both are of GRPO


def cells_at_a_time() -> int:
    return 2 if host_memory()[0] > TWO_CELLS_BYTES else 1


def fill(given: Arguments, grid: Grid) -> None:
    protocol = SCALES[given["scale"]]
    studies, methods = given.among("studies", STUDIES) or STUDIES, given.among("methods", METHODS) or METHODS
    seeds = given.numbers("seeds", 0, TUNING_SEED - 1) or protocol.seeds
    grid.check_ready()
    model: Settings = {"model.name": given["model"]} if given["model"] else {}

    chosen = [cell(protocol, "base", "es", 0, model)] if "base" in studies else []
    if trained := [study for study in studies if study != "base"]:
        tuned = {method: tune(grid, protocol, method, model) for method in methods}
        chosen += [cell(protocol, s, m, seed, model, tuned[m]) for seed in seeds for s in trained for m in methods]
    grid.run(TABLE, chosen)
    grid.stop_on_failures()


def tune(grid: Grid, protocol: Study, method: str, model: Settings) -> Settings:
    """By the reward on validation problems."""
    candidates = protocol.candidates.get(method, [])
    rows = grid.run(
        TABLE, [cell(protocol, "tuning", method, TUNING_SEED, model, candidate) for candidate in candidates]
    )
    grid.stop_on_failures()
    return best(candidates, rows, "setting", "reward")


def cell(protocol: Study, study: str, method: str, seed: int, model: Settings, tuned: Settings | None = None) -> Cell:
    settings = protocol.settings | model | {"method": method, "seed": seed} | (tuned or {})
    if study in ("long", "mixed"):
        horizons = list(protocol.mixed if study == "mixed" else protocol.mixed[-1:])
        task = {"task": "custom", "task.env": "experiments.fair_evaluation.clues:MixedHorizons"}
        settings |= protocol.long_settings | task | {"task.args.horizons": horizons}
    else:
        settings |= {"task.horizon": protocol.horizon}
    generations = settings["es.generations" if method == "es" else "rl.generations"]
    settings["eval.every"] = int(str(generations)) // protocol.checks
    if study == "tuning":
        settings |= protocol.tuning_settings | VALIDATION | {"eval.every": 0}
    labels = {"study": study, "model": settings["model.name"], "method": "" if study == "base" else method}
    work = {"base": cells.probe, "tuning": train, "short": cells.train_and_probe}.get(study, cells.train_on_horizons)
    return Cell(
        labels | {"setting": label(tuned or {}), "seed": seed},
        work,
        as_arguments(settings),
        plays=PROBED if study == "base" else None,
    )
