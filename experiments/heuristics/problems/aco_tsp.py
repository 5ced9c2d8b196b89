"""Ant colonies for the travelling salesman. An instance is its distance matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.heuristics.problem import distances, draw_points, edge_appeal
from experiments.heuristics.solvers import shortest_tour

SIGNATURE = "heuristics(distance_matrix)"
DESCRIPTION = (
    "An ant colony looks for a short tour through all nodes, and follows each edge in proportion to its pheromone "
    "times its appeal. `distance_matrix` is an n x n array whose diagonal is 1. Return the appeal of every edge, as "
    "an n x n array of finite numbers."
)
TESTS = ("N=50", "N=100")
SETS = {
    "train": (5, 50),
    **{f"validation {n}": (64, n) for n in (20, 50, 100)},
    **{f"N={n}": (64, n) for n in (50, 100)},
}


def instances(name: str) -> list[np.ndarray]:
    return [distances(points, diagonal=1) for points in draw_points(1234, SETS, name)]


def play(function: Callable[..., Any], matrix: np.ndarray) -> Any:
    return function(matrix)


def cost(matrix: np.ndarray, answer: np.ndarray, seed: int) -> float:
    return shortest_tour(matrix, edge_appeal(answer, len(matrix)), seed)
