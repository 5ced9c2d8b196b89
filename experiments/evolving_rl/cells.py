"""The paper's test, as the work of a cell: one set of weights, without skills and with them."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import esopt
from baselines.evolving import Extractor, Library
from experiments.grid import Row
from experiments.training import refuse_losses, train


def assess(folder: Path, arguments: list[str], split: str, count: int | None, tests: Sequence[str]) -> list[Row]:
    """The model writes a skill from the library's problem that is `nearest` to each test problem, or `farthest`.

    `none` plays without one, and `to_base` gives the nearest's to the untrained model.
    """
    config: Any = esopt.configure(*arguments, "method=evolving_rl")  # whichever method trained the weights
    rows, skills = [], {}
    seed = esopt.derive_seed(config.seed, split)  # every method gets the same problems, sources and sampling seeds
    with esopt.playing(config, "last") as (rollout, _):
        problems = rollout.task.held_out_problems(split, count or len(rollout.task.seeds(split)))
        library, extractor = Library(rollout, config.evolving, "library"), Extractor(rollout, config.evolving)
        for test in (test for test in tests if test != "to_base"):
            more = {}
            if test != "none":
                sources = [found for [found] in library.nearest(problems, 1, seed, least=test == "farthest")]
                rounds = extractor.extract(sources, 1, seed)
                refuse_losses([round.source for round in rounds])
                skills[test] = [round.skills[0].text for round in rounds]
                more = {"skills_parsed": fmean(round.skills[0].parsed for round in rounds)}
            rows += [{"skills": test} | row | more for row in _scores(rollout, problems, seed, skills.get(test))]
    if "to_base" in tests:
        del rollout, library, extractor, _  # so that two models are never in memory
        with esopt.playing(config, 0) as (rollout, _):
            rows += [{"skills": "to_base"} | row for row in _scores(rollout, problems, seed, skills["nearest"])]
    return rows


def tune(folder: Path, training: list[str], testing: list[str], count: int | None) -> list[Row]:
    """A method is validated on what it trains for: Evolving-RL with skills, and the others without."""
    train(folder, *training)
    test = "nearest" if esopt.configure(*training).method == "evolving_rl" else "none"
    rows = assess(folder, [*testing, f"run_dir={folder}"], "validation", count, [test])
    return [row for row in rows if row["kind"] == "overall"]


def _scores(rollout: Any, problems: list[esopt.Problem], seed: int, skills: list[str] | None) -> list[Row]:
    [episodes] = rollout.play([None], problems, seed, skills=skills)
    refuse_losses(episodes)
    kinds: dict[str, list[esopt.Episode]] = {}
    for episode in episodes:
        kinds.setdefault(rollout.task.kind(episode.problem), []).append(episode)
    return [{"kind": kind} | metrics(own) for kind, own in (kinds | {"overall": episodes}).items()]


def metrics(episodes: Sequence[esopt.Episode]) -> Row:
    """`paid_steps` is Mind2Web's action accuracy: right steps over executed ones. An overflow is a wrong one."""
    overflows = sum(episode.ending == "context" for episode in episodes)
    paid = [turn.reward > 0 for episode in episodes for turn in episode.turns] + [False] * overflows
    success = fmean(episode.success or 0.0 for episode in episodes)
    return {"episodes": len(episodes), "overflows": overflows, "success": success, "paid_steps": fmean(paid)}
