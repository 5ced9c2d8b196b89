"""The replies of a rehearsal's models: the right ones to the clues with which its runs begin."""

from collections.abc import Iterator
from contextlib import ExitStack

import esopt
from experiments.command import Arguments
from experiments.fair_evaluation.protocol import SCALES
from experiments.fair_evaluation.tables import cell


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    seed = min(given.numbers("seeds"), default=0)
    runs = [cell(SCALES["rehearsal"], study, "es", seed, {}) for study in ("short", "mixed")]
    return [reply for run in runs for reply in first_right_replies(esopt.configure(*run.arguments))]


def first_right_replies(config: esopt.Config) -> Iterator[str]:
    """For the first generation of a run with one problem, or with two."""
    task = esopt.make_task(config.task)
    for problem in (*task.training_problems(config.seed, 0, 1), task.training_problems(config.seed, 0, 2)[0]):
        environment = task.factory(problem)()
        environment.reset(problem.seed)
        yield f"go {environment.place}"
