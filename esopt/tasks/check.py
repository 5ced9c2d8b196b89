"""Tries a task out before any model loads."""

import logging
from typing import Any, NamedTuple

from esopt.errors import EsoptError
from esopt.seeds import digest
from esopt.tasks.base import ENDLESS, Task
from esopt.tasks.environments.hosts import ProcessHost
from esopt.tasks.environments.protocol import Fault, Transition
from esopt.tasks.environments.sessions import Environments
from esopt.tasks.episode import Problem
from esopt.usercode.fingerprints import code_fingerprint

log = logging.getLogger(__name__)

SAMPLE = 16  # problems of each split
MADE_UP_REPLY = "Hello."


class CheckedTask(NamedTuple):
    fingerprints: dict[str, Any]  # by which a run knows the task again
    samples: list[list[Transition]]  # the starts of some episodes, with a made-up reply between the transitions


def check_task(task: Task, environments: Environments) -> CheckedTask:
    """Refuse a broken task, and warn of a doubtful one."""
    code = imported_fingerprint(environments)
    task.check_rewards(environments)
    train, held_out = ([Problem(split, seed) for seed in task.seeds(split)[:SAMPLE]] for split in ("train", "eval"))
    starts = [_starts(task, environments, problems) for problems in (train, train, held_out)]
    first, again, evaluated = ([s and digest([s.observation, s.suffix]) for s in found] for found in starts)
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
            f"{repeated} of {SAMPLE} evaluation problems start exactly as a training problem does. Unless they "
            "differ in hidden state, evaluation is not held out; task.eval_args can keep them apart."
        )
    samples = [[start] for start in (*starts[0], *starts[2]) if start] + [_check_step(task, environments, train[0])]
    hashes = {"code": code, "sources": code_fingerprint(*task.code()), "data": digest(task.data("train"))}
    # How tools are shown depends on the model, which may or may not be known by now.
    return CheckedTask(hashes | {"problems": [] if task.tool_schemas else first}, samples)


def imported_fingerprint(environments: Environments) -> str | None:
    """Of the code that the environment processes import. It starts them all at once. None if there are none."""
    starting = [host.submit(host.code_fingerprint) for host in environments.hosts if isinstance(host, ProcessHost)]
    fingerprints = [future.result() for future in starting]
    return fingerprints[0] if fingerprints else None


def _starts(task: Task, environments: Environments, problems: list[Problem]) -> list[Transition | None]:
    sessions = [environments.open(task.factory(problem), problem.seed) for problem in problems]
    results = [future.result() for future in [session.advance() for session in sessions]]
    for session in sessions:
        environments.close(session)
    faults = [result for result in results if isinstance(result, Fault)]
    if len(faults) == len(results) or any(fault.kind == "protocol" for fault in faults):
        raise EsoptError(f"The environment cannot start an episode:\n{faults[0].detail}")
    return [None if isinstance(result, Fault) else result for result in results]


def _check_step(task: Task, environments: Environments, problem: Problem) -> list[Transition]:
    """Only the form of the answer is checked: a made-up reply may well be refused."""
    session = environments.open(task.factory(problem), problem.seed)
    result = first = session.advance().result()
    if not isinstance(result, Fault):
        result = session.advance(MADE_UP_REPLY, retry=False).result()
    environments.close(session)
    environments.known_good = None  # a made-up reply proves little about the infrastructure
    if isinstance(result, Fault) and result.kind == "protocol":
        raise EsoptError(result.detail)
    return [seen for seen in (first, result) if isinstance(seen, Transition) and not seen.done]
