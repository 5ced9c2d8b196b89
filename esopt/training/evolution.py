"""A strategy in the training loop. The history alone holds what was learnt."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from esopt.config import Config
from esopt.errors import EsoptError
from esopt.es.shaping import SHAPINGS
from esopt.es.strategy import ES, Strategy, cosine_alpha
from esopt.es.update import Member, Update
from esopt.runs.history import Record
from esopt.tasks import Problem
from esopt.tasks.episode import Episode
from esopt.training.hooks import Generation
from esopt.training.trainer import Trainer
from esopt.usercode.importing import load_named

log = logging.getLogger(__name__)


class EvolutionTrainer(Trainer):
    @classmethod
    def own_code(cls, config: Config) -> list[Any]:
        named = {"es.shaping": config.es.shaping, "es.strategy": config.es.strategy}
        return [load_named(name, key) for key, name in named.items() if name and name not in SHAPINGS]

    def __post_init__(self) -> None:
        super().__post_init__()
        es = self._es = replace(self.config.es, generations=self.origin.decay_generations)
        self._trainable = cache(lambda own: self.engine.trainable(es.tensors if own == "all" else own))
        self._trainable("all")  # a pattern that matches nothing is refused before any episode
        self._focus = self.history.focus
        if es.focus and not self._focus:
            from esopt.training.focusing import focus_for  # which imports torch

            self.rollout.skill = self.policy.skill
            self._focus = focus_for(self.config, self.policy, self.rollout, self._trainable("all"))
        if es.noise != "independent":
            [like, *_] = ES(es, self.engine.parameter_count).ask()
            if obstacle := self.engine.obstacle_to_batching(self._restricted(like)):
                log.warning(f"Members run one at a time, which is several times slower: {obstacle}.")
        kind = load_named(es.strategy, "es.strategy") if es.strategy else ES
        self.strategy: Strategy = kind(es, self.engine.parameter_count, self.config.seed)
        for record in self.history.records:
            assert isinstance(record, Record)
            if [member.seed for member in self.ask()] != record.seeds:
                raise EsoptError(
                    f"Cannot resume: given the same rewards, the strategy asks for different members in generation "
                    f"{record.generation}. It must draw all its randomness from its seed."
                )
            self.strategy.tell(record.rewards or [0.0] * len(record.seeds))

    @property
    def population(self) -> int:
        return self.config.es.population  # a strategy is asked only once a generation

    def ask(self) -> list[Member]:
        members = list(self.strategy.ask())
        if not (members and all(isinstance(member, Member) for member in members)):
            raise EsoptError(f"A strategy's ask() must return esopt.Member objects, not {members!r:.200}.")
        return list(map(self._restricted, members))

    def play(self, members: Sequence[Member | None], problems: list[Problem], seed: int) -> list[list[Episode]]:
        return self.rollout.play(members, problems, seed, self.config.es.common_sampling)

    def tell(self, generation: Generation, skill: str | None) -> Record:
        es, members = self.config.es, [member for member in generation.members if member]
        update = self.strategy.tell(list(generation.rewards or [0.0] * len(members)))
        if not isinstance(update, Update):
            raise EsoptError(f"A strategy's tell() must return an esopt.Update, not {update!r:.200}.")
        terms = [(self._restricted(member), coefficient) for member, coefficient in update.terms]
        update = Update(terms, update.step_size, (es.anchor or None) if update.anchor is None else update.anchor)
        seeds, sigma, table = [int(member.seed) for member in members], float(members[0].sigma), members[0].table
        alpha = cosine_alpha(self._es, generation.number - 1)
        record = Record(generation.number, seeds, generation.rewards, sigma, alpha, table, update, skill)
        self.policy.apply(record)  # training and replay are one code path
        return record

    def _restricted(self, member: Member) -> Member:
        """To what trains, so that a strategy need not know about `es.parameters`, frozen tensors or `es.focus`."""
        return replace(member, parameters=self._trainable(member.parameters), focus=self._focus)
