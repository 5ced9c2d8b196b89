"""Sample and EoH (Liu et al. 2024), with and without ES. `Search.batch` is the algorithm.

Sample is EoH's operator i1 alone. With ES, each candidate of a perturbed batch is written by a member of its own.
"""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

import esopt
from experiments.heuristics.journal import Candidate, Journal, Offspring
from experiments.heuristics.prompts import OPERATORS, parse, prompt
from experiments.heuristics.scoring import Scorer
from experiments.heuristics.settings import METHODS, Settings, Step

if TYPE_CHECKING:
    from esopt import Engine


def rewards(gains: Sequence[float | None]) -> list[float] | None:
    """An invalid program, None, gets one deviation less than the worst valid one. With no valid one, no rewards."""
    if not (valid := [gain for gain in gains if gain is not None]):
        return None
    margin = deviation if (deviation := pstdev(valid)) > 1e-8 else max(0.01 * abs(fmean(valid)), 1)
    return [min(valid) - margin if gain is None else gain for gain in gains]


def gain(child: Candidate, parents: Sequence[Candidate]) -> float | None:
    """What a mutation takes off its parent's cost. With no parent, minus the cost."""
    return (parents[0].cost if parents else 0) - child.cost if child.valid else None


def survivors(candidates: Iterable[Candidate], size: int) -> list[Candidate]:
    """The best valid ones, best first. Of those with one cost, the earliest."""
    by_cost = {c.cost: c for c in reversed(list(candidates)) if c.valid}
    return [by_cost[cost] for cost in sorted(by_cost)[:size]]


def draw_parents(population: Sequence[Candidate], count: int, generator: random.Random) -> list[Candidate]:
    weights = [1 / (rank + 1 + len(population)) for rank in range(len(population))]
    return generator.choices(population, weights, k=count) if count else []


class Search:
    """`engine` must hold the base weights. Every random choice is named by the seed and the step, so none is stored."""

    def __init__(self, settings: Settings, engine: "Engine", scorer: Scorer) -> None:
        self.settings, self.engine, self.scorer = settings, engine, scorer
        self.method, self.steps = METHODS[settings.method], settings.steps()
        self.sampling = replace(settings.sampling, temperature=self.method.temperature or settings.sampling.temperature)
        self.population: list[Candidate] = []
        self.count = 0

    def run(self, folder: Path) -> Iterator[list[Offspring]]:
        """Replay what the folder holds, and do the rest. Yields all batches after each new one, and at the end."""
        journal = Journal(folder)
        origin = {"weights": self.engine.fingerprint(), "problem_fingerprint": self.scorer.problem.fingerprint()}
        origin |= {f"the model's {part}": found for part, found in self.engine.base.get("files", {}).items()}
        origin |= {"the scoring code": esopt.code_fingerprint(Scorer, parse)}
        with journal.opened(asdict(self.settings) | origin):
            batches = journal.batches()
            for index, step in enumerate(self.steps):
                if index == len(batches):
                    batches.append(self.batch(step))
                    journal.record(index, batches[index])
                    yield batches
                self.learn(step, batches[index])
            yield batches

    def batch(self, step: Step) -> Offspring:
        """Draw parents, let the model write a child for each draw, and score the children."""
        settings, problem, start = self.settings, self.scorer.problem, time.perf_counter()
        seed = esopt.derive_seed(settings.seed, step.generation, step.operator)
        operator = step.operator if self.population else "i1"  # until a program is valid there are no parents
        generator = random.Random(seed)
        families = [draw_parents(self.population, OPERATORS[operator][0], generator) for _ in range(step.size)]
        prefix = settings.prefix.format(problem.SIGNATURE)
        prompts = [prompt(problem, operator, parents, prefix) for parents in families]

        members = self._optimizer(step).ask() if operator in self.method.perturbs else []
        sigma = members[0].sigma if members else 0.0
        replies = esopt.complete(self.engine, members if sigma else [None] * step.size, prompts, self.sampling, seed)
        written = time.perf_counter()

        texts = [prefix + reply.text for reply in replies]
        ideas, codes = zip(*(parse(text, problem.function) for text in texts), strict=True)
        children = [
            Candidate(self.count + i + 1, [p.number for p in families[i]], texts[i], ideas[i], codes[i], *score, tokens)
            for i, score in enumerate(self.scorer.score_all(codes))
            for tokens in [len(replies[i].tokens)]
        ]
        told = rewards(list(map(gain, children, families))) if sigma and self.method.updates else None
        return Offspring(
            step.generation, operator, sigma, told, children, written - start, time.perf_counter() - written
        )

    def learn(self, step: Step, batch: Offspring) -> None:
        """All that a batch changes, whether it is new or replayed."""
        self.count += len(batch.candidates)
        self.population = survivors([*self.population, *batch.candidates], self.settings.population)
        if batch.rewards:
            scores = esopt.z_scores(batch.rewards, 1e-8)  # with the paper's epsilon, on which stored searches replay
            self.engine.apply(esopt.Update.mean(self._optimizer(step).ask(), scores, self.settings.alpha))

    def _optimizer(self, step: Step) -> esopt.ES:
        """One for each operator, so that m1 and m2 share a generation's sigma but not its noise."""
        settings = self.settings
        config = esopt.ESConfig(
            population=step.size,
            generations=self.steps[-1].generation,
            sigma=settings.sigma,
            sigma_end=0 if self.method.decays else settings.sigma,
            alpha=settings.alpha,
            noise=settings.noise,
        )
        seed = esopt.derive_seed(settings.seed, step.operator)
        return esopt.ES(config, self.engine.parameter_count, seed, completed=step.generation - 1)
