"""Weights and skill, updated in turn from the same episodes."""

from dataclasses import dataclass, field
from pathlib import Path

import esopt
from experiments.skills.distillation import distil
from experiments.skills.models import LocalModel, Model
from experiments.skills.skill import LEAD_IN, Domain
from experiments.skills.traces import select, traces_of


@dataclass
class CoEvolution:
    """A hook for `esopt.train`. It keeps no state: the history has the skill, and the cache the analyst's replies."""

    domain: Domain
    folder: Path | str  # for each generation's skill, and the cache of the default analyst
    analyst: Model | None = None  # None: the agent's own weights, as they are in that generation
    every: int = 1  # generations
    retries: int = 4
    sampling: esopt.SamplingConfig = field(default_factory=lambda: esopt.SamplingConfig(max_tokens=2048))

    def __call__(self, generation: "esopt.Generation") -> str | None:
        if generation.number % self.every:
            return None
        traces = select(traces_of(generation.episodes, generation.number), self.domain)
        analyst = self.analyst or LocalModel(generation.engine, Path(self.folder, "cache"), self.sampling)
        current = generation.skill.removeprefix(LEAD_IN) or None
        skill = distil(traces, self.domain, analyst, retries=self.retries, start=current)
        skill.save(Path(self.folder, f"{generation.number:04}.json"))
        return skill.prompt if skill.counts["edits"] else None
