"""Reward functions and tools, as users write them."""

import asyncio
import functools
import random

calls = []


def spy(prompts, completions, completion_ids, **kwargs):
    calls.append({"prompts": prompts, "completions": completions, "completion_ids": completion_ids} | kwargs)
    return [0.0] * len(completions)


def tokens_and_step(completion_ids, trainer_state, **kwargs):
    return [len(ids) + 1000 * trainer_state.global_step for ids in completion_ids]


def exact(reply, row):
    return reply == row["answer"]


async def halves(completions, log_metric, **kwargs):
    await asyncio.sleep(0)
    log_metric("judged", 1)
    return [0.5 for _ in completions]


def only_code(completions, kind, **kwargs):
    return [1.0 if own == "code" else None for own in kind]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = solution_str == ground_truth
    return {"score": extra_info["points"] * right, "acc": right, "source": len(data_source)}


def short_compute_score(solution_str, ground_truth, method="strict"):
    return float(solution_str == ground_truth)


def noisy(completions, **kwargs):
    return [random.random() for _ in completions]


def picky(reply, row):
    return int(reply)


MIXED = [exact, halves, functools.partial(only_code), halves]


def three(prompt, completion, answer): ...


def pair(completion, answer): ...


def needs_solution(completions, solution, **kwargs): ...


def reads_solution(completions, **kwargs):
    return kwargs["solution"]


def scalar(completions, **kwargs):
    return 1.0


def text(reply, row):
    return "good"


def ranks(completions, **kwargs):
    return [sorted(completions).index(completion) for completion in completions]


def in_eights(completions, **kwargs):
    return [completions[start + 7] and 1.0 for start in range(0, len(completions), 8) for _ in range(8)]


def scheduled(completions, trainer_state, **kwargs):
    return [trainer_state.global_step / trainer_state.max_steps]


def hidden(*args, **kwargs):
    return halves(*args, **kwargs, log_metric=print)


MODEL_NAMES = ["some/reward-model"]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str) -> str:
    """Repeat a text.

    Args:
        text: The text.
    """
    if text == "unplug":
        raise ConnectionError("The server is down.")
    return text


TOOLS = [add, echo]
