"""TRL's GRPO trainer, on rows of our making. Only this file knows TRL.

    loss = mean over turns of the mean over the reply's tokens of
           -min(ratio * A, clip(ratio, 1 - c, 1 + c) * A) + kl * (exp(d) - d - 1),      d = log p_base - log p

The trainer's own loop is not used: it wants a fixed number of rows a generation and drops the remainder, and an agent's
turns vary in number.
"""

import copy
import tempfile
from statistics import fmean
from typing import Any

import torch
import trl
from datasets import Dataset
from huggingface_hub import constants
from torch import Tensor
from trl.trainer.utils import add_fused_lm_head

from esopt import EsoptError

from .batches import MicroBatch
from .branching import following
from .distributed.team import PATIENCE, Team
from .settings import RLConfig

# TRL reports every trainer that is built, through the hub's client. That has read its environment by now.
constants.HF_HUB_DISABLE_TELEMETRY = True

METRICS = {"kl": "kl", "entropy": "entropy", "clip_fraction": "clip_ratio/region_mean"}  # our names for TRL's


class _Arguments(trl.GRPOConfig):
    @property
    def place_model_on_device(self) -> bool:
        return False  # even a move from cpu to cpu:0 copies the tensors, and the engine would keep the old ones

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)  # several GPUs take a process each


class ClippedLoss(trl.GRPOTrainer):
    """Old, new and base log-probabilities are all of softmax(logits / temperature), by one function."""

    def __init__(self, model: Any, tokenizer: Any, config: RLConfig, team: Team) -> None:
        """`model` must still hold the base weights."""
        base = copy.deepcopy(model).eval().requires_grad_(False) if config.kl else None
        with tempfile.TemporaryDirectory() as unused:
            arguments = _Arguments(
                output_dir=unused,
                report_to="none",
                use_cpu=model.device.type == "cpu",
                ddp_timeout=int(PATIENCE.total_seconds()),
                bf16=False,
                temperature=config.temperature,
                epsilon=config.clip,
                loss_type="dapo",  # a weighted sum over tokens, divided by `num_items_in_batch`
                beta=0.0,  # otherwise TRL loads a base model of its own, by name
                use_bias_correction_kl=False,
                router_aux_loss_coef=0.0,
            )
            arguments.mixed_precision = "no"  # whatever the launcher says: the model computes as it does in play
            placeholder = Dataset.from_dict({"prompt": [""]})
            super().__init__(model, _no_reward, arguments, placeholder, processing_class=tokenizer)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise EsoptError(
                "The baselines shard gradients and optimiser themselves. Launch them without FSDP or DeepSpeed."
            )
        # TRL gathers its metrics in every pass, for which all processes would need equally many rows. They stay local.
        self.accelerator.gather = self.accelerator.reduce = lambda tensor, **_: tensor
        self._team, self._turns_by_pass = team, list[float]()
        self.beta, self.ref_model = config.kl, base
        if base is not None:
            add_fused_lm_head(base, temperature=config.temperature, outputs=("log_probs", "entropy"))

    @torch.no_grad()
    def log_probabilities(self, model: Any, batch: MicroBatch) -> Tensor:
        """[rows, tokens from the first reply on]"""
        scored = batch.tokens.shape[1] - batch.first_reply
        with following(batch.tree, model.base_model):
            return self._get_per_token_logps_and_entropies(model, batch.tokens, batch.mask, scored)[0]

    def share(self, batch: MicroBatch, advantages: Tensor, old: dict[MicroBatch, Tensor], turns: float) -> Tensor:
        """These rows' share of the loss of a minibatch of `turns` turns. Before the first step, `old` may lack them."""
        cut = batch.first_reply
        inputs = {
            "prompt_ids": batch.tokens[:, :cut],
            "prompt_mask": batch.mask[:, :cut],
            "completion_ids": batch.tokens[:, cut:],
            "completion_mask": batch.mask[:, cut:],
            "tool_mask": batch.weights[:, cut:],  # multiplies each token's loss, and does not affect attention
            "advantages": advantages[batch.turns[:, cut:]],
            "old_per_token_logps": old.get(batch),
            "ref_per_token_logps": self.log_probabilities(self.ref_model, batch) if self.beta else None,
            # TRL expects the processes' gradients to be averaged, and we add them.
            "num_items_in_batch": torch.tensor(float(turns * self._team.size)),
        }
        self._turns_by_pass.append(batch.weights.sum().item())
        loss, entropies = self.compute_loss(self.model, inputs), self._entropies.pop()
        if batch.entropy_penalties.any():  # TRL's own entropy term has one weight for all the rows of a pass
            loss = loss + (batch.entropy_penalties * batch.weights[:, cut:] * entropies).sum() / turns
        return loss

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        """Hands `share` the entropies that the loss computes."""
        scores = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self._entropies = [scores[1]]
        return scores

    def take_metrics(self) -> dict[str, float | None]:
        """Means over the turns of all processes, since the last call."""
        own = self._metrics["eval"] | {"turns": self._turns_by_pass}  # "eval" is the mode of the model as a whole
        parts = self._team.gather(own)
        logged = {name: [value for part in parts for value in part[name]] for name in (*METRICS.values(), "turns")}
        self._metrics["eval"].clear()
        self._turns_by_pass.clear()
        return {ours: fmean(logged[name], logged["turns"]) if logged[name] else None for ours, name in METRICS.items()}


def _no_reward(**_: Any) -> list[float | None]:
    raise RuntimeError("Rewards come from esopt's rollouts, not through TRL.")
