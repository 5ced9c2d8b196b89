"""Single-turn data: a file of prompts and the user's reward function."""

from functools import partial
from typing import Any

import numpy as np

from esopt.config import PromptsConfig
from esopt.environments.protocol import Factory, Observation, import_named
from esopt.errors import EsoptError
from esopt.tasks.base import Problem, UserCodeTask
from esopt.tasks.records import read_records


class PromptsTask(UserCodeTask):
    code_key = "reward"

    def __init__(self, config: PromptsConfig) -> None:
        if not (config.train and config.eval and config.reward):
            raise EsoptError("task=prompts needs task.train=FILE task.eval=FILE task.reward=my_module:my_function.")
        super().__init__(config)
        self._rows = {"train": _read_prompts(config.train), "eval": _read_prompts(config.eval)}
        self._rows["validation"] = _read_prompts(config.validation) if config.validation else self._rows["train"]

    def seeds(self, split: str) -> range:
        return range(len(self._rows[split]))

    def data(self, split: str) -> Any:
        return self._rows[split]

    def identity(self, item: Any) -> str:
        return str(item["prompt"])

    def factory(self, problem: Problem) -> Factory:
        return partial(PromptEnv, self._rows[problem.split][problem.seed], self.config.reward)


class PromptEnv:
    def __init__(self, row: dict[str, Any], reward: str) -> None:
        self.row = row
        self.reward = import_named(reward, "task.reward")

    def reset(self, seed: int) -> tuple[Observation, dict[str, Any]]:
        return self.row["prompt"], {}

    def step(self, reply: str) -> tuple[str, Any, bool, bool, dict[str, Any]]:
        reward = self.reward(reply, self.row)
        return "", reward, True, False, {"success": reward} if isinstance(reward, bool | np.bool_) else {}


def _read_prompts(path: str) -> list[dict[str, Any]]:
    records = read_records(path, "prompt")
    for place, row in records.items():
        if not isinstance(row["prompt"], str | list):
            raise EsoptError(f"{place}: the prompt must be text or a list of chat messages, not {row['prompt']!r:.80}.")
    return list(records.values())
