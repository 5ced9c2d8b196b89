"""Calls the user's reward functions, each in its own convention: esopt's, TRL's or verl's."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from esopt.errors import EsoptError
from esopt.tasks.examples import Example
from esopt.text.messages import Message
from esopt.usercode.awaiting import awaited
from esopt.usercode.importing import import_named

CONVENTIONS = (
    "A reward function takes (reply, row), or TRL's (completions, **kwargs), "
    "or verl's (data_source, solution_str, ground_truth, extra_info)."
)
# A second parameter with such a name expects one value, and would silently be given the whole row.
NOT_A_ROW = {"answer", "completion", "gold", "ground_truth", "label", "reference", "response", "solution", "target"}


class Attempt(NamedTuple):
    """All that the model did in an episode."""

    reply: str  # the last one, as written
    plain_reply: str  # without special tokens
    messages: list[Message]  # that followed the prompt
    tokens: list[int]


class _NoSuchState(EsoptError, AttributeError):
    pass


@dataclass
class TrainerState:
    """The part of transformers' `TrainerState` that a task knows."""

    global_step: int

    def __getattr__(self, name: str) -> Any:
        raise _NoSuchState(f"A reward function reads trainer_state.{name}, but esopt gives only global_step.")


@dataclass
class Grading:
    """What the reward functions of one episode are given, and the numbers that they log."""

    example: Example
    global_step: int = 0
    with_tools: bool = False
    logged: dict[str, Any] = field(default_factory=dict)

    def row(self, attempt: Attempt) -> dict[str, Any]:
        reference = self.example.reference
        added: dict[str, Any] = {} if reference is None else {"reference": reference}
        return added | ({"transcript": attempt.messages} if self.with_tools else {}) | self.example.row

    def trl_arguments(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        example = self.example
        row = {"reference": example.reference} if isinstance(example.row["prompt"], list) else {}
        row |= {column: example.row.get(column) for column in example.columns if column != "prompt"}
        is_chat = isinstance(example.prompt, list)
        return {column: [value] * len(attempts) for column, value in row.items()} | {
            "prompts": [example.prompt] * len(attempts),
            "completions": [attempt.messages if is_chat else attempt.plain_reply for attempt in attempts],
            "completion_ids": [attempt.tokens for attempt in attempts],
            "trainer_state": TrainerState(self.global_step),
            "log_metric": self.logged.__setitem__,
            "log_extra": lambda column, values: None,  # for TRL's table of completions
        }

    def verl_arguments(self, attempt: Attempt) -> dict[str, Any]:
        row = self.example.row
        truths = (_cell(row.get("reward_model")).get("ground_truth"), row.get("ground_truth"), self.example.reference)
        arguments = {"data_source": row.get("data_source"), "solution_str": attempt.plain_reply}
        arguments |= {"extra_info": _cell(row.get("extra_info"))}
        return arguments | next(({"ground_truth": truth} for truth in truths if truth is not None), {})


class RewardFunction:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function = name, function
        if hasattr(function, "state_dict"):
            raise EsoptError(f"task.reward: {name} is a model. Write a function that calls it. {CONVENTIONS}")
        self._signature = inspect.signature(function)
        self.convention = self._find_convention()

    def __call__(self, grading: Grading, attempt: Attempt) -> Any:
        if self.convention == "trl":
            return self.on_batch(grading, [attempt])[0]
        if self.convention == "verl":
            return self._call_with(grading.verl_arguments(attempt), grading.example)
        return awaited(self._function(str(attempt.reply), grading.row(attempt)))

    def on_batch(self, grading: Grading, attempts: Sequence[Attempt]) -> list[Any]:
        values = self._call_with(grading.trl_arguments(attempts), grading.example)
        with suppress(TypeError):
            if len(listed := list(values)) == len(attempts) and not isinstance(values, str | Mapping):
                return listed
        raise EsoptError(
            f"task.reward: {self.name} must return a list with one reward for each completion. "
            f"For {len(attempts)}, it returned {values!r:.200}."
        )

    def _find_convention(self) -> str:
        parameters = self._signature.parameters
        names, kinds = list(parameters), [parameter.kind for parameter in parameters.values()]
        if names[1:2] != ["row"]:
            if {"completions", "completion_ids", "prompts"} & set(names) or kinds == [inspect.Parameter.VAR_KEYWORD]:
                return "trl"
            if "solution_str" in names:
                return "verl"
        with suppress(TypeError):
            self._signature.bind("reply", "row")
            if not NOT_A_ROW & set(names[1:2]):
                return "esopt"
        raise EsoptError(f"task.reward: {self.name}{self._signature} fits no convention. {CONVENTIONS}")

    def _call_with(self, offered: dict[str, Any], example: Example) -> Any:
        parameters = self._signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_all or name in parameters}
        try:
            self._signature.bind(**arguments)
        except TypeError as error:
            raise EsoptError(
                f"task.reward: {self.name} cannot be called for {example.place}: {error}. "
                f"The columns are {', '.join(example.columns)}."
            ) from error
        return awaited(self._function(**arguments))


class Rewards:
    """The weighted sum of the functions that `task.reward` names."""

    def __init__(self, name: str, weights: Sequence[float] | None) -> None:
        self.functions = _reward_functions(name)
        self._weights = [1.0] * len(self.functions) if weights is None else weights
        if len(self._weights) != len(self.functions):
            raise EsoptError(
                f"task.reward_weights has {len(self._weights)} weights, but {name} has {len(self.functions)} functions."
            )

    def __call__(self, grading: Grading, attempt: Attempt) -> tuple[float | None, dict[str, Any]]:
        """The reward, which is None if no function applies, and the step's `info`."""
        terms, verdicts, info = [], [], {}
        for function, weight in zip(self.functions, self._weights, strict=True):
            result = function(grading, attempt)
            details = dict(result) if isinstance(result, Mapping) and "score" in result else {"score": result}
            score = details.pop("score")
            if (value := as_number(score, function.name)) is not None:
                terms.append(weight * value)
                info[f"reward/{function.name}"] = value
            if (verdict := details.get("acc", score if isinstance(score, bool | np.bool_) else None)) is not None:
                verdicts.append(verdict)
            info |= {f"reward/{function.name}/{key}": detail for key, detail in details.items()}
        info |= {f"reward/{name}": value for name, value in grading.logged.items() if f"reward/{name}" not in info}
        return sum(terms) if terms else None, info | ({"success": min(verdicts)} if verdicts else {})


def as_number(score: Any, name: str) -> float | None:
    """None and NaN both say that the function does not apply."""
    try:
        return None if score is None or math.isnan(score) else float(score)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError) as error:
        raise EsoptError(f"task.reward: {name} gave {score!r:.200}, which is no number. {CONVENTIONS}") from error


@cache  # an environment process serves one run
def _reward_functions(name: str) -> list[RewardFunction]:
    found = import_named(name, "task.reward")
    if callable(found):
        return [RewardFunction(name.rpartition(":")[2], found)]
    inner = [getattr(function, "func", function) for function in found]  # of a partial
    names = [getattr(function, "__name__", type(function).__name__).strip("<_>") for function in inner]
    return [
        RewardFunction(own if names.count(own) == 1 else f"{own}_{number}", function)
        for number, (own, function) in enumerate(zip(names, found, strict=True), 1)
    ]


def _cell(value: Any) -> dict[str, Any]:
    """A column of dicts, which a table holds as JSON text."""
    with suppress(TypeError, ValueError):
        value = json.loads(value)
    return value if isinstance(value, dict) else {}
