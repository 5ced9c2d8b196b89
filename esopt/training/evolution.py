"""Evolution strategies in the training loop. The history alone holds what was learnt."""

from collections.abc import Sequence
from dataclasses import replace

from esopt.es.strategy import ES, Member
from esopt.runs.history import Record
from esopt.tasks import Problem
from esopt.tasks.episode import Episode
from esopt.training.trainer import Generation, Trainer


class EvolutionTrainer(Trainer):
    def __post_init__(self) -> None:
        super().__post_init__()
        schedule = replace(self.config.es, generations=self.origin.decay_generations)
        self.es = ES(schedule, self.engine.parameter_count, self.config.seed, completed=len(self.history))

    def ask(self) -> list[Member]:
        return self.es.ask()

    def play(self, members: Sequence[Member | None], problems: list[Problem], seed: int) -> list[list[Episode]]:
        return self.rollout.play(members, problems, seed, self.config.es.common_sampling)

    def tell(self, generation: Generation, skill: str | None) -> Record:
        update = self.es.tell(generation.rewards or [0.0] * len(generation.members))
        seeds, first = [member.seed for member in update.members], update.members[0]
        record = Record(generation.number, seeds, generation.rewards, first.sigma, update.alpha, first.table, skill)
        self.policy.apply(record)  # training and replay are one code path
        return record
