"""The work of each cell: train, or test a model without a skill and with one."""

from collections.abc import Iterator
from pathlib import Path

import esopt
from esopt import read_rows
from experiments.grid import Row
from experiments.skills import Endpoint, LocalModel, Model, Skill, distil, read_traces, select, traces_of
from experiments.training import on_every_gpu, refuse_losses
from experiments.training import train as train_plainly
from experiments.webarena.protocol import DOMAIN, Skilling, Study
from experiments.webarena.scores import score
from experiments.webarena.tasks import WebTask


def train(folder: Path, *arguments: str) -> list[Row]:
    config = esopt.configure(*arguments)
    task, last = esopt.make_task(config.task), config.es.generations
    assert isinstance(task, WebTask)

    def restore_before_evaluations(generation: esopt.Generation) -> None:
        if generation.number % (config.eval.every or last) == 0 or generation.number == last:
            task.restore()

    task.restore()
    rows = train_plainly(folder, *arguments, hook=restore_before_evaluations, task=task)
    failures = {
        int(row["generation"]): {name: row[name] for name in ("failed_episodes", "dropped_problems")}
        for row in read_rows(folder / "train.csv")
    }
    split = {"split": config.eval.split}
    return [row | split | failures.get(row["generation"], {}) for row in rows]


def assess(folder: Path, arguments: list[str], study: Study, with_skill: bool, analyst: Endpoint | None) -> list[Row]:
    """Every row of the table gets the same tasks and sampling seeds."""
    config = on_every_gpu(esopt.configure(*arguments))
    with esopt.playing(config, "last") as (rollout, _):

        def tested(skill: str, labels: Row) -> Iterator[Row]:
            rollout.skill = skill
            for number in range(study.passes):
                seed = esopt.derive_seed(config.seed, "test", number)
                yield from (labels | {"pass": number} | r for r in score(rollout, "eval", study.problems, seed, folder))

        rows = list(tested("", {"skill": False}))
        if with_skill:
            own = LocalModel(rollout.engine, folder / "cache", esopt.SamplingConfig(study.skilling.max_tokens))
            skill = best_skill(rollout, config, study, analyst or own, folder)
            skill.save(folder / "skill.json")
            lines = len(skill.text.splitlines()) if _prompt(skill) else 0
            rows += tested(_prompt(skill), {"skill": True, "skill_lines": lines})
    return rows


def best_skill(rollout: esopt.Rollout, config: esopt.Config, study: Study, analyst: Model, folder: Path) -> Skill:
    how, skills = study.skilling, []
    seeds = [esopt.derive_seed(config.seed, "skill", number) for number in range(how.seeds)]
    if config.run_dir:
        traces = [trace for trace in read_traces(config.run_dir) if trace.turns and trace.ending != "machinery"]
        skills += [distil(traces[-(how.es_traces or 0) :], DOMAIN, analyst, seed, how.retries) for seed in seeds]
    else:
        skills += [skill for seed in seeds for skill in grow(rollout, how, analyst, seed, folder)]

    def validated(skill: Skill) -> float:
        rollout.skill = _prompt(skill)
        return score(rollout, "validation", study.problems, config.seed, folder)[-1]["success"]

    return max(skills, key=validated) if len(skills) > 1 else skills[0]


def grow(rollout: esopt.Rollout, how: Skilling, analyst: Model, seed: int, folder: Path) -> Iterator[Skill]:
    """From an empty skill: play with it, and edit it by what happened. Yields the candidates for validation."""
    skill = Skill(DOMAIN.start, DOMAIN.start)
    for step in range(1, how.steps + 1):
        path = folder / f"skill-{seed}-{step:03}.json"
        if not path.exists():
            rollout.skill = _prompt(skill)
            problems = rollout.task.training_problems(seed, step - 1, how.batch)
            table = rollout.play([None], problems * how.rollouts, esopt.derive_seed(seed, step))
            refuse_losses(table[0], 0.5)
            distil(select(traces_of(table), DOMAIN), DOMAIN, analyst, seed, how.retries, skill.text).save(path)
        skill = Skill.load(path)
        if step % how.every == 0 or step == how.steps:
            yield skill


def _prompt(skill: Skill) -> str:
    """A skill that was never edited says nothing."""
    return "" if skill.text == DOMAIN.start else skill.prompt
