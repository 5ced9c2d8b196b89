"""What the test with skills needs of a task."""

from abc import abstractmethod
from typing import Any

import esopt


class SkillTask(esopt.Task):
    """Its splits include `library`: the problems from which a test may draw skills. No test problem is among them."""

    problems: dict[str, list[Any]]  # by split

    @abstractmethod
    def describe(self, problem: esopt.Problem) -> str:
        """The text by which problems are retrieved."""

    @abstractmethod
    def kind(self, problem: esopt.Problem) -> str:
        """The column of the table in which a test problem counts."""

    def item(self, problem: esopt.Problem) -> Any:
        return self.problems[problem.split][problem.seed]

    def seeds(self, split: str) -> range:
        return range(len(self.problems[split]))

    def data(self, split: str) -> Any:
        return self.problems[split]
