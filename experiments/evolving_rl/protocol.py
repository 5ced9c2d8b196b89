"""What is run at each scale, as arguments of `esopt train` over the presets."""

from dataclasses import dataclass, field
from typing import Any

import esopt
from experiments.rehearsal.sizes import SKILL_LEARNERS, shrunk
from experiments.settings import ON_A_CPU, Settings, as_arguments

ABLATIONS: dict[str, Settings] = {
    "solver_only": {"evolving.extractor_weight": 0},
    "extractor_only": {"evolving.solver_weight": 0},
    "unguarded": {"evolving.filter": False, "evolving.entropy_penalty": 0},
}
COMPARED = ("base", "grpo", "es", "evolving_rl")
METHODS = (*COMPARED, *ABLATIONS)


@dataclass(frozen=True)
class Study:
    """One task and model at one scale."""

    preset: str
    settings: Settings = field(default_factory=dict)
    methods: tuple[str, ...] = METHODS
    seeds: tuple[int, ...] = (0,)
    episodes: int | None = None  # of each test. None: each problem once
    own_tests: tuple[str, ...] = ("none", "nearest", "farthest", "to_base")  # of Evolving-RL
    other_tests: tuple[str, ...] = ("none", "nearest")
    candidates: dict[str, list[Settings]] = field(default_factory=dict)  # for tuning; ablations take Evolving-RL's


def _budget(generations: int, sources: int, skills: int, retrieved: int, population: int) -> Settings:
    """ES plays four times as many episodes as GRPO, for equal FLOPs."""
    rl: Settings = {"rl.generations": generations, "rl.batch": sources, "rl.group": skills}
    es: Settings = {"es.generations": generations, "es.batch": 4 * sources * skills * retrieved // population}
    return rl | es | {"evolving.retrieved": retrieved, "es.population": population}


_RATES: list[Settings] = [{"rl.learning_rate": rate} for rate in (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)]
_TOY = Study(
    "doors",
    {
        **ON_A_CPU,
        **_budget(20, 8, 4, 2, 16),
        "sampling.temperature": 1.0,  # greedy play would hide the starting model's slips, and leave nothing to learn
        "sampling.max_tokens": 2,
        "rl.micro_batch_tokens": 4096,
        "evolving.instructions": "Note the colour.",
        "eval.episodes": 1,
        "log.episodes": 0,
    },
    seeds=(0, 1, 2),
    episodes=512,
    candidates={
        "evolving_rl": _RATES[:4],
        "grpo": _RATES[1:],
        "es": [{"es.sigma": sigma, "es.alpha": alpha} for sigma in (0.01, 0.03) for alpha in (0.01, 0.03)],
    },
)
_DESK = {"toy": _TOY, "doors": Study("doors", ON_A_CPU | {"eval.episodes": 1}, COMPARED)}
_PAPER = {name: Study(name, seeds=(0, 1, 2, 3, 4)) for name in ("alfworld", "mind2web")}
SCALES = {"desk": _DESK, "paper": _PAPER, "rehearsal": shrunk(_PAPER, SKILL_LEARNERS)}


def arguments_of(study: Study, method: str, more: Settings) -> list[str]:
    """Training looks at validation problems, if any. GRPO plays as many episodes as Evolving-RL's solver does."""
    settings = {"preset": study.preset, "eval.split": "validation"} | study.settings | more | ABLATIONS.get(method, {})
    if method == "grpo":
        config: Any = esopt.configure(*arguments_of(study, "evolving_rl", more))
        settings["rl.batch"] = config.rl.batch * config.evolving.retrieved
    settings["method"] = method if method in ("es", "grpo") else "evolving_rl"
    return as_arguments(settings)
