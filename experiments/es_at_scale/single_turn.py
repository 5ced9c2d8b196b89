"""What the two tasks share: a few fixed problems in each split, one prompt and one graded reply."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import esopt

Messages = list[dict[str, Any]]


class SingleTurnTask(esopt.Task):
    defaults: ClassVar[dict[str, Any]] = {}  # of task.args
    problems: Mapping[str, Sequence[Any]]  # by split

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        for key, value in config.args.items():
            if key not in self.defaults or type(value) is not type(self.defaults[key]):
                raise esopt.EsoptError(f"task.args.{key} cannot be {value!r}. The defaults are {self.defaults}.")
        if config.train or config.eval or config.validation:
            raise esopt.EsoptError(f"{type(self).__name__} makes its own problems, and reads no files.")
        self.args = self.defaults | config.args

    @abstractmethod
    def prompt(self, problem: Any) -> Messages: ...

    @abstractmethod
    def grade(self, problem: Any, reply: str) -> tuple[float, bool]:
        """Reward and success, of the reply alone: a prompt's own tags and length must earn nothing."""

    def seeds(self, split: str) -> range:
        return range(len(self.problems[split]))

    def data(self, split: str) -> list[Messages]:
        return [self.prompt(problem) for problem in self.problems[split]]

    def factory(self, problem: esopt.Problem) -> Callable[[], Any]:
        posed = self.problems[problem.split][problem.seed]
        return partial(_Environment, self.prompt(posed), partial(self.grade, posed))


@dataclass
class _Environment:
    prompt: Messages
    grade: Callable[[str], tuple[float, bool]]

    def reset(self, seed: int) -> tuple[Messages, dict[str, Any]]:
        return self.prompt, {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        reward, success = self.grade(reply)
        return "", reward, True, False, {"success": success}
