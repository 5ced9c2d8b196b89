"""Ant colonies for vehicle routing. An instance is (distances, coordinates, demands, capacity); node 0 is the depot."""

from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.heuristics.problem import distances, edge_appeal
from experiments.heuristics.solvers import shortest_routes

SIGNATURE = "heuristics(distance_matrix, coordinates, demands, capacity)"
DESCRIPTION = (
    "A vehicle serves every customer from a depot, node 0, and carries at most `capacity` between visits to it. An "
    "ant colony looks for short routes, and follows each edge in proportion to its pheromone times its appeal. "
    "`distance_matrix` is an n x n array whose diagonal is 1, `coordinates` is n x 2, and `demands` has n entries, "
    "the depot's being 0. Return the appeal of every edge, as an n x n array of finite numbers."
)
TESTS = ("N=50", "N=100")
SETS = {
    "train": (10, 50),
    **{f"validation {n}": (64, n) for n in (20, 50, 100)},
    **{f"N={n}": (64, n) for n in (50, 100)},
}

Instance = tuple[np.ndarray, np.ndarray, np.ndarray, int]


def instances(name: str) -> list[Instance]:
    stream = np.random.RandomState(1234)
    for key, (count, n) in SETS.items():
        drawn = [(stream.rand(n, 2), stream.randint(1, 10, n)) for _ in range(count)]
        if key == name:
            nodes = [(np.vstack([(0.5, 0.5), points]), np.hstack([0.0, demands])) for points, demands in drawn]
            return [(distances(points, diagonal=1), points, demands, 50) for points, demands in nodes]
    raise KeyError(name)


def play(function: Callable[..., Any], instance: Instance) -> Any:
    from inspect import signature

    matrix, _, demands, capacity = instance
    return function(matrix, demands / capacity) if len(signature(function).parameters) == 2 else function(*instance)


def cost(instance: Instance, answer: np.ndarray, seed: int) -> float:
    matrix, _, demands, capacity = instance
    return shortest_routes(matrix, edge_appeal(answer + 1e-9, len(matrix)), demands, capacity, seed)
