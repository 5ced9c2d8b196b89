"""What is run at each scale, as arguments of `esopt train` over the presets."""

from dataclasses import dataclass, field
from pathlib import Path

from experiments.rehearsal.sizes import AGENTS, shrunk
from experiments.settings import Settings, as_arguments

SAMPLES = 4  # the 4 of Mean@4, Pass@4 and Max@4
COMPARED = ("base", "grpo", "es")
METHODS = (*COMPARED, "coevolution")
TESTS = {"arithmetic": ("arithmetic",), "math": ("dapo", "aime"), "docvqa": ("docvqa",)}


@dataclass(frozen=True)
class Distilling:
    base_samples: int = 16  # episodes on each training problem, for the skill of the untrained model
    problems: int | None = None  # whose traces are analysed. None: all
    candidates: int = 3  # skills, each from a seed of its own. Validation picks one.
    max_tokens: int = 4096  # of a reply, when the agent is its own analyst
    retries: int = 4


@dataclass(frozen=True)
class Study:
    """One task at one scale."""

    settings: Settings = field(default_factory=dict)
    problems: int | None = None  # of each test, and of validation. None: all
    distilling: Distilling = field(default_factory=Distilling)
    other_base: str = ""  # a model that is only scored


# With one validation episode, since the scores come from the test cells.
_SMALL: Settings = {"task.processes": 1, "task.slow": False, "eval.every": 0, "eval.episodes": 1, "rl.keep": "last"}
_BRIEF = Distilling(base_samples=2, problems=4, candidates=1, max_tokens=128, retries=0)
_PAPER = dict.fromkeys(("math", "docvqa"), Study(other_base="Qwen/Qwen3.5-27B"))
SCALES = {"desk": {"arithmetic": Study(_SMALL, 24, _BRIEF)}, "paper": _PAPER, "rehearsal": shrunk(_PAPER, AGENTS)}


def arguments_of(task: str, study: Study, method: str, files: dict[str, Path], more: Settings) -> list[str]:
    """Training looks at validation problems only, and keeps its episodes for Trace2Skill."""
    settings: Settings = {"preset": task, "method": "grpo" if method == "grpo" else "es"}
    if files:
        names = {"train": "train", "validation": "validation", "eval": TESTS[task][0]}
        settings |= {f"task.{split}": files[name] for split, name in names.items()}
    settings |= {"eval.split": "validation", "log.episodes": -1} | study.settings | more
    return as_arguments(settings)
