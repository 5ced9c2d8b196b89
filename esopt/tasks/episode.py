"""One member playing one problem: its turns, and how it ended."""

from array import array
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

import numpy as np

from esopt.es.shaping import merge_near_ties
from esopt.tasks.environments.protocol import Observation


class Problem(NamedTuple):
    split: str
    seed: int


class Ending(StrEnum):
    DONE = "done"  # by the environment's word
    TURN_BUDGET = "turn_budget"  # these two keep the reward earned so far
    TOKEN_BUDGET = "token_budget"
    CONTEXT = "context"  # the model's reply caused these three, and get the failure reward
    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    INFRASTRUCTURE = "machinery"  # no reward at all. The value is that of the stored column, failed_machinery.


FAILURES = (Ending.CONTEXT, Ending.EXCEPTION, Ending.TIMEOUT, Ending.INFRASTRUCTURE)


@dataclass
class Turn:
    """A prompt mostly begins with the one before, so only what is new in it is stored."""

    observation: Observation
    new_prompt_tokens: "array[int]"
    tokens: list[int] = field(default_factory=list)  # of the reply, as sampled
    reply: str = ""
    cut_off: bool = False
    reward: float = 0.0
    shared_length: int = 0  # of the start that this prompt has in common with that of `previous`
    previous: "Turn | None" = field(default=None, repr=False, compare=False)

    @property
    def prompt_length(self) -> int:
        return self.shared_length + len(self.new_prompt_tokens)

    @property
    def prompt(self) -> "array[int]":
        prompt, end = array("i", [0]) * self.prompt_length, self.prompt_length
        turn: Turn | None = self
        while turn and end:
            if (start := turn.shared_length) < end:
                prompt[start:end], end = array("i", turn.new_prompt_tokens[: end - start]), start
            turn = turn.previous
        return prompt


@dataclass(eq=False)
class Episode:
    member: int
    problem: Problem
    seed: int  # for sampling
    turns: list[Turn] = field(default_factory=list)
    reward: float = 0.0
    success: float | None = None
    ending: Ending = Ending.DONE
    error: str = ""
    skill: str = ""  # of this episode alone, after the rollout's
    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each number in `info`

    @property
    def generated_tokens(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    def begin_turn(self, observation: Observation, prompt: list[int]) -> None:
        previous, tokens = self.turns[-1] if self.turns else None, array("i", prompt)
        earlier = previous.prompt[: len(tokens)] if previous else tokens[:0]
        differences = np.flatnonzero(np.asarray(earlier) != np.asarray(tokens)[: len(earlier)])
        shared = int(differences[0]) if len(differences) else len(earlier)
        self.turns.append(Turn(observation, tokens[shared:], shared_length=shared, previous=previous))


def member_rewards(table: list[list[Episode]]) -> list[float]:
    """Each member's mean over its problems. Step rewards that cancel leave only rounding, which is no difference."""
    size = max(fmean(sum(abs(turn.reward) for turn in episode.turns) for episode in row) for row in table)
    return merge_near_ties([fmean(episode.reward for episode in row) for row in table], size)


def without_lost_problems(table: list[list[Episode]]) -> list[list[Episode]]:
    """A problem on which the infrastructure failed anyone is dropped for everyone: members must meet the same test."""
    lost = {index for row in table for index, episode in enumerate(row) if episode.ending is Ending.INFRASTRUCTURE}
    return [[episode for index, episode in enumerate(row) if index not in lost] for row in table]
