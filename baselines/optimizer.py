"""AdamW on float32 master weights. At a learning rate of 1e-6, most steps would round to nothing in bfloat16."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from esopt import EsoptError, load_tensors, save_tensors

from .distributed.team import Team
from .settings import RLConfig


class MasterAdamW:
    """The model keeps its dtype, and holds the masters rounded. Gradients accumulate in float32.

    Each tensor's gradient, master and moments live in one process only (ZeRO stage 2). The weights stay whole in every
    process, because each plays episodes with them.
    """

    def __init__(self, name: str, model: nn.Module, learning_rate: float, config: RLConfig, team: Team) -> None:
        self.name, self.model, self.max_norm, self.team = name, model, config.max_grad_norm, team
        wanted = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
        self.weights = wanted or dict(model.named_parameters())  # a model that is set up for inference trains whole
        self._were_marked = bool(wanted)
        self.owners, loads = {}, [0] * team.size
        for key, weight in sorted(self.weights.items(), key=lambda item: -item[1].numel()):
            weight.grad_dtype = torch.float32
            self.owners[key] = loads.index(min(loads))
            loads[self.owners[key]] += weight.numel()
        self._unsent: list[str] = []  # the tensors whose gradients are still here. A backward pass ends on the first.
        # The master of a float32 tensor is that tensor's own memory.
        self.masters = {key: w.detach().float() for key, w in self.weights.items() if self.owners[key] == team.rank}
        self.adam = torch.optim.AdamW(
            self.masters.values(), learning_rate, weight_decay=config.weight_decay, fused=True
        )
        for master in self.masters.values():  # now and not in the first step, so that the engine sees what is left
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            self.adam.state[master] = moments | {"step": master.new_zeros(())}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Only the layers that checkpoint enter training mode. Their parts stay out of it, so dropout stays off."""
        self._set_training(True)
        try:
            yield
        finally:
            self._set_training(False)

    def backward(self, loss: torch.Tensor | None) -> None:
        """Add to the gradient. All processes call this equally often, with None if they have no rows left."""
        if self.team.size == 1:
            torch.autograd.backward([] if loss is None else loss)
            return
        self._unsent = list(self.weights)
        with ExitStack() as hooks:
            for weight in self.weights.values():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda _: self._send(only_ready=True)))
            torch.autograd.backward([] if loss is None else loss)
        self._send(only_ready=False)

    def step(self) -> float:
        """Apply the sum of all processes' gradients, and return its norm before clipping."""
        self._unsent = list(self.weights)
        self._send(only_ready=False)
        own_norm = torch.nn.utils.get_total_norm([m.grad for m in self.masters.values() if m.grad is not None])
        norm = math.hypot(*self.team.gather(own_norm.item()))
        if not math.isfinite(norm):
            raise EsoptError(
                f"Stopping: the {self.name}'s gradient is {norm}. The run keeps its last generation. "
                "Start a new one with a lower learning rate, or smaller rewards."
            )
        if self.max_norm:
            torch.nn.utils.clip_grads_with_norm_(self.masters.values(), self.max_norm, torch.tensor(norm))
        self.adam.step()
        self.adam.zero_grad()
        self._publish()
        return norm

    def save(self, folder: Path) -> None:
        save_tensors(self._state(), folder / f"{self.name}-{self.team.rank}.safetensors")

    def load(self, folder: Path) -> None:
        """Sets the model's weights too. Any number of processes may have saved."""
        load_tensors(self._state(), folder.glob(f"{self.name}-*.safetensors"), f"the {self.name}'s state in {folder}")
        self._publish()

    def _send(self, only_ready: bool) -> None:
        """Hand gradients to their owners as soon as they are complete, in the same order in all processes."""
        while self._unsent and not (only_ready and self.weights[self._unsent[-1]].grad is None):
            weight = self.weights[key := self._unsent.pop()]
            gradient = torch.zeros_like(weight, dtype=torch.float32) if weight.grad is None else weight.grad
            weight.grad = None
            self.team.add_up(gradient, self.owners[key])
            if (master := self.masters.get(key)) is not None:
                master.grad = gradient if master.grad is None else master.grad.add_(gradient)

    def _state(self) -> dict[str, torch.Tensor]:
        return {
            f"{key}/{part}": tensor
            for key, master in self.masters.items()
            for part, tensor in (self.adam.state[master] | {"master": master}).items()
        }

    def _publish(self) -> None:
        for key, weight in self.weights.items():
            if key in self.masters:
                weight.detach().copy_(self.masters[key])
            self.team.copy_from(weight.detach(), self.owners[key])

    def _set_training(self, on: bool) -> None:
        self.model.eval()
        for weight in self.weights.values():
            weight.requires_grad_(on or self._were_marked)
        for module in self.model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.training = on
