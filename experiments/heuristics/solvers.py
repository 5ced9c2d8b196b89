"""The three stochastic solvers, compiled whole: a program only gives them a matrix, once for each instance.

They release the GIL, and numba keeps a random state for each thread, so candidates are scored side by side.
"""

import numpy as np
from numba import njit

ANTS, ITERATIONS, DECAY = 30, 100, 0.9
PACKINGS = 200

compiled = njit(cache=True, nogil=True)


@compiled
def _spin(cumulative: np.ndarray, count: int) -> int:
    """An index below `count`, in proportion to the weights whose running sums are given."""
    target, index = np.random.random() * cumulative[count - 1], 0
    while index < count - 1 and cumulative[index] <= target:
        index += 1
    return index


@compiled
def _length(distances: np.ndarray, path: np.ndarray) -> float:
    total = 0.0
    for step in range(len(path) - 1):
        total += distances[path[step], path[step + 1]]
    return total


@compiled
def shortest_tour(distances: np.ndarray, appeal: np.ndarray, seed: int) -> float:
    """The least length that any ant walks. Its next node is drawn in proportion to pheromone x appeal."""
    np.random.seed(seed)
    n = len(distances)
    pheromone, cumulative, best = np.ones((n, n)), np.empty(n), np.inf
    for _ in range(ITERATIONS):
        weights = pheromone * appeal
        pheromone *= DECAY
        for _ in range(ANTS):
            tour = np.arange(n + 1)  # the visited nodes in order, then the unvisited ones
            start = np.random.randint(0, n)
            tour[0], tour[start], tour[n] = start, 0, start
            for step in range(1, n):
                row, total = weights[tour[step - 1]], 0.0
                for option in range(n - step):
                    total += row[tour[step + option]]
                    cumulative[option] = total
                chosen = step + _spin(cumulative, n - step)
                tour[step], tour[chosen] = tour[chosen], tour[step]
            length = _length(distances, tour)
            for step in range(n):
                pheromone[tour[step], tour[step + 1]] += 1 / length
                pheromone[tour[step + 1], tour[step]] += 1 / length
            best = min(best, length)
    return best


@compiled
def _walk_routes(weights: np.ndarray, demands: np.ndarray, capacity: int) -> np.ndarray:
    """One ant's path from the depot, node 0, through every customer and back."""
    n = len(demands)
    path, unvisited, cumulative = np.zeros(2 * n, np.int64), np.arange(n), np.empty(n)
    left, steps, room = n, 0, capacity  # unvisited[:left] holds the depot, then the customers that are left
    while left > 1:
        row = weights[path[steps]]
        total = cumulative[0] = row[0] if path[steps] else 0.0
        for option in range(1, left):
            node = unvisited[option]
            total += row[node] * (demands[node] <= room)
            cumulative[option] = total
        chosen = _spin(cumulative, left)
        steps += 1
        node = path[steps] = unvisited[chosen]
        if node:
            left, room = left - 1, room - demands[node]
            unvisited[chosen] = unvisited[left]
        else:
            room = capacity
    return path[: steps + 2]


@compiled
def shortest_routes(distances: np.ndarray, appeal: np.ndarray, demands: np.ndarray, capacity: int, seed: int) -> float:
    """As `shortest_tour`, for a vehicle that returns to the depot. Pheromone goes in the direction of travel only."""
    np.random.seed(seed)
    pheromone, best = np.ones(distances.shape), np.inf
    for _ in range(ITERATIONS):
        weights = np.maximum(pheromone, 1e-10) * appeal
        pheromone *= DECAY
        paths = [_walk_routes(weights, demands, capacity) for _ in range(ANTS)]
        longest = max([len(path) for path in paths])
        for path in paths:
            # An ant that is home early pays the depot's distance to itself, 1, for each step that it waits.
            # The reference's costs are matched only with this: see the README.
            length = _length(distances, path) + (longest - len(path)) * distances[0, 0]
            for step in range(len(path) - 1):
                pheromone[path[step], path[step + 1]] += 1 / length
            best = min(best, length)
    return best


@compiled
def fewest_bins(sizes: np.ndarray, appeal: np.ndarray, capacity: int, seed: int) -> int:
    """A bin opens with a random item, then takes the fitting one with the highest appeal to those in it."""
    np.random.seed(seed)
    n = best = len(sizes)
    # Largest first, so that the items that fit are a tail. Unsigned, which spares numba a test for negative indices.
    by_size, totals = np.argsort(-sizes, kind="mergesort").astype(np.uint32), np.empty(n)
    for _ in range(PACKINGS):
        unpacked, bins = by_size.copy(), 0
        while len(unpacked):
            bins, room, place, first = bins + 1, capacity, np.random.randint(0, len(unpacked)), 0
            while place >= 0:
                item, later, opens = unpacked[place], unpacked[place:], room == capacity
                for index in range(len(later) - 1):
                    later[index] = later[index + 1]
                unpacked, room = unpacked[:-1], room - sizes[item]
                while first < len(unpacked) and sizes[unpacked[first]] > room:
                    first += 1
                place, highest, chosen = -1, 0.0, item
                for index, other in enumerate(unpacked[first:]):
                    total = totals[other] = appeal[item, other] + (0.0 if opens else totals[other])
                    if total >= highest and (total > highest or other < chosen):
                        place, highest, chosen = first + index, total, other
        best = min(best, bins)
    return best
