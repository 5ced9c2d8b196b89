"""Bin packing, which counts among the ant colonies though it has no pheromone. An instance is (sizes, capacity)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.heuristics.problem import shaped
from experiments.heuristics.solvers import fewest_bins

SIGNATURE = "heuristics(demand, capacity)"
DESCRIPTION = (
    "Items are packed into bins of size `capacity`, of which few should be used. `demand` is an array of the n item "
    "sizes. A bin opens with a random item, then keeps taking the fitting item that appeals most to those in it. "
    "Return an n x n array of finite numbers, whose entry [i, j] is the appeal of adding item j to item i's bin."
)
TESTS = ("N=500", "N=1000")
CAPACITY = 150

Instance = tuple[np.ndarray, int]


def instances(name: str) -> list[Instance]:
    training, testing = np.random.RandomState(5), np.random.RandomState(4)
    sets = {"train": training.randint(20, 101, (5, 500))}
    sets |= {f"N={n}": testing.randint(20, 101, (64, n)) for n in (500, 1000)}
    return [(sizes, CAPACITY) for sizes in sets[name]]


def play(function: Callable[..., Any], instance: Instance) -> Any:
    return function(*instance)


def cost(instance: Instance, answer: np.ndarray, seed: int) -> float:
    sizes, capacity = instance
    if not 0 < (highest := shaped(answer, len(sizes), len(sizes)).max()) < np.inf:
        raise ValueError(f"the result's highest entry must be positive and finite, not {highest}")
    appeal = answer.clip(1e-6, 1e6)
    return fewest_bins(sizes, np.maximum(appeal / appeal.max(), 1e-6), capacity, seed)
