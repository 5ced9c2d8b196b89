"""The knapsack, one item at a time. An instance is (capacity, weights, values)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.heuristics.problem import draw_points

SIGNATURE = "select_next_item(remaining_capacity, weights, values)"
DESCRIPTION = (
    "A knapsack is filled one item at a time until nothing fits, and its total value should be high. `weights` and "
    "`values` are arrays over the items not yet taken, including those heavier than `remaining_capacity`. Return the "
    "index of the item to take next, which must fit."
)
TESTS = ("N=50", "N=100")
SETS = {
    "train": (64, 100),
    **{f"validation {n}": (64, n) for n in (50, 100, 200)},
    **{f"N={n}": (1000, n) for n in (50, 100)},
}
SLACK = 1e-12

Instance = tuple[float, np.ndarray, np.ndarray]


def instances(name: str) -> list[Instance]:
    columns = draw_points(3333, SETS, name).transpose(0, 2, 1).copy()
    return [(12.5 if len(weights) == 50 else 25.0, weights, values) for weights, values in columns]


def play(function: Callable[..., Any], instance: Instance) -> list[int]:
    """The picks, each an index among the items then left, up to the first illegal one."""
    from operator import index

    room, weights, values = instance
    left, picks = weights.tolist(), []
    while left and min(left) <= room + 1e-12:
        count = len(left)
        pick = index(function(room, weights[:count].copy(), values[:count].copy()))
        picks.append(pick)
        if not 0 <= pick < count:
            break
        room -= left.pop(pick)
        weights[pick:-1], values[pick:-1] = weights[pick + 1 :], values[pick + 1 :]
    return picks


def cost(instance: Instance, answer: np.ndarray, seed: int) -> float:
    room, weights, values = instance
    left, total = list(zip(weights.tolist(), values.tolist(), strict=True)), 0.0
    for pick in answer.ravel().tolist():
        if not (0 <= pick < len(left) and pick.is_integer()):
            raise ValueError(f"{pick:g} is not the index of one of the {len(left)} items left")
        weight, value = left.pop(int(pick))
        if weight > room + SLACK:
            raise ValueError(f"item {pick:g} weighs {weight:.3g}, and there is room for {room:.3g}")
        room, total = room - weight, total + value
    if any(weight <= room + SLACK for weight, _ in left):
        raise ValueError("the packing ends while an item still fits")
    return -total
