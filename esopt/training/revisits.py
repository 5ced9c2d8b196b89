"""Spends episodes on problems that tell members apart. On the others nearly all succeed, or nearly all fail."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from esopt.tasks import Problem
from esopt.tasks.episode import Episode


class Revisits:
    """For one generation. All that it knows is in `rows`, the earlier rows of train.csv, so a run resumes exactly."""

    def __init__(self, share: float, rows: Sequence[Mapping[str, Any]]) -> None:
        self._share, self._rows = share, rows
        self._due = [int(seed) for seed in rows[-1]["revisit_next"].split()] if share and rows else []

    def among(self, fresh: list[Problem]) -> list[Problem]:
        return [Problem("train", seed) for seed in self._due] + fresh[len(self._due) :]

    def review(self, problems: list[Problem], table: list[list[Episode]]) -> dict[str, Any]:
        """Columns of train.csv. A fresh problem returns once, if its rewards spread more than is usual in this run."""
        if not self._share:
            return {}
        rewards: dict[Problem, list[float]] = {problem: [] for problem in problems[len(self._due) :]}
        for episode in (episode for row in table for episode in row if episode.problem in rewards):
            rewards[episode.problem].append(episode.reward)
        spreads = {problem.seed: pstdev(values) if values else 0.0 for problem, values in rewards.items()}
        spread = fmean(spreads.values() or [0.0])
        usual = fmean([*(row["problem_spread"] for row in self._rows), spread])
        telling = sorted((seed for seed in spreads if spreads[seed] > usual), key=spreads.__getitem__, reverse=True)
        chosen = telling[: math.floor(self._share * len(problems))]
        return {"problem_spread": spread, "revisit_next": " ".join(map(str, chosen))}
