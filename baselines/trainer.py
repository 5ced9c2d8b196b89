"""GRPO and PPO in esopt's training loop. The leading process runs the loop and owns the run directory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from esopt import (
    Engine,
    Episode,
    EsoptError,
    Generation,
    Hook,
    Member,
    Problem,
    Rollout,
    Summary,
    Task,
    derive_seed,
    load_engine,
    make_task,
)

from .costs import SAVED_BYTES, forward_passes, training_bytes
from .distributed.learner import Learner
from .distributed.team import Team
from .gradient import GradientTrainer
from .grpo import GRPO
from .ppo import PPO
from .settings import GradientSettings


class GRPOTrainer(GradientTrainer):
    algorithm: ClassVar[type[GRPO]] = GRPO
    learner_class: ClassVar[type[Learner]] = Learner

    @classmethod
    def train(cls, config: Any, hook: Hook | None, engine: Engine | None, task: Task | None) -> Summary:
        if config.engine != "transformers" or config.workers > 1:
            raise EsoptError(
                f"method={config.method} needs engine=transformers and workers=1. "
                "For several GPUs, use accelerate launch."
            )
        if cls.algorithm is GRPO and config.rl.group < 2:
            raise EsoptError("GRPO compares episodes on one problem, so rl.group must be at least 2.")
        team = Team(config)
        with team.connected():
            if team.rank == 0:
                return team.announce(super().train(config, hook, engine, task))
            return cls._follow(config, engine, task, team)

    @classmethod
    def _follow(cls, config: GradientSettings, engine: Any, task: Task | None, team: Team) -> Summary:
        """The leader announces its base model, then calls for the learner, and last its summary."""
        if isinstance(base := team.announce(), Summary):  # the run was finished already
            return base
        engine = engine or load_engine(
            replace(config.model, revision=base["revision"], dtype=base["dtype"]), config.batch
        )
        task = task or make_task(config.task)
        with task.environments() as environments:
            rollout = Rollout(engine, task, environments, config.sampling)
            learner = cls.learner_class(cls.algorithm, engine.model, rollout, config, team)
            while not isinstance(message := team.announce(), Summary):
                _obey(learner, *message)
        return message

    def __post_init__(self) -> None:
        super().__post_init__()
        self.team = Team(self.config)
        memory = training_bytes(self.config, self.policy.model.dtype.itemsize, self.team.size)
        self.check_room(
            *(int(size * self.engine.parameter_count) for size in (memory, SAVED_BYTES * self.config.networks))
        )
        self.team.announce(self.policy.base)
        self.learner = self.learner_class(self.algorithm, self.policy.model, self.rollout, self.config, self.team)
        self.learner.rollout.on_episode = self._count
        self.passes = forward_passes(self.config)

    def play(self, members: Sequence[Member | None], problems: list[Problem], seed: int) -> list[list[Episode]]:
        episodes, group = self.gather([problem for problem in problems for _ in members], seed), len(members)
        for index, episode in enumerate(episodes):
            episode.member = index % group
        return [episodes[member::group] for member in range(group)]

    def gather(self, problems: list[Problem], seed: int) -> list[Any]:
        """What the learners made of each problem, of which each took a share."""
        shares = self._everyone("play", problems, seed, self.policy.skill)
        self.rollout.computed_tokens += sum(tokens for _, tokens in shares)
        for played in (played for own, _ in shares[1:] for played in own):
            for episode in [played] if isinstance(played, Episode) else played:
                self._count(episode)
        return [played for own, _ in shares for played in own]

    def learn(self, generation: Generation) -> dict[str, Any]:
        return self.update(generation.episodes, generation.number)

    def update(self, played: list[Any], generation: int) -> dict[str, Any]:
        return self._everyone("update", played, derive_seed(self.config.seed, "minibatches", generation))[0]

    def save_state(self, folder: Path) -> None:
        self._everyone("save", folder.absolute())

    def load_state(self, folder: Path) -> None:
        self._everyone("load", folder.absolute())

    def _everyone(self, method: str, *arguments: Any) -> list[Any]:
        return _obey(self.learner, *self.team.announce((method, *arguments)))

    def _count(self, episode: Episode) -> None:
        self.rollout.on_episode(episode)  # moves the progress bar


class PPOTrainer(GRPOTrainer):
    algorithm = PPO


def _obey(learner: Learner, method: str, *arguments: Any) -> list[Any]:
    """Returns once every process has, with what each returned."""
    return learner.team.gather(getattr(learner, method)(*arguments))
