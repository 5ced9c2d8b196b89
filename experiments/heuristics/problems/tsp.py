"""The travelling salesman, one node at a time. An instance is its distance matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.heuristics.problem import distances, draw_points, shaped

SIGNATURE = "select_next_node(current_node, destination_node, unvisited_nodes, distance_matrix)"
DESCRIPTION = (
    "A tour visits every node once and returns to its start. It is built one node at a time, and should be short. "
    "`current_node` and `destination_node` are node ids, `unvisited_nodes` is an array of ids, nearest first, and "
    "`distance_matrix[i, j]` is the distance between two nodes. Return the id of the unvisited node to go to next."
)
SECONDS = 20
TESTS = ("N=20", "N=50")
SETS = {
    "train": (64, 50),
    **{f"validation {n}": (64, n) for n in (20, 50, 100, 200)},
    **{f"N={n}": (1000, n) for n in (20, 50)},
}


def instances(name: str) -> list[np.ndarray]:
    return [distances(points, diagonal=0) for points in draw_points(1234, SETS, name)]


def play(function: Callable[..., Any], matrix: np.ndarray) -> list[int]:
    """The nodes after node 0, up to the first illegal one."""
    from operator import index

    n, nearest = len(matrix), matrix.argsort(kind="stable")
    node, tour, unvisited = 0, [], np.arange(n) > 0
    for _ in range(n - 2):
        row = nearest[node]
        node = index(function(node, 0, row[unvisited[row]], matrix.copy()))
        tour.append(node)
        if not (0 < node < n and unvisited[node]):
            return tour
        unvisited[node] = False
    return [*tour, int(unvisited.argmax())]


def cost(matrix: np.ndarray, answer: np.ndarray, seed: int) -> float:
    unvisited = set(range(1, len(matrix)))
    for node in answer.ravel().tolist():
        if node not in unvisited:
            raise ValueError(f"{node:g} is not an unvisited node")
        unvisited.remove(node)
    tour = [0, *shaped(answer, len(matrix) - 1).astype(int).tolist(), 0]
    return matrix[tour[:-1], tour[1:]].sum()
