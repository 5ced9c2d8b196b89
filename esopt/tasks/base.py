"""What every task has: problems by split, and a way to run their environments."""

import os
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from esopt.config import UserCodeConfig
from esopt.seeds import derive_seed
from esopt.tasks.environments.hosts import InlineHost, ProcessHost
from esopt.tasks.environments.protocol import Factory, Observation
from esopt.tasks.environments.sessions import Environments
from esopt.tasks.episode import Episode, Problem
from esopt.text.replies import ReplyFormat

# The seeds of a task that makes problems without end. The splits never overlap, and all fit 32-bit generators.
ENDLESS = {"eval": range(10**6), "validation": range(10**6, 2 * 10**6), "train": range(2 * 10**6, 2**31)}
ENDLESS_EVAL_EPISODES = 256


class Task(ABC):
    max_turns: int | None = None
    slow = False
    tool_schemas: list[Any] | None = None  # of a task that runs the model's tool calls
    reply_format = ReplyFormat()  # the model's own replaces it, once its tokenizer is loaded

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def factory(self, problem: Problem) -> Factory:
        """Makes the problem's environment, which is then reset with the problem's seed."""

    def seeds(self, split: str) -> range:
        return ENDLESS[split]

    def data(self, split: str) -> Any:
        """The problems of a finite split, as JSON data. A run refuses to resume on other training data."""
        return None

    def identity(self, item: Any) -> str:
        """Equal for two items of `data` that pose the same problem."""
        return str(item)

    def openings(self) -> Iterable[tuple[str, Observation, list[Any] | None]]:
        """The place, prompt and tools of each row in a task's files, to be checked against the chat template."""
        return ()

    def check_rewards(self, environments: Environments) -> None:  # noqa: B027
        """Raise an `EsoptError` for a reward function that cannot work. It is called before the model loads."""

    def code(self) -> list[Any]:
        """The classes, functions and `module:name`s that make its problems and rewards."""
        return [type(self)]

    def environments(self) -> Environments:
        return Environments([InlineHost()])

    def training_problems(self, seed: int, completed: int, count: int) -> list[Problem]:
        """A generation's problems: the next seeds of an endless task, or the next of a finite set's shuffled passes."""
        seeds = self.seeds("train")
        if seeds == ENDLESS["train"]:
            start = (derive_seed(seed, "problems") % (len(seeds) // count) + completed) * count
            return [Problem("train", seeds[(start + index) % len(seeds)]) for index in range(count)]
        first_pass, skipped = divmod(completed * count, len(seeds))
        order: list[int] = []
        while len(order) < skipped + count:
            shuffler = random.Random(derive_seed(seed, "pass", first_pass + len(order) // len(seeds)))
            order += shuffler.sample(seeds, len(seeds))
        return [Problem("train", seed) for seed in order[skipped : skipped + count]]

    def review(self, episodes: list[list[Episode]]) -> dict[str, Any]:
        """Columns of train.csv, from a generation's episodes by member and problem."""
        return {}

    def recall(self, row: Mapping[str, Any]) -> None:  # noqa: B027
        """Gets the latest row of train.csv before each generation: a curriculum that lives there can resume."""

    def held_out_problems(self, split: str, count: int | None) -> list[Problem]:
        """The same for every run. Asking for more than there are goes round again."""
        seeds = self.seeds(split)
        count = count or (ENDLESS_EVAL_EPISODES if seeds == ENDLESS[split] else len(seeds))
        return [Problem(split, seeds[index % len(seeds)]) for index in range(count)]


class UserCodeTask(Task):
    """Runs the code that the setting `task.<code_key>` names, in worker processes."""

    code_key: str

    def __init__(self, config: UserCodeConfig) -> None:
        super().__init__(config)
        self.slow = config.slow

    def code(self) -> list[Any]:
        return [type(self), getattr(self.config, self.code_key)]

    def environments(self) -> Environments:
        config = self.config
        processes = config.processes or min(max(os.cpu_count() or 1, 8), 16)
        code = getattr(config, self.code_key)
        return Environments([ProcessHost(code, f"task.{self.code_key}", config.timeout) for _ in range(processes)])
