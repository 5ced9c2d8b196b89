"""Evolution strategies as ask and tell (Agentic ESOpt, arXiv 2608.17310).

    member i      theta + sigma_t * eps_i
    update        theta += alpha / G * sum_i z_i * eps_i,      z = the z-scores of the G rewards

The optimiser holds no weights and knows no task. It deals in seeds, which `noise` turns into eps.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from esopt.config import ESConfig, validate
from esopt.errors import EsoptError
from esopt.seeds import derive_seed

TABLE_FRACTION = 32  # the shared table holds one number for this many parameters
MIN_TABLE_SIZE = 2**18  # at least one row of any weight matrix


@dataclass(frozen=True)
class Table:
    """Names the Gaussian numbers that the members of one generation share."""

    seed: int
    size: int


@dataclass(frozen=True)
class Member:
    """Names one perturbation of the weights. Without a table its noise is `independent`."""

    seed: int
    sigma: float
    table: Table | None = None


@dataclass(frozen=True)
class Update:
    """One step, in a form that is small enough to record and exact enough to replay."""

    members: Sequence[Member]
    rewards: Sequence[float]
    alpha: float

    @property
    def scores(self) -> list[float]:
        """Each member's share of the step. At sigma 0 rewards say nothing about the noise, so all are 0."""
        return z_scores(self.rewards) if self.members[0].sigma > 0 else [0.0] * len(self.members)


def z_scores(rewards: Sequence[float], epsilon: float = 1e-8) -> list[float]:
    # `statistics` works in exact fractions, so equal rewards give exact zeros. The 1e-8 is the paper's.
    mean, deviation = statistics.mean(rewards), statistics.pstdev(rewards)
    return [(reward - mean) / (deviation + epsilon) for reward in rewards]


def cosine_sigma(config: ESConfig, completed: int) -> float:
    """From `sigma` in the first generation to `sigma_end` in the last, where it stays."""
    end = config.sigma / 4 if config.sigma_end is None else config.sigma_end
    progress = min(completed / (config.generations - 1), 1) if config.generations > 1 else 0
    return end + (config.sigma - end) * (1 + math.cos(math.pi * progress)) / 2


class ES:
    """`ask` for members, score them by any means, `tell` the rewards, and give the update to an engine."""

    def __init__(self, config: ESConfig, parameter_count: int, seed: int = 0, completed: int = 0) -> None:
        validate(config, "es.")
        self.config = config
        self.seed = seed
        self.completed = completed
        self.table_size = max(parameter_count // TABLE_FRACTION, MIN_TABLE_SIZE)

    def ask(self) -> list[Member]:
        """The members of the next generation. They stay the same until `tell`."""
        sigma = cosine_sigma(self.config, self.completed)
        shared = self.config.noise == "shared"
        table = Table(derive_seed(self.seed, "table", self.completed), self.table_size) if shared else None
        return [
            Member(derive_seed(self.seed, "member", self.completed, index), sigma, table)
            for index in range(self.config.population)
        ]

    def tell(self, rewards: Sequence[float]) -> Update:
        """End the generation with one reward for each member, higher being better."""
        members = self.ask()
        if len(rewards) != len(members) or not all(reward is not None and math.isfinite(reward) for reward in rewards):
            raise EsoptError(f"tell() needs {len(members)} finite rewards, one for each member; got {list(rewards)}.")
        self.completed += 1
        return Update(members, [float(reward) for reward in rewards], self.config.alpha)
