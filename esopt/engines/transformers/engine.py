"""Chooses how members run: together in one batch, or one at a time in the weights themselves."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from esopt.config import BatchConfig, SamplingConfig
from esopt.engines.chat import Chat
from esopt.engines.drafts import end_tokens
from esopt.engines.protocol import Decoder, LocalEngine
from esopt.engines.transformers.network import Network, obstacle_to_batching
from esopt.engines.transformers.plain import PlainDecoder
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.scheduler import Limits, Scheduler
from esopt.errors import EsoptError
from esopt.es.memory import Address, cache_budget, reuse_freed_memory
from esopt.es.update import Member, Parameters, Update
from esopt.es.weights import Weights, checksum

log = logging.getLogger(__name__)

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
        self._limits = Limits(
            rows=batch.rows,
            prefill_tokens=16384 if model.device.type == "cuda" else 1024,
            cache_bytes=int(batch.cache_gb * 1e9) if batch.cache_gb else cache_budget(model.device),
            run_ahead=model.device.type == "cuda",
        )
        self.network: Network | None = None
        if obstacle := obstacle_to_batching(model.config):
            log.warning(f"Members cannot share a batch on {obstacle}. They run one by one, with the same noise.")
        else:
            self.network = Network(model, self.weights, stored_name)

    def capacity(self, member: Member | None) -> int:
        return MEMBERS_PER_BATCH if self.network and (member is None or member.noise != "independent") else 1

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        first = members[0]
        kinds = {member and member.kind for member in members}
        if len(members) > self.capacity(first) or len(kinds) > 1:
            raise ValueError(f"A decoder holds at most {self.capacity(first)} of these members, of one generation.")
        sampler = Sampler(sampling, self.chat, self._end_tokens)
        with ExitStack() as stack:
            if self.network is None:
                if first:
                    stack.enter_context(self.weights.perturbed(first))
                yield PlainDecoder(self.model, sampler, self._limits, self.context)
                return
            if first and first.noise == "independent":  # independent matrices have no factors to apply row by row
                stack.enter_context(self.weights.perturbed(first, matrices_only=True))
            self.network.load(members)
            yield Scheduler(self.network, sampler, self._limits)

    def trainable(self, parameters: Parameters) -> Parameters:
        if not (names := self.weights.covered(parameters)):
            raise EsoptError("Nothing is left to train: all of es.parameters has requires_grad=False.")
        return tuple(map(glob.escape, names)) if self.weights.frozen() else parameters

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
