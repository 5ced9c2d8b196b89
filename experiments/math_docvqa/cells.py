"""The work of each cell: train, or test a model with or without a skill."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import esopt
from experiments.grid import Row
from experiments.math_docvqa.domains import domain_of
from experiments.math_docvqa.grading import CORRECT
from experiments.math_docvqa.protocol import SAMPLES, Distilling
from experiments.skills import CoEvolution, Endpoint, LocalModel, Skill, distil, read_traces, select, traces_of
from experiments.training import refuse_losses
from experiments.training import train as train_plainly


class Job(NamedTuple):
    arguments: list[str]  # of `esopt train`
    data: str  # a hash of the files, so that a cell is run again when they change


def metrics(scores: Sequence[Sequence[float]]) -> dict[str, float]:
    """From each problem's samples. Where scores are 0 or 1, `mean` is `accuracy` and `max` is `pass`."""
    return {
        "mean": fmean(score for samples in scores for score in samples),
        "max": fmean(map(max, scores)),
        "accuracy": fmean(score > CORRECT for samples in scores for score in samples),
        "pass": fmean(max(samples) > CORRECT for samples in scores),
    }


def sample(rollout: esopt.Rollout, split: str, count: int | None, samples: int, seed: int) -> list[list[esopt.Episode]]:
    """[problem][sample]. Every method gets the same problems and sampling seeds."""
    problems = list(dict.fromkeys(rollout.task.held_out_problems(split, count)))
    [played] = rollout.play([None], [p for p in problems for _ in range(samples)], esopt.derive_seed(seed, split))
    refuse_losses(played)
    return [played[start : start + samples] for start in range(0, len(played), samples)]


def train(folder: Path, job: Job, how: Distilling | None, analyst: Endpoint | None) -> list[Row]:
    """With `how`, a skill evolves beside the weights."""
    if how is None:
        return train_plainly(folder, *job.arguments)
    domain = domain_of(esopt.make_task(esopt.configure(*job.arguments).task))
    sampling = esopt.SamplingConfig(max_tokens=how.max_tokens)
    hook = CoEvolution(domain, folder / "skills", analyst, retries=how.retries, sampling=sampling)
    return train_plainly(folder, *job.arguments, hook=hook)


def assess(
    folder: Path,
    job: Job,
    tests: dict[str, str],  # each one's file
    problems: int | None,
    how: Distilling | None,
    analyst: Endpoint | None,
) -> list[Row]:
    """A row for each test. With `how`, a skill is distilled first, and the same weights are tested with it."""
    config, rows = esopt.configure(*job.arguments), []
    with esopt.playing(config, "last") as (rollout, _):
        counts = {}
        if how:
            skill = _best_skill(rollout, config, problems, how, analyst, folder)
            skill.save(folder / "skill.json")
            rollout.skill, counts = skill.prompt, {f"skill_{name}": skill.counts[name] for name in ("traces", "edits")}
        for name, file in tests.items():
            settings: Any = config.task
            rollout.task = esopt.make_task(replace(settings, eval=file))
            table = sample(rollout, "eval", problems, SAMPLES, config.seed)
            episodes = [episode for samples in table for episode in samples]
            turns, failed = fmean(len(e.turns) for e in episodes), sum(bool(e.error) for e in episodes)
            measured = {**_scores(table), "turns": turns, "failed_episodes": failed}
            rows.append({"test": name, "problems": len(table), **measured, **counts})
    return rows


def _best_skill(
    rollout: esopt.Rollout,
    config: esopt.Config,
    problems: int | None,
    how: Distilling,
    analyst: Endpoint | None,
    folder: Path,
) -> Skill:
    domain = domain_of(rollout.task)
    if config.run_dir:
        traces = select(read_traces(config.run_dir), domain, how.problems)
    else:
        traces = select(traces_of(sample(rollout, "train", how.problems, how.base_samples, config.seed)), domain)
    model = analyst or LocalModel(rollout.engine, folder / "cache", esopt.SamplingConfig(max_tokens=how.max_tokens))
    seeds = [esopt.derive_seed(config.seed, "skill", index) for index in range(how.candidates)]
    skills = [distil(traces, domain, model, seed, how.retries) for seed in seeds]

    def validated(skill: Skill) -> float:
        rollout.skill = skill.prompt
        return _scores(sample(rollout, "validation", problems, SAMPLES, config.seed))["mean"]

    return max(skills, key=validated) if len(skills) > 1 else skills[0]


def _scores(table: list[list[esopt.Episode]]) -> dict[str, float]:
    return metrics([[episode.reward for episode in samples] for samples in table])
