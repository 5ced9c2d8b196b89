"""Agentic ESOpt (arXiv 2608.17310), as ask and tell. In each generation:

    1. draw G members        theta + sigma_t * eps_i, with sigma_t falling along a cosine        `ask`
    2. score each            R_i = its mean reward on that generation's problems                 the caller
    3. shape the rewards     z_i = (R_i - mean R) / std R                                        `tell`
    4. step                  theta += alpha / G * sum_i z_i * eps_i                              the engine

A strategy holds no weights and knows no task. It deals in seeds, which `noise` turns into eps.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from esopt.config import MAX_REWARD, ESConfig, validate
from esopt.errors import EsoptError
from esopt.es.shaping import SHAPINGS, merge_near_ties
from esopt.es.update import Member, NoiseTable, Update
from esopt.seeds import derive_seed
from esopt.usercode.importing import load_named

TABLE_FRACTION = 32  # the shared table holds one number for this many parameters
MIN_TABLE_SIZE = 2**18  # at least one row of any weight matrix


class Strategy(Protocol):
    """Made as `Class(config, parameter_count, seed)`. A run resumes it by telling it the recorded rewards again."""

    def ask(self) -> Sequence[Member]:
        """The members of the next generation."""

    def tell(self, rewards: Sequence[float]) -> Update:
        """End the generation with one reward for each member, higher being better."""


class ES(Strategy):
    def __init__(self, config: ESConfig, parameter_count: int, seed: int = 0, completed: int = 0) -> None:
        validate(config, "es.")
        self.config, self.seed, self.completed = config, seed, completed
        self.table_size = max(parameter_count // TABLE_FRACTION, MIN_TABLE_SIZE)
        self.shaping = SHAPINGS.get(config.shaping) or load_named(config.shaping, "es.shaping")

    def ask(self) -> list[Member]:
        """They stay the same until `tell`."""
        config, generation = self.config, self.completed
        sigma = cosine_sigma(config, generation)
        shared = config.noise == "shared"
        table = NoiseTable(derive_seed(self.seed, "table", generation), self.table_size) if shared else None
        rank = config.rank if config.noise == "low_rank" else 0
        signs = (1, -1) if config.mirrored else (1,)
        return [
            Member(derive_seed(self.seed, "member", generation, index), sigma, table, sign, config.tensors, rank)
            for index in range(config.population // len(signs))
            for sign in signs
        ]

    def tell(self, rewards: Sequence[float]) -> Update:
        members = self.ask()
        rewards = merge_near_ties(_checked(rewards, len(members), "tell() needs {} finite rewards"))
        if len(set(rewards)) > 1 and members[0].sigma > 0:
            coefficients = _checked(self.shaping(rewards), len(members), "es.shaping must return {} finite numbers")
        else:  # the rewards say nothing about the noise
            coefficients = [0.0] * len(members)
        alpha = cosine_alpha(self.config, self.completed)
        self.completed += 1
        return Update.mean(members, coefficients, alpha, self.config.anchor or None)


def cosine_sigma(config: ESConfig, completed: int) -> float:
    return _cosine(config.sigma, config.sigma / 4 if config.sigma_end is None else config.sigma_end, config, completed)


def cosine_alpha(config: ESConfig, completed: int) -> float:
    return _cosine(config.alpha, config.alpha * (1 - config.alpha_decay), config, completed)


def _cosine(start: float, end: float, config: ESConfig, completed: int) -> float:
    """From `start` in the first generation to `end` in the last, where it stays."""
    progress = min(completed / (config.generations - 1), 1) if config.generations > 1 else 0
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _checked(values: Sequence[float], count: int, demand: str) -> list[float]:
    try:
        if len(values) == count and all(math.fabs(value) <= MAX_REWARD for value in values):
            return [float(value) for value in values]
    except TypeError:
        pass
    raise EsoptError(f"{demand.format(count)}, one for each member and within ±{MAX_REWARD:g}; got {values!r:.200}.")
