"""Multi-turn GRPO: one generation's update, from its episodes. Every process runs it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from esopt import Episode

from .advantages import group_advantages
from .batches import MicroBatch, Minibatch, TokenRow, rows_of, share_out, shuffled_minibatches
from .branching import can_branch, following
from .distributed.team import Team
from .loss import ClippedLoss
from .optimizer import MasterAdamW
from .settings import GradientSettings


class GRPO:
    def __init__(self, model: Any, tokenizer: Any, config: GradientSettings, team: Team) -> None:
        """`model` holds the base weights, and is trained in place."""
        self.model, self.config, self.team = model, config.rl, team
        self.branching = can_branch(model)
        self.loss = ClippedLoss(model, tokenizer, config.rl, team)
        if config.rl.gradient_checkpointing and model.supports_gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # 5.23 on
            enable({"use_reentrant": False})
        self.optimizer = MasterAdamW("policy", model, config.rl.learning_rate, config.rl, team)
        self.optimizers = [self.optimizer]

    def update(self, played: list[Any], seed: int) -> dict[str, Any]:
        """Learn from what was played, as `rows` and `assess` read it, and return columns for train.csv."""
        config, team = self.config, self.team
        rows = self.rows(played)
        minibatches = [
            share_out(chosen, config.micro_batch_tokens, team.rank, team.size, self.model.device, self.branching)
            for chosen in shuffled_minibatches(rows, config.minibatch, seed)
        ]
        advantages, columns = self.assess(played, minibatches)
        norms = self._improve(minibatches, torch.tensor(advantages, device=self.model.device))
        return {
            "trained_tokens": sum(len(row.tokens) for row in rows),
            "optimizer_steps": len(norms),
            "gradient_norm": fmean(norms) if norms else None,
            **self.loss.take_metrics(),
            **columns,
        }

    def rows(self, table: list[Any]) -> list[TokenRow]:
        """Of episodes by [sample][problem]."""
        return rows_of([episode for row in table for episode in row], self.branching)

    def assess(self, table: list[list[Episode]], minibatches: list[Minibatch]) -> tuple[list[float], dict[str, Any]]:
        """Each turn's advantage, and any columns on how they came about."""
        return group_advantages(table), {}

    def _improve(self, minibatches: list[Minibatch], advantages: torch.Tensor) -> list[float]:
        # Old and new log-probabilities come from the same tensors, so the first ratio is 1 to the bit. Rows that are
        # only seen before the first step need no pass of their own for it.
        later = minibatches[self.config.epochs == 1 :]
        old = {batch: self.loss.log_probabilities(self.model, batch) for step in later for batch in step.parts}
        norms = []
        with self.optimizer.training():
            for minibatch in minibatches * self.config.epochs:
                loss_of = partial(self.loss.share, advantages=advantages, old=old, turns=minibatch.turns)
                norms.append(descend(self.optimizer, self.model.base_model, minibatch, loss_of))
        return norms

    def save(self, folder: Path) -> None:
        for optimizer in self.optimizers:
            optimizer.save(folder)

    def load(self, folder: Path) -> None:
        for optimizer in self.optimizers:
            optimizer.load(folder)


def descend(
    optimizer: MasterAdamW, backbone: Any, minibatch: Minibatch, loss_of: Callable[[MicroBatch], torch.Tensor]
) -> float:
    """One step on the sum of the parts' losses. Returns the gradient's norm."""
    for batch in minibatch.parts:
        with following(batch.tree, backbone):
            optimizer.backward(loss_of(batch))
    for _ in range(minibatch.passes - len(minibatch.parts)):
        optimizer.backward(None)
    return optimizer.step()
