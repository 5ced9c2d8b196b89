"""One generation's update: GRPO's, over the samples of both roles.

loss = mean over samples of the mean over the sample's tokens of
       clipped(ratio, weight of its role * A) + kl * k3 + (entropy_penalty * entropy, for the extractor)
"""

from collections.abc import Iterator
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

from esopt import Episode, z_scores

from ..advantages import EPSILON, group_advantages
from ..batches import Minibatch, TokenRow, rows_of
from ..distributed.team import Team
from ..grpo import GRPO
from ..settings import EvolvingConfig, EvolvingRLSettings
from .extractor import Round


def skill_rewards(round: Round, config: EvolvingConfig) -> list[float]:
    """A skill's mean over its trials. One that fails parsing or the filter gets 0, or the lowest if that is less."""
    means = [fmean(episode.reward for episode in row) for row in round.trials]
    usable = [skill.parsed and (skill.clean or not config.filter) for skill in round.skills]
    return [mean if is_usable else min(0.0, *means) for mean, is_usable in zip(means, usable, strict=True)]


def step_advantages(episodes: list[Episode]) -> list[float]:
    """For each turn, the z-score of its reward among the turns with its index, on whichever problem.

    A turn that only one episode reached gets -1 if it earned nothing, and else what the turn before it got, or 1.
    """
    found: list[list[float]] = [[] for _ in episodes]
    for index in count():
        alive = [(e.turns[index].reward, own) for e, own in zip(episodes, found, strict=True) if index < len(e.turns)]
        if not alive:
            break
        for (reward, own), score in zip(alive, z_scores([reward for reward, _ in alive], 1e-8), strict=True):
            own.append(score if len(alive) > 1 else -1.0 if reward <= 0 else own[-1] if own else 1.0)
    return [advantage for own in found for advantage in own]


class _Group(NamedTuple):
    episodes: list[Episode]
    advantages: list[float]  # of each turn
    weight: float
    entropy_penalty: float


class EvolvingRL(GRPO):
    def __init__(self, model: Any, tokenizer: Any, config: EvolvingRLSettings, team: Team) -> None:
        super().__init__(model, tokenizer, config, team)
        self.evolving = config.evolving
        self.loss.epsilon_high = config.evolving.clip_high or config.rl.clip
        for group in self.optimizer.adam.param_groups:
            group["betas"] = (0.9, config.evolving.beta2)

    def rows(self, rounds: list[Round]) -> list[TokenRow]:
        trained = [(episode, group) for group in self._groups(rounds) for episode in group.episodes]
        rows = rows_of([episode for episode, _ in trained], self.branching)
        turns = [(turn, episode, group) for episode, group in trained for turn in episode.turns]
        for row in rows:
            for number in row.replies:
                turn, episode, group = turns[number]
                row.entropy_penalty = group.entropy_penalty
                if self.evolving.sample == "episode":
                    row.shares[number] = len(turn.tokens) / episode.generated_tokens
        return rows

    def assess(self, rounds: list[Any], minibatches: list[Minibatch]) -> tuple[list[float], dict[str, Any]]:
        return [group.weight * advantage for group in self._groups(rounds) for advantage in group.advantages], {}

    def _groups(self, rounds: list[Round]) -> Iterator[_Group]:
        """Source episodes are in none, and nor is a role whose weight is 0."""
        config, by_turn = self.evolving, self.evolving.sample == "turn"
        for round in rounds:
            if config.extractor_weight:
                scores = z_scores(skill_rewards(round, config), 1e-8 if by_turn else EPSILON)  # both are the paper's
                advantages = [z for z, written in zip(scores, round.extractions, strict=True) for _ in written.turns]
                yield _Group(round.extractions, advantages, config.extractor_weight, config.entropy_penalty)
            if config.solver_weight:
                episodes = list(round)
                advantages = step_advantages(episodes) if by_turn else group_advantages(round.trials)
                yield _Group(episodes, advantages, config.solver_weight, 0.0)
