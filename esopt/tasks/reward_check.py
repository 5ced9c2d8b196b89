"""Tries reward functions on made-up replies, so that one which cannot work here is refused before the model loads."""

import math
import re
import traceback
from typing import Any

from esopt.errors import EsoptError
from esopt.tasks.rewards import CONVENTIONS, Attempt, Grading, RewardFunction, Rewards, as_number
from esopt.usercode.importing import describe

REPLIES = ("Hello.", "42", "Hello.", "<think>Six times seven.</think>\nThe answer is \\boxed{42}, I think.")
ATTEMPTS = [Attempt(r, r, [{"role": "assistant", "content": r}], list(r.encode())) for r in REPLIES]
TOLERANCE = 0.05  # a reward model in bfloat16 rounds differently in a batch


class RewardCheck:
    """An environment, so that it runs where the rewards do. It does all its work in `reset`."""

    def __init__(self, reward: str, weights: list[float] | None, gradings: list[Grading]) -> None:
        self.rewards, self.gradings = Rewards(reward, weights), gradings

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        for function in self.rewards.functions:
            for grading in self.gradings:
                _check_call(function, grading)
            if function.convention == "trl":
                _check_independence(function, self.gradings[0])
        return "", {}

    def step(self, reply: str) -> None:
        """Never called."""


def _check_call(function: RewardFunction, grading: Grading) -> None:
    """A made-up reply may well raise an exception, but not a wrong kind of argument or a missing column."""
    try:
        result = function(grading, ATTEMPTS[0])
    except EsoptError:
        raise
    except Exception as error:
        if _is_about_arguments(error):
            columns = ", ".join(grading.example.columns)
            raise EsoptError(
                f"task.reward: {function.name} fails on {grading.example.place}, whose columns are {columns}. "
                f"{CONVENTIONS}\n{describe(error)}"
            ) from error
        return
    as_number(result.get("score", result) if isinstance(result, dict) else result, function.name)


def _is_about_arguments(error: Exception) -> bool:
    """What no signature shows: a column read as `kwargs[...]`, or a call through a decorator without `wraps`."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if isinstance(error, KeyError):
        return bool(re.search(rf"kwargs\[.{re.escape(str(error)[1:-1])}.\]", line))
    return isinstance(error, TypeError) and "(*args" in line


def _check_independence(function: RewardFunction, grading: Grading) -> None:
    """Each completion is scored alone here, so a function that compares a batch's completions would go wrong."""

    def scores(*batches: list[Attempt]) -> list[float | None] | None:
        try:
            return [as_number(value, function.name) for batch in batches for value in function.on_batch(grading, batch)]
        except Exception:
            return None

    def both() -> tuple[list[float | None] | None, list[float | None] | None]:
        alone = scores(*([attempt] for attempt in ATTEMPTS))
        return alone, scores(ATTEMPTS if alone else ATTEMPTS * 12)  # 48 makes whole groups of any usual size

    alone, together = first = both()
    if together is None or (alone is not None and all(map(_is_close, alone, together))):
        return
    if both() == first:  # otherwise its rewards are merely random, as a judge's can be
        raise EsoptError(
            f"task.reward: {function.name} scores a completion differently in a batch than alone, and esopt gives it "
            "one at a time. Score each by itself: the update already compares the rewards of a generation."
        )


def _is_close(a: float | None, b: float | None) -> bool:
    return a == b if a is None or b is None else math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
