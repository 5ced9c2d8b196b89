"""What a task tells Trace2Skill, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from esopt import EsoptError
from experiments.skills import store

if TYPE_CHECKING:
    from experiments.skills.traces import Trace

LEAD_IN = "Here is a skill drawn from earlier attempts. The task's own rules come before it.\n\n"


@dataclass(frozen=True)
class Domain:
    description: str  # completes "The agent's job is to ..."
    start: str = "# Skill\n\n## Rules"  # the skill before any edit
    successes: bool = True  # learn from a success on each problem, as well as from a failure
    max_lines: int = 80
    max_observation: int | None = None  # characters of one observation in a trace
    notes: Callable[["Trace"], Mapping[str, Any]] | None = None  # facts for the analyst, such as the gold answer

    def __post_init__(self) -> None:
        if not self.description.strip() or self.max_lines < 2:
            raise EsoptError("A skill needs a description of the agent's job, and room for 2 lines or more.")


@dataclass(frozen=True)
class Skill:
    text: str
    uncapped: str  # as it was before it was cut to length
    counts: dict[str, int] = field(default_factory=dict)  # of what each stage kept and lost

    @property
    def prompt(self) -> str:
        """The value for esopt's `skill` setting."""
        return LEAD_IN + self.text

    def save(self, path: Path | str) -> None:
        store.write(Path(path), asdict(self))

    @classmethod
    def load(cls, path: Path | str) -> "Skill":
        return cls(*store.read(Path(path), "text", "uncapped", "counts"))
