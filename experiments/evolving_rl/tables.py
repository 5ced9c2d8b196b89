"""From the protocol to cells, and the order in which they run."""

from dataclasses import replace
from itertools import product

import esopt
from experiments.command import Arguments
from experiments.evolving_rl import cells, starting_model
from experiments.evolving_rl.protocol import ABLATIONS, METHODS, SCALES, Study, arguments_of
from experiments.grid import Cell, Grid, Row
from experiments.settings import TUNING_SEED, Settings, best, label
from experiments.training import train

TESTED = {"alfworld": 134, "mind2web": 1341}  # problems
FILES = {
    "alfworld": {"train": "train", "validation": "valid_seen", "eval": "valid_unseen"},
    "mind2web": {"train": "train.jsonl", "eval": "test.jsonl"},
}


def fill(given: Arguments, grid: Grid) -> None:
    scale = grid.scale
    if scale == "desk" and any(given[name] for name in FILES):
        raise esopt.EsoptError("The desk scale has no use for data. Give scale=paper, or scale=rehearsal to try it.")
    with_data = [name for name in SCALES[scale] if given.get(name, True)]
    names = given.among("studies", SCALES[scale]) or with_data or SCALES[scale]
    methods, seeds = given.among("methods", METHODS), given.numbers("seeds")
    studies = {name: _with_inputs(name, grid, given) for name in names}
    grid.check_ready()
    for name, study in studies.items():
        _run(grid, name, replace(study, methods=methods or study.methods, seeds=seeds or study.seeds))
    grid.stop_on_failures()


def _with_inputs(name: str, grid: Grid, given: Arguments) -> Study:
    """The user's data, which is read now so that a mistake shows before any run, and model."""
    study = SCALES[grid.scale][name]
    more: Settings = {"model.name": given["model"]} if given["model"] else {}
    if name in FILES:
        more |= {f"task.{split}": given.path(name) / file for split, file in FILES[name].items()}
        if "validation" not in FILES[name]:  # nothing is tuned or chosen for these, so training may show test scores
            more["eval.split"] = "eval"
        if not grid.is_listing:
            if not given[name]:
                raise esopt.EsoptError(f"{name} needs its data, as {name}=DIR. The README says where to get it.")
            esopt.make_task(esopt.configure(*arguments_of(study, "base", more)).task)
    return replace(study, settings=study.settings | more)


def _run(grid: Grid, name: str, study: Study) -> None:
    labels: Row = {"study": name, "model": esopt.configure(*arguments_of(study, "base", {})).model.name}
    if name == "toy":
        grid.run("models", [model := Cell({"model": name}, starting_model.make, [])])
        grid.stop_on_failures()
        study = replace(study, settings=study.settings | {"model.name": grid.folder("models", model)})
        labels["model"] = name
    tuned = {method: _tune(grid, labels, study, method) for method in dict.fromkeys(map(_tuned_as, study.methods))}
    runs = list(product(study.seeds, study.methods))
    training = {
        (seed, method): Cell(
            labels | {"method": method, "seed": seed},
            train,
            arguments_of(study, method, tuned[_tuned_as(method)] | {"seed": seed}),
        )
        for seed, method in runs
        if method != "base"
    }
    finished = {(row["seed"], row["method"]) for row in grid.run("training", list(training.values()))}
    scoring = []
    for seed, method in (run for run in runs if run in finished or run not in training):
        weights = {"run_dir": grid.folder("training", training[seed, method])} if method != "base" else {}
        tests = study.own_tests if method == "evolving_rl" else study.other_tests
        given = [_testing(study, {"seed": seed, **weights}), "eval", study.episodes, tests]
        plays = TESTED.get(name, 0) * (2 * len(tests) - 1)  # a test with skills also plays their sources
        scoring.append(Cell(labels | {"method": method, "seed": seed}, cells.assess, given, plays=plays))
    grid.run("scores", scoring)


def _testing(study: Study, more: Settings) -> list[str]:
    """However the weights were trained, they are tested under Evolving-RL's settings, on one engine."""
    return arguments_of(study, "base", more | {"workers": 1})


def _tuned_as(method: str) -> str:
    return "evolving_rl" if method in ABLATIONS else method


def _tune(grid: Grid, labels: Row, study: Study, method: str) -> Settings:
    """Each candidate is a whole run, scored on validation problems."""
    seed: Settings = {"seed": TUNING_SEED}
    candidates = study.candidates.get(method, [])
    tries = [
        Cell(
            labels | {"method": method, "candidate": label(candidate)} | seed,
            cells.tune,
            [arguments_of(study, method, candidate | seed), _testing(study, seed), study.episodes],
        )
        for candidate in candidates
    ]
    rows = grid.run("tuning", tries)
    grid.stop_on_failures()
    return best(candidates, rows, "candidate", "success")
