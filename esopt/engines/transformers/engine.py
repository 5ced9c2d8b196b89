"""Chooses how members run: in a packed batch, in a padded one, or one at a time in the weights themselves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from esopt.config import BatchConfig, SamplingConfig
from esopt.engines.chat import Chat
from esopt.engines.drafts import end_tokens
from esopt.engines.protocol import Decoder, LocalEngine
from esopt.engines.transformers.architectures import architecture_of
from esopt.engines.transformers.general import GeneralNetwork
from esopt.engines.transformers.limits import Limits
from esopt.engines.transformers.network import PackedNetwork
from esopt.engines.transformers.padded import PaddedDecoder
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.scheduler import Scheduler
from esopt.engines.transformers.sizes import Sizes
from esopt.errors import EsoptError
from esopt.es.memory import Address, reuse_freed_memory
from esopt.es.selection import describe, is_stack
from esopt.es.update import Member, Parameters, Update
from esopt.es.weights import Weights, checksum

MEMBERS_PER_BATCH = 64  # larger populations go in groups, so that device memory does not grow with them


def runs_kernels(device: torch.device) -> bool:
    """They are written for NVIDIA's Ampere and later. Triton comes with torch, except on Windows."""
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None


class TransformersEngine(LocalEngine):
    """Trains `model` in place. `stored_name` gives the checkpoint's name for each of its parameters."""

    def __init__(
        self,
        model: Any,
        chat: Chat,
        batch: BatchConfig | None = None,
        stored_name: Callable[[str], str] = str,
        spill_dir: Path = Path(),
    ) -> None:
        batch = batch or BatchConfig()
        if model.device.type == "cpu":
            reuse_freed_memory()
        self.model = model
        self.chat = chat
        self.rows = batch.rows
        self._stored_name = stored_name
        tensors = {stored_name(name): tensor for name, tensor in model.named_parameters()}
        self.weights = Weights(tensors, spill_dir, batch.kernels and runs_kernels(model.device))
        self.parameter_count = sum(tensor.numel() for tensor in self.weights.tensors.values())
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", 2**20)
        self._end_tokens = end_tokens(model.generation_config, chat)
        self._sizes = Sizes.of(model)
        self._limits = Limits.on(model.device, self._sizes, batch)
        names = {id(tensor): name for name, tensor in tensors.items()}
        self.network: PackedNetwork | GeneralNetwork
        if architecture := architecture_of(model.config):
            self.network = PackedNetwork(model, architecture, self.weights, names)
        else:
            self.network = GeneralNetwork(model, self.weights, names)

    def capacity(self, member: Member | None) -> int:
        return 1 if member and self.obstacle_to_batching(member) else MEMBERS_PER_BATCH

    def batchable(self) -> Parameters:
        return describe(self.network.reachable, self.weights.shapes)

    def obstacle_to_batching(self, member: Member) -> str | None:
        covered, shapes = self.weights.covered(member.parameters, member.focus), self.weights.shapes
        is_packed = isinstance(self.network, PackedNetwork)
        if member.noise == "independent":
            return "independent noise has no factors to apply row by row"
        if member.noise == "shared" and (not is_packed or any(is_stack(shapes[name]) for name in covered)):
            return "this architecture shares a batch only with es.noise=low_rank"
        if not is_packed and (others := [name for name in covered if name not in self.network.reachable]):
            return f"the model does not use {others[0]} as a linear layer, an embedding or a norm would"
        return None

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        first, network = members[0], self.network
        kinds = {member and member.kind for member in members}
        if len(members) > self.capacity(first) or len(kinds) > 1:
            raise ValueError(f"A decoder holds at most {self.capacity(first)} of these members, of one generation.")
        sampler = Sampler(sampling, self.chat, self._end_tokens)
        in_place = self.capacity(first) == 1
        if isinstance(network, PackedNetwork):
            with self.weights.perturbed(first, matrices_only=True) if first and in_place else nullcontext():
                network.load(members, in_place)
                yield Scheduler(network, sampler, self._limits)
            return
        padded = partial(PaddedDecoder, self.model, sampler, self._limits, self._sizes, self.context, network.may_pad)
        if first and not in_place:
            network.population.load(members)
            yield padded(partial(network.serving, names=set(self.weights.covered(first.parameters, first.focus))))
        else:
            with self.weights.perturbed(first) if first else nullcontext():
                yield padded()

    def trainable(self, parameters: Parameters) -> Parameters:
        if not (names := self.weights.covered(parameters)):
            raise EsoptError("Nothing is left to train: all of es.parameters has requires_grad=False.")
        return describe(names, self.weights.shapes) if self.weights.frozen() else parameters

    def stored_name(self, name: str) -> str:
        return self._stored_name(name)

    @torch.no_grad()
    def predict(self, tokens: Sequence[int]) -> np.ndarray:
        logits = self.model(torch.tensor([tokens], device=self.model.device), use_cache=False).logits[0]
        return logits.float().log_softmax(-1).cpu().numpy()

    def apply(self, update: Update) -> None:
        self.weights.apply(update)

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def checksum(self) -> str:
        return checksum(self.weights.tensors.values())

    def publish(self) -> Address:
        return self.weights.publish()

    def follow(self, address: Address) -> None:
        self.weights.follow(address)
