"""Turn-level PPO (after Turn-PPO, arXiv 2512.17008): GRPO's clipped update, with advantages from a separate critic."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from esopt import Episode, z_scores

from .advantages import EPSILON, gae, turn_rewards
from .batches import MicroBatch, Minibatch
from .branching import following
from .critic import Critic
from .distributed.team import Team
from .grpo import GRPO, descend
from .optimizer import MasterAdamW
from .settings import PPOSettings


class PPO(GRPO):
    def __init__(self, model: Any, tokenizer: Any, config: PPOSettings, team: Team) -> None:
        super().__init__(model, tokenizer, config, team)
        self.ppo, self.critic = config.ppo, Critic(model)
        self.critic_optimizer = MasterAdamW("critic", self.critic, config.ppo.critic_learning_rate, config.rl, team)
        self.optimizers.append(self.critic_optimizer)

    def assess(self, table: list[list[Episode]], minibatches: list[Minibatch]) -> tuple[list[float], dict[str, Any]]:
        """Advantages come from the critic as it was before this generation, and are standardised over all turns."""
        if not minibatches:
            return [], {"value_loss": None}
        values = self._values(minibatches)
        advantages, unread = [], iter(values)
        for episode in (episode for row in table for episode in row):
            own_values = list(islice(unread, len(episode.turns)))
            advantages += gae(turn_rewards(episode), own_values, self.ppo.gamma, self.ppo.gae_lambda)
        self._fit(minibatches, [value + advantage for value, advantage in zip(values, advantages, strict=True)])
        return z_scores(advantages, EPSILON), {"value_loss": fmean(advantage**2 / 2 for advantage in advantages)}

    @torch.no_grad()
    def _values(self, minibatches: list[Minibatch]) -> list[float]:
        own: dict[int, float] = {}
        for batch in (batch for minibatch in minibatches for batch in minibatch.parts):
            with following(batch.tree, self.critic.backbone):
                turns, values = self.critic(batch)
            own.update(zip(turns.tolist(), values.tolist(), strict=True))
        return [value for _, value in sorted(item for part in self.team.gather(own) for item in part.items())]

    def _fit(self, minibatches: list[Minibatch], returns: Sequence[float]) -> None:
        """loss = mean over turns of (V - return)^2 / 2"""
        targets = torch.tensor(returns, device=self.model.device)

        def loss_of(batch: MicroBatch, count: float) -> torch.Tensor:
            turns, values = self.critic(batch)
            return (values - targets[turns]).square().sum() / (2 * count)

        with self.critic_optimizer.training():
            for minibatch in minibatches * self.config.epochs:
                descend(self.critic_optimizer, self.critic.backbone, minibatch, partial(loss_of, count=minibatch.turns))
