"""The methods, and all that decides the course of one search. The defaults are the paper's."""

from dataclasses import dataclass, field
from typing import NamedTuple

from esopt import EsoptError, SamplingConfig

MUTATIONS = ("m1", "m2")
MOST_GENERATIONS = 25  # of EoH. A larger budget goes to its mutations.


@dataclass(frozen=True)
class Method:
    evolves: bool  # EoH, or else Sample
    perturbs: tuple[str, ...] = ()  # the operators whose candidates each come from a member
    updates: bool = True
    decays: bool = True
    temperature: float | None = None  # None: that of the settings


METHODS = {
    "sample": Method(evolves=False),
    "sample_es": Method(evolves=False, perturbs=("i1",)),
    "eoh": Method(evolves=True),
    "eoh_es": Method(evolves=True, perturbs=MUTATIONS),
    "eoh_noise_only": Method(evolves=True, perturbs=MUTATIONS, updates=False),
    "eoh_constant_sigma": Method(evolves=True, perturbs=MUTATIONS, decays=False),
    "eoh_cool": Method(evolves=True, temperature=0.6),
    "eoh_hot": Method(evolves=True, temperature=1.5),
}


class Step(NamedTuple):
    generation: int  # from 1. EoH's first population is generation 0, and comes on top of the budget.
    operator: str
    size: int


@dataclass(frozen=True)
class Settings:
    problem: str = "tsp"
    method: str = "eoh_es"
    budget: int = 1000  # replies, whether or not they hold a valid program
    seed: int = 0
    model: str = "meta-llama/Llama-3.1-8B-Instruct"
    population: int = 10  # of EoH. Sample's batches are twice as large.
    sigma: float = 1e-3
    alpha: float = 5e-4
    noise: str = "independent"
    sampling: SamplingConfig = field(default_factory=lambda: SamplingConfig(768, temperature=1.0, top_p=0.98, top_k=0))
    prefix: str = ""  # starts every reply; {} stands for the function's signature
    seconds: float | None = None  # of CPU time for a program on the training set. None: the problem's.

    def steps(self) -> list[Step]:
        """They depend on nothing that happens in a search, so methods that are compared get the same count."""
        size = self.population
        generations = min(self.budget // (4 * size), MOST_GENERATIONS)
        unit = 4 * size if generations < MOST_GENERATIONS else 2 * size * MOST_GENERATIONS
        if not generations or self.budget % unit:
            raise EsoptError(f"A budget of {self.budget} does not divide into batches. Give a multiple of {unit}.")
        if not METHODS[self.method].evolves:
            return [Step(generation + 1, "i1", 2 * size) for generation in range(self.budget // (2 * size))]
        counts = {"e1": size, "e2": size} | dict.fromkeys(MUTATIONS, self.budget // (2 * generations) - size)
        return [Step(0, "i1", size), *(Step(g + 1, *batch) for g in range(generations) for batch in counts.items())]
