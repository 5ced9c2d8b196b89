"""The symmetric admissible set. An instance is (w, the candidate vectors, the same as indices into TRIPLES)."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from experiments.heuristics.problem import finite, shaped

SIGNATURE = "priority(el, n, w)"
DESCRIPTION = (
    "An admissible set holds vectors of n entries from 0, 1 and 2, of which w are not zero. No two are non-zero in "
    "the same places, and any three have a place with entries 012, 001 or 002 in some order. It is built greedily by "
    "priority, and should be large. `n` and `w` are integers, and `el` is a tuple of n integers. Return one float: "
    "the priority of `el`."
)
SETS = {"train": (15, 10), "N=15": (15, 10), "N=21": (21, 15)}
TESTS = ("N=15", "N=21")

TRIPLES = np.array([(0, 0, 0), (0, 0, 1), (0, 0, 2), (0, 1, 2), (0, 2, 1), (1, 1, 1), (2, 2, 2)], np.int8)
WEIGHTS = np.count_nonzero(TRIPLES, axis=1).astype(np.int8)


def _bad_triples() -> np.ndarray:
    """[7, 7, 7]: whether three triples can be rotated so that no place holds {0,1,2}, {0,0,1} or {0,0,2}."""
    good = np.zeros((3, 3, 3), bool)
    for entries in product(range(3), repeat=3):
        good[entries] = sorted(entries) in ([0, 1, 2], [0, 0, 1], [0, 0, 2])
    turned = np.concatenate([np.roll(TRIPLES, shift, axis=1) for shift in range(3)])  # [rotation x triple, place]
    separated = good[turned[:, None, None], turned[:, None], turned].any(axis=-1)
    return ~separated.reshape(3, 7, 3, 7, 3, 7).all(axis=(0, 2, 4))


BAD = _bad_triples()

Instance = tuple[int, np.ndarray, np.ndarray]


def instance(n: int, w: int) -> Instance:
    strings = np.indices([len(TRIPLES)] * (n // 3), np.int8).reshape(n // 3, -1).T  # in lexicographic order
    strings = strings[WEIGHTS[strings].sum(axis=1) == w]
    return w, TRIPLES[strings].reshape(-1, n), strings


def instances(name: str) -> list[Instance]:
    return [instance(*SETS[name])]


def play(function: Callable[..., Any], instance: Instance) -> list[Any]:
    w, vectors, _ = instance
    return [function(tuple(vector), len(vector), w) for vector in vectors.tolist()]


def cost(instance: Instance, answer: np.ndarray, seed: int) -> float:
    strings = instance[2]
    left = strings[np.argsort(-finite(shaped(answer, len(strings))), kind="stable")].T  # [position, candidate]
    picks = left[:, :0]
    while left.size:
        pick = left[:, :1]
        bad = np.ones((left.shape[1], picks.shape[1]), bool)  # [candidate, earlier pick]
        for candidates, new, earlier in zip(left, pick[:, 0], picks, strict=True):
            bad &= BAD[new][:, earlier].take(candidates, axis=0)
        left = left[:, (WEIGHTS[left] != WEIGHTS[pick]).any(axis=0) & ~bad.any(axis=1)]
        picks = np.hstack([picks, pick])
    rotations = np.where(WEIGHTS % 3, 3, 1)  # a constant triple is its own rotation
    return -rotations[picks].prod(axis=0).sum()
