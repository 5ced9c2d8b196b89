"""The user's own environment class."""

from functools import partial
from typing import Any

from esopt.config import GymConfig
from esopt.errors import EsoptError
from esopt.tasks.base import UserCodeTask
from esopt.tasks.environments.protocol import Factory
from esopt.tasks.episode import Problem
from esopt.usercode.importing import import_named


class GymTask(UserCodeTask):
    code_key = "env"

    def __init__(self, config: GymConfig) -> None:
        if not config.env:
            raise EsoptError("task=gym needs task.env=my_module:MyEnv.")
        super().__init__(config)
        self.max_turns = config.horizon

    def factory(self, problem: Problem) -> Factory:
        # Validation picks the best generation, so it must not see the problems that `eval_args` may select.
        arguments = self.config.args | (self.config.eval_args if problem.split == "eval" else {})
        return partial(_construct, self.config.env, arguments)


def _construct(name: str, arguments: dict[str, Any]) -> Any:
    return import_named(name, "task.env")(**arguments)
