"""Tries a task out before any model loads."""

import logging
from typing import Any

from esopt.environments.hosts import ProcessHost
from esopt.environments.protocol import Fault
from esopt.environments.sessions import Environments
from esopt.errors import EsoptError
from esopt.seeds import digest
from esopt.tasks.base import ENDLESS, Problem, Task

log = logging.getLogger(__name__)

SAMPLE = 16  # problems of each split


def check_task(task: Task, environments: Environments) -> dict[str, Any]:
    """Refuse a broken task, warn of a doubtful one, and return the hashes by which a run knows it again."""
    code = code_fingerprint(environments)
    train, held_out = ([Problem(split, seed) for seed in task.seeds(split)[:SAMPLE]] for split in ("train", "eval"))
    first, again, evaluated = (_first_prompts(task, environments, problems) for problems in (train, train, held_out))
    if any(a and b and a != b for a, b in zip(first, again, strict=True)):
        log.warning(
            "One seed gave two different problems, so members would be compared on unequal ones. "
            "Draw everything random in reset() from its seed."
        )
        first = []
    if task.seeds("train") != ENDLESS["train"]:
        seen = set(map(task.identity, task.data("train")))
        if repeated := sum(task.identity(item) in seen for item in task.data("eval")):
            log.warning(f"{repeated} evaluation problems also occur in training, so evaluation is not held out.")
    elif repeated := sum(prompt in first for prompt in evaluated if prompt):
        log.warning(
            f"{repeated} of {SAMPLE} evaluation problems open exactly as a training problem does. Unless they "
            "differ in hidden state, evaluation is not held out; task.eval_args can keep them apart."
        )
    _check_step(task, environments, train[0])
    return {"code": code, "data": digest(task.data("train")), "problems": first}


def code_fingerprint(environments: Environments) -> str | None:
    """Starts all the processes at once. None if the task runs no code of the user's."""
    starting = [host.submit(host.code_fingerprint) for host in environments.hosts if isinstance(host, ProcessHost)]
    fingerprints = [future.result() for future in starting]
    return fingerprints[0] if fingerprints else None


def _first_prompts(task: Task, environments: Environments, problems: list[Problem]) -> list[str | None]:
    sessions = [environments.open(task.factory(problem), problem.seed) for problem in problems]
    results = [future.result() for future in [session.advance() for session in sessions]]
    for session in sessions:
        environments.close(session)
    faults = [result for result in results if isinstance(result, Fault)]
    if len(faults) == len(results) or any(fault.kind == "protocol" for fault in faults):
        raise EsoptError(f"The environment cannot start an episode:\n{faults[0].detail}")
    return [None if isinstance(result, Fault) else digest([result.observation, result.suffix]) for result in results]


def _check_step(task: Task, environments: Environments, problem: Problem) -> None:
    """Only the form of the answer is checked: a made-up reply may well be refused."""
    session = environments.open(task.factory(problem), problem.seed)
    result = session.advance().result()
    if not isinstance(result, Fault):
        result = session.advance("Hello.", retry=False).result()
    environments.close(session)
    environments.known_good = None  # a made-up reply proves little about the machinery
    if isinstance(result, Fault) and result.kind == "protocol":
        raise EsoptError(result.detail)
