"""A curriculum that spends episodes on problems that tell members apart."""

from collections.abc import Mapping
from functools import partial
from statistics import pstdev
from typing import Any

import esopt

TELLING = 0.2  # the spread of the members' rewards from which a problem is played once more


class TellingClues(esopt.Task):
    """The quickstart's task. The fresh problem on which members differed most returns in the next generation."""

    again: int | None = None

    def factory(self, problem: esopt.Problem) -> Any:
        return partial(esopt.CluesEnv, 3, esopt.CLUE_PLACES[problem.split].split())

    def training_problems(self, seed: int, completed: int, count: int) -> list[esopt.Problem]:
        fresh = super().training_problems(seed, completed, count)
        self.played = [esopt.Problem("train", self.again), *fresh[1:]] if self.again else fresh
        return self.played

    def review(self, episodes: list[list[esopt.Episode]]) -> dict[str, Any]:
        spreads = {
            problem.seed: pstdev(episode.reward for episode in column)
            for problem, column in zip(self.played, zip(*episodes, strict=True), strict=True)
            if problem.seed != self.again
        }
        seed = max(spreads, key=spreads.__getitem__, default=None)
        return {"telling_problem": seed if seed and spreads[seed] >= TELLING else None}

    def recall(self, row: Mapping[str, Any]) -> None:
        self.again = row.get("telling_problem")
