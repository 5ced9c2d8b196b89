"""From the protocol to cells, and the order in which they run."""

from esopt.es.memory import host_memory
from experiments.command import Arguments
from experiments.fair_evaluation import cells
from experiments.fair_evaluation.protocol import METHODS, SCALES, Scale
from experiments.grid import Cell, Grid
from experiments.settings import TUNING_SEED, VALIDATION, Settings, as_arguments, best, label
from experiments.training import train

STUDIES = ("base", "short", "long", "mixed")
TABLE = "fair_evaluation"
TWO_CELLS_BYTES = 24 * 10**9  # if both are of GRPO


def fill(given: Arguments) -> None:
    scale, grid = SCALES[given["scale"]], Grid.of(given, jobs=2 if host_memory()[0] > TWO_CELLS_BYTES else 1)
    studies, methods = given.among("studies", STUDIES) or STUDIES, given.among("methods", METHODS) or METHODS
    seeds = given.numbers("seeds", 0, TUNING_SEED - 1) or scale.seeds
    grid.check_hardware()
    model: Settings = {"model.name": given["model"]} if given["model"] else {}

    chosen = [cell(scale, "base", "es", 0, model)] if "base" in studies else []
    if trained := [study for study in studies if study != "base"]:
        tuned = {method: tune(grid, scale, method, model) for method in methods}
        chosen += [cell(scale, s, m, seed, model, tuned[m]) for seed in seeds for s in trained for m in methods]
    grid.run(TABLE, chosen)
    grid.stop_on_failures()


def tune(grid: Grid, scale: Scale, method: str, model: Settings) -> Settings:
    """By the reward on validation problems."""
    candidates = scale.candidates.get(method, [])
    rows = grid.run(TABLE, [cell(scale, "tuning", method, TUNING_SEED, model, candidate) for candidate in candidates])
    grid.stop_on_failures()
    return best(candidates, rows, "setting", "reward")


def cell(scale: Scale, study: str, method: str, seed: int, model: Settings, tuned: Settings | None = None) -> Cell:
    settings = scale.settings | model | {"method": method, "seed": seed} | (tuned or {})
    if study in ("long", "mixed"):
        horizons = list(scale.mixed if study == "mixed" else scale.mixed[-1:])
        task = {"task": "custom", "task.env": "experiments.fair_evaluation.clues:MixedHorizons"}
        settings |= scale.long_settings | task | {"task.args.horizons": horizons}
    else:
        settings |= {"task.horizon": scale.horizon}
    generations = settings["es.generations" if method == "es" else "rl.generations"]
    settings["eval.every"] = int(str(generations)) // scale.checks
    if study == "tuning":
        settings |= scale.tuning_settings | VALIDATION | {"eval.every": 0}
    labels = {"study": study, "model": settings["model.name"], "method": "" if study == "base" else method}
    work = {"base": cells.probe, "tuning": train, "short": cells.train_and_probe}.get(study, cells.train_on_horizons)
    return Cell(labels | {"setting": label(tuned or {}), "seed": seed}, work, as_arguments(settings))
