"""What is run at each scale, as arguments of `esopt train` over the presets."""

from dataclasses import dataclass, field

from experiments.rehearsal.sizes import WEB, shrunk
from experiments.settings import ON_A_CPU, VALIDATION, Settings
from experiments.skills import Domain

DOMAIN = Domain("carry out tasks on websites, with one browser action a round", max_observation=12_000)


@dataclass(frozen=True)
class Skilling:
    """Trace2Skill. The base model's skill grows step by step; that of ES is distilled once, from its episodes."""

    steps: int = 70
    batch: int = 8  # training tasks a step
    rollouts: int = 8  # of each
    every: int = 10  # steps from one candidate for validation to the next
    seeds: int = 3  # the whole is done so many times, and validation picks one skill
    es_traces: int | None = None  # the latest so many. None: all
    max_tokens: int = 4096  # of a reply, when the agent is its own analyst
    retries: int = 4


@dataclass(frozen=True)
class Study:
    """One preset at one scale."""

    settings: Settings = field(default_factory=dict)
    problems: int | None = None  # of the test, and of validation. None: all
    passes: int = 3  # over the test
    seeds: tuple[int, ...] = (0,)
    skilling: Skilling = field(default_factory=Skilling)


_SMALL: Settings = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    **ON_A_CPU,
    "task.processes": 1,
    "eval.every": 0,
    "eval.episodes": 1,  # the four rows are scored apart from training
    **VALIDATION,
}
_BRIEF = Skilling(steps=1, batch=2, rollouts=1, every=1, seeds=1, es_traces=2, max_tokens=48, retries=0)
_PAPER = {"webarena": Study()}
SCALES = {
    "desk": {"miniwob_easy": Study(_SMALL, 24, 1, (0, 1), _BRIEF)},
    "paper": _PAPER,
    "rehearsal": shrunk(_PAPER, WEB),
}
