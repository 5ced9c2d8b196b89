"""Single-turn data: a file of prompts and the user's reward function."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from esopt.config import PromptsConfig
from esopt.errors import EsoptError
from esopt.seeds import derive_seed
from esopt.tasks.base import UserCodeTask
from esopt.tasks.environments.protocol import Factory, Observation
from esopt.tasks.episode import Problem
from esopt.tasks.records import Splits, decoded_chat, is_missing, read_prompt, read_records, unique_keys
from esopt.text.messages import plain_messages
from esopt.usercode.importing import import_named

log = logging.getLogger(__name__)

MOST_HELD_OUT = 256


class Example(NamedTuple):
    place: str  # in its file
    row: dict[str, Any]  # for the reward function
    prompt: Observation  # for the model
    tools: list[Any] | None


class PromptsTask(UserCodeTask):
    code_key = "reward"

    def __init__(self, config: PromptsConfig) -> None:
        if not (config.train and config.eval and config.reward):
            raise EsoptError("task=prompts needs task.train=FILE task.eval=FILE task.reward=my_module:my_function.")
        if config.validation and config.held_out:
            # A run that held rows out may be given a validation file later. It must go on training on the same rows.
            log.info(f"Validation uses {config.validation}, so the rows of task.held_out are not used at all.")
        super().__init__(config)
        train, held_out = _hold_out(_read_examples(config.train), config.held_out_share)
        self._examples = Splits(train=train, eval=_read_examples(config.eval))
        if config.validation:
            self._examples["validation"] = _read_examples(config.validation)
        elif held_out:
            self._examples["validation"] = held_out
            log.info(f"{len(held_out)} rows of {config.train} are held out for validation, and {len(train)} train.")

    def seeds(self, split: str) -> range:
        return range(len(self._examples[split]))

    def data(self, split: str) -> Any:
        """The rows, with what the model is shown wherever that is not simply their `prompt`."""
        return [
            row if prompt == row["prompt"] and not tools else row | {"shown": [prompt, tools]}
            for _, row, prompt, tools in self._examples[split]
        ]

    def identity(self, item: Any) -> str:
        return _wording(read_prompt(item["prompt"]))

    def openings(self) -> Iterator[tuple[str, Observation, list[Any] | None]]:
        """Every row's place, prompt and tools, to check against the model's chat template."""
        return ((e.place, e.prompt, e.tools) for examples in self._examples.values() for e in examples)

    def factory(self, problem: Problem) -> Factory:
        return partial(PromptEnv, self._examples[problem.split][problem.seed], self.config.reward)


class PromptEnv:
    def __init__(self, example: Example, reward: str) -> None:
        self.example = example
        self.reward = import_named(reward, "task.reward")

    def reset(self, seed: int) -> tuple[Observation, dict[str, Any]]:
        return self.example.prompt, {"tools": self.example.tools} if self.example.tools else {}

    def step(self, reply: str) -> tuple[str, Any, bool, bool, dict[str, Any]]:
        reward = self.reward(reply, self.example.row)
        return "", reward, True, False, {"success": reward} if isinstance(reward, bool | np.bool_) else {}


def _hold_out(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Training and validation rows. The choice depends on the prompts alone: not on a run's seed, nor on the format."""
    groups: dict[str, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(_wording(example.prompt), []).append(index)
    if not share or len(groups) == 1:
        return examples, []
    wanted = min(max(round(share * len(examples)), 1), MOST_HELD_OUT)
    shuffled = [groups[wording] for wording in sorted(groups, key=lambda wording: derive_seed("held out", wording))]
    held: set[int] = set()
    for group in shuffled:
        if len(held) + len(group) <= wanted:
            held.update(group)
    if not held:  # every prompt is repeated more often than that
        held = set(min(shuffled, key=lambda group: len(group)))
    train = [example for index, example in enumerate(examples) if index not in held]
    return train, [examples[index] for index in sorted(held)][:MOST_HELD_OUT]


def _wording(prompt: Observation) -> str:
    """Equal for prompts that reach the model alike."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return json.dumps(plain_messages(chat), sort_keys=True)


def _read_examples(path: str) -> list[Example]:
    # Parquet gives every object the keys of all its column's objects, with null where it had none.
    filled = path.lower().endswith(".parquet")
    examples = []
    for place, row in read_records(path, "prompt").items():
        try:
            whole = decoded_chat(row["prompt"])
            prompt, tools = read_prompt(whole), _tools(_without_nulls(row.get("tools")) if filled else row.get("tools"))
            if filled and isinstance(row["prompt"], list) and isinstance(prompt, list):
                cleaned = [message | _without_nulls(message) for message in prompt]
                # Most nulls never reach a template. Those stay, since stored runs know their prompts by a hash.
                prompt = prompt if _wording(cleaned) == _wording(prompt) else cleaned
            json.dumps([prompt, tools], allow_nan=False)
        except EsoptError as error:
            raise EsoptError(f"{place}: {error}") from error
        except (TypeError, ValueError) as error:
            raise EsoptError(f"{place}: the prompt and the tools must be plain JSON data ({error}).") from error
        examples.append(Example(place, row | {"prompt": whole}, prompt, tools))
    return examples


def _tools(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.lstrip().startswith(("[", "null")):
        value = json.loads(value, object_pairs_hook=unique_keys)
    if is_missing(value):
        return None
    if not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise EsoptError(f"'tools' must be a list of tool schemas, not {value!r:.80}. Rename a column that is not.")
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
