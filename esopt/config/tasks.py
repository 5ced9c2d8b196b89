"""The settings of each kind of task."""

import math
from dataclasses import dataclass, field
from typing import Any

from esopt.config.fields import checked, free, number, one_of, positive, text

MAX_REWARD = 1e100  # in size, so that no sum or square of rewards overflows
HELD_OUT_SHARE = 0.1


@dataclass
class TaskConfig:
    name: str = ""
    """The kind of task, which `task=NAME` chooses."""
    failure_reward: float | None = number(None, -MAX_REWARD, MAX_REWARD)
    """The reward of an episode that the model's reply made fail. The default is 0, or the batch's lowest reward if that
    is negative."""


@dataclass
class CluesConfig(TaskConfig):
    name: str = "clues"
    horizon: int = number(3, 1, 10_000)
    """The number of clues in an episode."""


@dataclass
class SudokuConfig(TaskConfig):
    name: str = "sudoku"
    horizon: int = number(5, 1, 81)
    """The number of blank cells in a puzzle."""
    size: int = one_of(9, 6, 4)
    """The width of the board: 9, 6 or 4."""
    puzzles: int = number(32, 1, 100_000)
    """The number of puzzles that are generated for each split."""
    train: str | None = free(text(None, "path"))
    """A file of training puzzles, which replace the generated ones."""
    eval: str | None = free(text(None, "path"))
    """A file of evaluation puzzles."""
    validation: str | None = free(text(None, "path"))
    """A file of validation puzzles."""
    static_first: bool = False
    """Whether the puzzle comes before the feedback, so that more of the prompt can be cached."""
    end_early: bool = False
    """Whether a game stops as soon as it can no longer be won."""


@dataclass
class UserCodeConfig(TaskConfig):
    """A task that runs the user's code, in worker processes."""

    processes: int | None = free(number(None, 1, 1024))
    """The number of processes that run your code. The default is one for each core, from 8 to 16."""
    timeout: float = free(positive(60.0))
    """The most seconds that one reset or step may take."""
    slow: bool = free(False)
    """Whether to take steps in the order that they finish. That suits slow environments, but makes batches depend on
    timing."""


@dataclass
class GymConfig(UserCodeConfig):
    name: str = "gym"
    env: str = text("", "code")
    """The environment's class, given as `module:Class` or `file.py:Class`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Arguments for that class, given as `task.args.NAME=value`."""
    eval_args: dict[str, Any] = free(field(default_factory=dict))
    """Arguments that replace those in evaluation episodes."""
    horizon: int = number(100, 1)
    """The most turns that an episode may have."""


@dataclass
class PromptsConfig(UserCodeConfig):
    name: str = "prompts"
    train: str | None = free(text(None, "file or folder"))
    """The training data: a file, a data set's folder, or its name on the Hugging Face hub."""
    eval: str | None = free(text(None, "file or folder"))
    """The evaluation data. The default is the training data set's `test` split, or else rows that are held out."""
    validation: str | None = free(text(None, "file or folder"))
    """The validation data. The default is the training data set's `validation` split, or else rows that are held
    out."""
    held_out: float | None = number(None, 0, 0.5)
    """The fraction of training rows that is held out for validation. The default is 0.1 without validation data."""
    reward: str = text("", "code")
    """A reward function or a list of them, given as `module:name` or `file.py:name`."""
    reward_weights: list[float] | None = checked(None, lambda weights: all(map(math.isfinite, weights)), "finite")
    """The weight of each reward function in their sum. The default is 1 for each."""
    data_config: str | None = free(text(None))
    """The configuration of a data set that has several. If you name two data sets, it applies to the first."""
    train_split: str | None = free(text(None))
    """The data set's split for training, which may be a slice such as `train[:1000]`."""
    eval_split: str | None = free(text(None))
    """The data set's split for evaluation."""
    validation_split: str | None = free(text(None))
    """The data set's split for validation."""
    prompt_column: str | None = free(text(None))
    """The column that holds the prompt. The default is `prompt`, or else `messages`."""

    @property
    def held_out_share(self) -> float:
        return self.held_out if self.held_out is not None else 0.0 if self.validation else HELD_OUT_SHARE


@dataclass
class ToolsConfig(PromptsConfig):
    name: str = "tools"
    tools: str = text("", "code")
    """A function that the model may call, or a list of them, given as `module:name` or `file.py:name`."""
    horizon: int = number(8, 1)
    """The most replies that the model may write in an episode."""


@dataclass
class CustomConfig(UserCodeConfig):
    name: str = "custom"
    env: str = text("", "code")
    """A subclass of `esopt.Task`, given as `module:Class`. It receives these settings."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further settings for that class, given as `task.args.NAME=value`."""
    train: str | None = free(text(None, "path"))
    """A file of training problems, for a task that reads one."""
    eval: str | None = free(text(None, "path"))
    """A file of evaluation problems."""
    validation: str | None = free(text(None, "path"))
    """A file of validation problems."""


TASKS: dict[str, type[TaskConfig]] = {
    task.name: task for task in (CluesConfig, SudokuConfig, GymConfig, PromptsConfig, ToolsConfig, CustomConfig)
}
