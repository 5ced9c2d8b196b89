"""Members and updates as plain data: small enough to record, and exact enough to replay. `noise` gives them values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from esopt.errors import EsoptError

Parameters = str | tuple[str, ...]  # "all", "matrices", or glob patterns over the checkpoint's tensor names


@dataclass(frozen=True)
class NoiseTable:
    """Names the Gaussian numbers that the members of one generation share."""

    seed: int
    size: int


@dataclass(frozen=True)
class Focus:
    """The input directions that focused noise reads. A matrix that has none gets no noise."""

    name: str  # a hash of the directions
    bases: Mapping[str, Any] = field(compare=False, repr=False)  # by matrix: a numpy array, [directions, columns]

    @classmethod
    def of(cls, bases: Mapping[str, Any]) -> "Focus":
        digest = sha256()
        for matrix, basis in sorted(bases.items()):
            digest.update(f"{matrix} {basis.shape}".encode() + basis.tobytes())
        return cls(digest.hexdigest()[:16], bases)


@dataclass(frozen=True)
class Member:
    """The weights theta + sigma * eps, where eps is `sign` times the noise that `seed` names."""

    seed: int
    sigma: float
    table: NoiseTable | None = None  # for `shared` noise
    sign: int = 1
    parameters: Parameters = "all"  # eps is 0 on all other tensors
    rank: int = 0  # for `low_rank` noise. With no rank and no table, the noise is `independent`.
    focus: Focus | None = None  # for `low_rank` noise
    dense_stacks: bool = False  # in a history of format 2, `low_rank` noise on a stack of matrices is independent

    def __post_init__(self) -> None:
        if not (0 <= self.sigma < math.inf and self.sign in (1, -1)):
            raise EsoptError(f"A member needs a sigma of at least 0 and a sign of 1 or -1. See mirrored(): {self}")
        if self.rank < 0 or (self.rank and self.table):
            raise EsoptError(f"A member may have a table or a rank above 0, and not both: {self}")
        if self.focus and not self.rank:
            raise EsoptError(f"Only low-rank noise can be focused, so this member needs a rank above 0: {self}")

    def mirrored(self) -> "Member":
        return replace(self, sign=-self.sign)

    @property
    def noise(self) -> str:
        return "shared" if self.table else "low_rank" if self.rank else "independent"

    @property
    def kind(self) -> tuple[float, NoiseTable | None, int, Focus | None, Parameters]:
        """Members of one kind can share a batch."""
        return self.sigma, self.table, self.rank, self.focus, self.parameters


class Term(NamedTuple):
    member: Member  # of this generation or of an earlier one
    coefficient: float


class NoiseSum(NamedTuple):
    """sum_i coefficients[i] * (the noise of seeds[i]), which an engine adds in one pass over the weights."""

    table: NoiseTable | None
    rank: int
    focus: Focus | None
    parameters: Parameters
    seeds: list[int]
    coefficients: list[float]
    dense_stacks: bool = False

    @property
    def terms(self) -> list[Term]:
        like = Member(0, 1.0, self.table, 1, self.parameters, self.rank, self.focus, self.dense_stacks)
        members = (replace(like, seed=seed) for seed in self.seeds)
        return [Term(*term) for term in zip(members, self.coefficients, strict=True)]


@dataclass(frozen=True)
class Update:
    """theta += anchor * (theta_0 - theta) + step_size * sum over the terms of coefficient * eps"""

    terms: Sequence[tuple[Member, float]]
    step_size: float = 1.0
    anchor: float | None = None  # None: the base weights theta_0 need not be kept

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", [Term(member, float(coefficient)) for member, coefficient in self.terms])
        object.__setattr__(self, "step_size", float(self.step_size))
        if not all(map(math.isfinite, (self.step_size, *(coefficient for _, coefficient in self.terms)))):
            raise EsoptError("The coefficients and the step size of an update must be finite numbers.")
        if not 0 <= (self.anchor or 0) <= 1:
            raise EsoptError(f"The anchor of an update must be from 0 to 1, not {self.anchor}.")

    @classmethod
    def mean(
        cls, members: Sequence[Member], coefficients: Iterable[float], alpha: float, anchor: float | None = None
    ) -> "Update":
        """alpha / G * sum_i coefficient_i * eps_i, over G members"""
        return cls(list(zip(members, coefficients, strict=True)), alpha / len(members), anchor)

    @property
    def sums(self) -> list[NoiseSum]:
        """The terms, with those of one seed added up. A mirrored pair thus costs as much as one member."""
        found: dict[Member, dict[int, float]] = {}
        for member, coefficient in self.terms:
            by_seed = found.setdefault(replace(member, seed=0, sigma=1.0, sign=1), {})
            by_seed[int(member.seed)] = by_seed.get(member.seed, 0.0) + member.sign * coefficient
        return [
            NoiseSum(m.table, m.rank, m.focus, m.parameters, list(by_seed), list(by_seed.values()), m.dense_stacks)
            for m, by_seed in found.items()
        ]
