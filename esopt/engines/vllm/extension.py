"""Runs inside each of vLLM's workers, and puts a member's weights into its model.

The master is in host memory, with the checkpoint's names and shapes. Tensors go from there to the device, gain
their noise, and enter the model through its own `load_weights`, which knows how vLLM fuses, pads and shards them.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from esopt.config import ModelConfig
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.transformers.engine import runs_kernels
from esopt.es.memory import Address
from esopt.es.update import Member, Update
from esopt.es.weights import Weights, checksum


class HostWeights(Weights):
    """The tensors are in host memory, so once they are shared they are their own backup."""

    def publish(self) -> Address:
        address = super().publish()
        self.tensors = self._given = self._backup
        return address

    def _restore(self, names: object) -> None:
        self.tensors = self._given = self._backup

    def of(self, member: Member | None, name: str) -> Tensor:
        if member is None:
            return self.tensors[name]
        tensor = self.tensors[name].to(self.noise.device, copy=True)
        self._add_noise(tensor, member, name)
        return tensor


class Extension:
    """vLLM makes this a base class of its worker. Under tensor parallelism, rank 0 writes the master."""

    rank: int
    device: torch.device
    get_model: Any
    add_lora: Any

    def esopt_open(self, model: ModelConfig, spill_dir: Path, kernels: bool) -> tuple[int, Any, str | None]:
        """Returns the parameter count, the generation config, and why the weights cannot be changed, if so."""
        checkpoint = Checkpoint(model)
        loaded = checkpoint.load_base()  # by transformers, so that names, ties and dtypes are the other engine's
        obstacle = obstacle_to_training(self.get_model(), checkpoint.tensors_of(loaded))
        tensors = checkpoint.tensors_of(checkpoint.with_adapter(loaded))
        self.esopt_stale = set(tensors) if checkpoint.adapter else set()  # those that differ from the master's
        self.esopt_weights = HostWeights(tensors, spill_dir, kernels and runs_kernels(self.device), self.device)
        count = sum(tensor.numel() for tensor in tensors.values())
        return count, loaded.generation_config, obstacle

    def esopt_shapes(self) -> dict[str, torch.Size]:
        return self.esopt_weights.shapes

    def esopt_spread(self, name: str) -> float:
        return self.esopt_weights.tensors[name].float().std().item()

    def esopt_accepts(self, adapter: Any) -> bool:
        try:
            self.add_lora(adapter)
        except (RuntimeError, ValueError):
            return False
        return True

    def esopt_serve(self, member: Member | None) -> None:
        weights = self.esopt_weights
        covered = set(weights.covered(member.parameters, member.focus)) if member else set()
        self.esopt_stale |= covered
        if names := [name for name in weights.tensors if name in self.esopt_stale]:
            self.get_model().load_weights((n, weights.of(member if n in covered else None, n)) for n in names)
        self.esopt_stale = covered

    def esopt_apply(self, update: Update) -> None:
        if self.rank == 0:
            self.esopt_weights.apply(update)

    def esopt_publish(self) -> Address | None:
        return self.esopt_weights.publish() if self.rank == 0 else None

    def esopt_follow(self, address: Address) -> None:
        self.esopt_weights.follow(address)
        self.esopt_stale = set(self.esopt_weights.tensors)

    def esopt_fingerprint(self) -> str | None:
        return self.esopt_weights.fingerprint() if self.rank == 0 else None

    def esopt_checksum(self) -> str:
        return checksum(self.get_model().parameters())

    def esopt_peak(self) -> int:
        """Of device memory, since this was last asked."""
        peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak


def obstacle_to_training(model: Any, tensors: dict[str, Tensor]) -> str | None:
    """What would keep a change to the checkpoint's tensors from reaching vLLM's arithmetic."""
    from vllm.model_executor.layers.attention import Attention

    for name, parameter in model.named_parameters():
        if not parameter.numel():
            return f"this build of vLLM prepacks {name} and drops the tensor, as its stock CPU builds do"
    for module in model.modules():
        hook = getattr(type(module), "process_weights_after_loading", None)
        if hook not in (None, Attention.process_weights_after_loading):  # which only sets up scales for the cache
            return f"vLLM's {type(module).__name__} computes with copies that it derives from them"
    # vLLM has read some tensors, such as Qwen3.5's decay rates, in float32, where the master holds them rounded.
    dtype = next(iter(tensors.values())).dtype
    before = checksum(parameter.to(dtype) for parameter in model.parameters())
    for name, tensor in tensors.items():
        try:
            if model.load_weights([(name, tensor)]) == set():
                return f"vLLM has no place for {name}"
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            return f"vLLM cannot load {name} again ({error!r:.200})"
    after = checksum(parameter.to(dtype) for parameter in model.parameters())
    return None if after == before else "vLLM repacks them after loading"
