"""Episodes as evidence: from a rollout or a run directory, chosen, and written out for an analyst."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import esopt
from esopt import EsoptError
from experiments.skills.skill import Domain

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    problem: int  # its seed, in the training split
    generation: int
    reward: float
    success: float | None
    ending: str
    turns: list[tuple[Any, str]]  # each observation, and the reply to it

    @property
    def succeeded(self) -> bool:
        """Where the task does not say, a reward above one half counts."""
        return (self.reward if self.success is None else self.success) > 0.5


def traces_of(episodes: list[list["esopt.Episode"]], generation: int = 0) -> list[Trace]:
    """From a rollout's table of episodes, by member and problem."""
    played = [episode for row in episodes for episode in row]
    if any(episode.problem.split != "train" for episode in played):
        raise EsoptError("Skills are distilled from training problems only: held-out ones would leak into the prompt.")
    return [
        Trace(e.problem.seed, generation, e.reward, e.success, e.ending, [(t.observation, t.reply) for t in e.turns])
        for e in played
    ]


def read_traces(run_dir: Path | str) -> Iterator[Trace]:
    """The training episodes that a run logged, a generation at a time."""
    files = sorted(Path(run_dir).expanduser().glob("episodes/train-*.yaml"))
    if not files:
        raise EsoptError(f"{run_dir} holds no training episodes. Train with log.episodes=-1, which keeps them all.")
    if esopt.configure(f"run_dir={run_dir}").log.episodes >= 0:
        log.warning(f"{run_dir} has only an abridged sample of its episodes. log.episodes=-1 would keep them all.")
    for file in files:
        try:
            generation = int(file.stem.removeprefix("train-"))
            for e in sorted(yaml.load(file.read_bytes(), yaml.CSafeLoader), key=lambda e: e["member"]):
                turns = [(turn["observation"], turn["reply"]) for turn in e["turns"]]
                yield Trace(e["problem"], generation, e["reward"], e["success"], e["ending"], turns)
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise EsoptError(f"{file} is not a log of episodes: {error}") from error


def select(traces: Iterable[Trace], domain: Domain, problems: int | None = None) -> list[Trace]:
    """Each problem's first failure and first success, from the last generation that met it.

    Traces come oldest first. What that generation lacks is not made up from earlier ones, whose weights were others.
    `problems` keeps only so many of the latest.
    """
    latest: dict[int, tuple[int, dict[bool, Trace]]] = {}
    for trace in traces:
        if trace.ending == "machinery" or not trace.turns:  # not the agent's doing
            continue
        if trace.problem not in latest or latest[trace.problem][0] < trace.generation:
            latest.pop(trace.problem, None)
            latest[trace.problem] = trace.generation, {}
        if domain.successes or not trace.succeeded:
            latest[trace.problem][1].setdefault(trace.succeeded, trace)
    kept = [outcomes for _, outcomes in latest.values() if outcomes][-problems if problems else 0 :]
    return sorted((trace for outcomes in kept for trace in outcomes.values()), key=lambda t: (t.problem, t.succeeded))


def render(trace: Trace, domain: Domain) -> str:
    """Every turn, down to the one that gives the answer."""
    facts = {"Outcome": "success" if trace.succeeded else "failure", "Score": f"{trace.reward:g}"}
    facts |= {"Ended by": trace.ending} if trace.ending != "done" else {}
    lines = [f"{name}: {value}" for name, value in {**facts, **(domain.notes(trace) if domain.notes else {})}.items()]
    for number, (observation, reply) in enumerate(trace.turns, 1):
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        if number == 1:
            lines += [f"\n## Instructions\n{m['content']}" for m in messages if m["role"] == "system"]
        begun = messages[-1]["content"] if messages[-1].get("prefix") else ""
        seen = str(messages[-2 if begun else -1]["content"])  # a whole prompt repeats what earlier turns showed
        if domain.max_observation and len(seen) > domain.max_observation:
            seen = f"{seen[: domain.max_observation]} [cut]"
        lines.append(f"\n## Turn {number}\nSeen: {seen}\nAgent: {begun}{reply}")
    return "\n".join(lines)
