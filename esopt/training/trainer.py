"""The training loop, which every method shares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from esopt.config import Config
from esopt.engines import Engine
from esopt.es.update import Member
from esopt.rollout.meter import Meter
from esopt.runs.history import Line
from esopt.seeds import derive_seed
from esopt.tasks import Problem, Task
from esopt.tasks.episode import Episode, member_rewards, without_lost_problems
from esopt.training.accounting import generation_stats
from esopt.training.diagnostics import Diagnostics
from esopt.training.drift import Drift
from esopt.training.evaluation import score
from esopt.training.hooks import Generation, Hook, call_hook
from esopt.training.progress import episode_bar, show_generation
from esopt.training.reporting import Summary
from esopt.training.startup import OpenRun, run_with


@dataclass
class Trainer(OpenRun, ABC):
    """A method says who plays (`ask`, `play`) and what is learnt from it (`tell`)."""

    passes = 1  # for the estimate of FLOPs: how many forward passes' worth of work a token takes
    if_tied = ""  # advice for the user, where the episodes of one problem all score the same

    def __post_init__(self) -> None:
        self.board = self.evaluations.board
        self.history, self.engine, self.task = self.board.run.history, self.policy.engine, self.rollout.task
        self.diagnostics = Diagnostics(self.config, self.if_tied)

    @classmethod
    def train(cls, config: Config, hook: Hook | None, engine: Engine | None, task: Task | None) -> Summary:
        return run_with(cls, config, hook, engine, task, cls.own_code(config))

    @classmethod
    def own_code(cls, config: Config) -> list[Any]:
        """The user's functions and classes that decide the updates. The run refuses to resume if they change."""
        return []

    def generation(self) -> Line:
        """Ask for members, roll out, score, tell, record."""
        config, number = self.config, len(self.history) + 1
        self.rollout.skill, self.rollout.computed_tokens = self.policy.skill, 0
        with Meter(self.engine) as meter:
            members = self.ask()
            self.task.recall(self.history.records[-1].stats if self.history else {})
            problems = self.task.training_problems(config.seed, number - 1, config.schedule.batch)
            played = self.play(members, problems, derive_seed(config.seed, "sampling", number))

            kept = without_lost_problems(played)
            rewards = member_rewards(kept) if kept[0] else None
            sigma = members[0].sigma if members[0] else None
            self.diagnostics.check_generation(played, kept, sigma)

            generation = Generation(number, members, kept, rewards, self.policy.skill, self.rollout.engine)
            line = self.tell(generation, call_hook(self.hook, generation))

        stats = generation_stats(played, kept, rewards, sigma, self.passes * self.engine.parameter_count)
        stats |= (
            {"computed_tokens": self.rollout.computed_tokens} | meter.readings | self.task.review(kept) | line.stats
        )
        self.record(replace(line, stats=stats, origin=None if self.origin == self.history.origin else self.origin))
        self.reporter.generation([episode for row in played for episode in row], self.engine.chat)
        return self.history.records[-1]

    @abstractmethod
    def ask(self) -> Sequence[Member | None]: ...

    @abstractmethod
    def play(self, members: Sequence[Member | None], problems: list[Problem], seed: int) -> list[list[Episode]]:
        """Every member plays every problem: [member][problem]."""

    @abstractmethod
    def tell(self, generation: Generation, skill: str | None) -> Line:
        """Move the policy on by this generation. Returns its history line, with any columns of the method's own."""

    @property
    def population(self) -> int:
        return len(self.ask())

    def record(self, line: Line) -> None:
        self.history.append(line)

    def resume(self) -> None:
        """Take up the history's last generation."""
        self.policy.advance(len(self.history))

    def run_to_end(self) -> None:
        last = self.evaluations.last
        to_train = (last - len(self.history)) * self.population * self.config.schedule.batch
        to_evaluate = sum(len(board.problems) for _, board in self.evaluations.missing(last))
        drift = None if last in self.board.scores else Drift(self.engine)  # which still holds the base weights
        with episode_bar(self.rollout, to_train + to_evaluate) as bar:
            self._evaluate_due(drift)
            self.resume()
            self.diagnostics.base_reward = self.board.scores[0].reward
            while len(self.history) < self.evaluations.last:
                self.reporter.show_progress()
                show_generation(bar, self.generation().stats, f"{len(self.history)}/{last}")
                self._evaluate_due(drift)

    def _evaluate_due(self, drift: Drift | None) -> None:
        """On resuming this also fills in earlier scores that are missing, as the history replays."""
        for generation, board in self.evaluations.missing(len(self.history)):
            self.policy.advance(generation)
            result, episodes = score(self.rollout, self.policy, self.config, board.split)
            self.diagnostics.check_episodes(episodes)
            board.scores[generation] = result  # which may make this generation the last
            if drift and board is self.board and generation == self.evaluations.last:
                result = replace(result, drift=drift.measure())
            board.add(result)
            self.reporter.evaluation(board.split, generation, episodes, self.engine.chat)
