"""The settings of each kind of task."""

from dataclasses import dataclass, field
from typing import Any

from esopt.config.fields import free, number, one_of, positive, text

MAX_REWARD = 1e100  # in size, so that no sum or square of rewards overflows


@dataclass
class TaskConfig:
    name: str = ""
    failure_reward: float | None = number(None, -MAX_REWARD, MAX_REWARD)  # None: 0, or a batch's lowest if negative


@dataclass
class CluesConfig(TaskConfig):
    name: str = "clues"
    horizon: int = number(3, 1, 10_000)  # clues an episode


@dataclass
class SudokuConfig(TaskConfig):
    name: str = "sudoku"
    horizon: int = number(5, 1, 81)  # blank cells
    size: int = one_of(9, 6, 4)
    puzzles: int = number(32, 1, 100_000)  # generated for each split
    train: str | None = free(text(None, "path"))  # JSONL files that replace the generated splits
    eval: str | None = free(text(None, "path"))
    validation: str | None = free(text(None, "path"))
    static_first: bool = False  # the puzzle before the feedback, so that more of the prompt is reused
    end_early: bool = False  # stop a game that can no longer be won


@dataclass
class UserCodeConfig(TaskConfig):
    """A task that runs the user's code, in worker processes."""

    processes: int | None = free(number(None, 1, 1024))  # None: one a core, from 8 to 16
    timeout: float = free(positive(60.0))  # seconds for one reset or step
    slow: bool = free(False)  # take steps as they finish: more overlap, but batches then depend on timing


@dataclass
class GymConfig(UserCodeConfig):
    name: str = "gym"
    env: str = text("", "code")  # module:Class or file.py:Class
    args: dict[str, Any] = field(default_factory=dict)
    eval_args: dict[str, Any] = free(field(default_factory=dict))
    horizon: int = number(100, 1)  # most turns an episode


@dataclass
class PromptsConfig(UserCodeConfig):
    name: str = "prompts"
    train: str | None = free(text(None, "path"))
    eval: str | None = free(text(None, "path"))
    validation: str | None = free(text(None, "path"))  # None: the rows that are held out
    held_out: float | None = number(None, 0, 0.5)  # share of the training rows; None: 0.1 without `validation`
    reward: str = text("", "code")  # module:function or file.py:function

    @property
    def held_out_share(self) -> float:
        return self.held_out if self.held_out is not None else 0.0 if self.validation else 0.1


@dataclass
class CustomConfig(UserCodeConfig):
    name: str = "custom"
    env: str = text("", "code")  # module:Class, a subclass of Task, which is given these settings
    args: dict[str, Any] = field(default_factory=dict)
    train: str | None = free(text(None, "path"))  # files, for a task that reads them
    eval: str | None = free(text(None, "path"))
    validation: str | None = free(text(None, "path"))


TASKS: dict[str, type[TaskConfig]] = {
    task.name: task for task in (CluesConfig, SudokuConfig, GymConfig, PromptsConfig, CustomConfig)
}
