"""One process's part of a run. The leader calls these methods on all processes at once."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from esopt import EsoptError, Problem, Rollout, derive_seed

from ..engine import TransientEngine
from ..settings import GradientSettings
from .team import Team


class Learner:
    def __init__(
        self, algorithm: type[Any], model: Any, evaluation: Rollout, config: GradientSettings, team: Team
    ) -> None:
        """`evaluation` plays on `model`'s engine, and is moved to one that keeps no cache."""
        self.group, self.team, rl = config.rl.group, team, config.rl
        engine = evaluation.engine = TransientEngine(evaluation.engine, model, config.batch)
        sampling = replace(config.sampling, temperature=rl.temperature, top_p=rl.top_p, top_k=rl.top_k, min_p=rl.min_p)
        self.rollout = Rollout(engine, evaluation.task, evaluation.environments, sampling)
        self.algorithm = algorithm(model, engine.chat.tokenizer, config, team)

    def play(self, problems: list[Problem], seed: int, skill: str) -> tuple[list[Any], int]:
        """What came of each problem in this process's share, and the tokens computed."""
        rank, size = self.team.rank, self.team.size
        own = problems[len(problems) * rank // size : len(problems) * (rank + 1) // size]
        self.rollout.skill, self.rollout.computed_tokens = skill, 0
        return self.play_own(own, derive_seed(seed, rank)) if own else [], self.rollout.computed_tokens

    def play_own(self, problems: list[Problem], seed: int) -> list[Any]:
        """An episode on each. They are one member's, so that a group computes its common prompt once."""
        return self.rollout.play([None], problems, seed)[0]

    def update(self, played: list[Any], seed: int) -> dict[str, Any]:
        try:
            return self.algorithm.update(played, seed)
        except torch.OutOfMemoryError as error:
            raise EsoptError(
                "The update ran out of device memory. Resume with a lower rl.micro_batch_tokens, or more processes."
            ) from error

    def save(self, folder: Path) -> None:
        self.algorithm.save(folder)

    def load(self, folder: Path) -> None:
        self.algorithm.load(folder)
