"""Chooses how members run: together in one batch, or one at a time in the weights themselves."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from esopt.chat import Chat
from esopt.config import BatchConfig, SamplingConfig
from esopt.engines import Decoder
from esopt.engines.transformers.cache import Cache
from esopt.engines.transformers.network import Network, obstacle_to_batching
from esopt.engines.transformers.plain import PlainDecoder
from esopt.engines.transformers.sampler import Sampler
from esopt.engines.transformers.scheduler import Limits, Scheduler
from esopt.memory import cache_budget, reuse_freed_memory
from esopt.optimizer import Member, Update
from esopt.weights import Weights

log = logging.getLogger(__name__)

MEMBERS_PER_BATCH = 64  # larger populations go in groups, so that device memory does not grow with them


class TransformersEngine:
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
        self.weights = Weights({stored_name(name): tensor for name, tensor in model.named_parameters()}, spill_dir)
        self.parameter_count = sum(tensor.numel() for tensor in self.weights.tensors.values())
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", 2**20)
        ends = model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), chat.tokenizer.eos_token_id} - {None}
        self._limits = Limits(
            rows=batch.rows,
            prefill_tokens=8192 if model.device.type == "cuda" else 1024,
            cache_bytes=int(batch.cache_gb * 1e9) if batch.cache_gb else cache_budget(model.device),
        )
        self.network: Network | None = None
        if obstacle := obstacle_to_batching(model.config):
            log.warning(f"Members cannot share a batch on {obstacle}. They run one by one, with the same noise.")
        else:
            self.network = Network(model, self.weights, stored_name)
            self._cache = Cache(model)

    def capacity(self, member: Member | None) -> int:
        return MEMBERS_PER_BATCH if self.network and (member is None or member.table) else 1

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        first = members[0]
        kinds = {member and (member.table, member.sigma) for member in members}
        if len(members) > self.capacity(first) or len(kinds) > 1:
            raise ValueError(f"A decoder holds at most {self.capacity(first)} of these members, of one generation.")
        sampler = Sampler(sampling, self.chat, self._end_tokens)
        with ExitStack() as stack:
            if self.network is None:
                if first:
                    stack.enter_context(self.weights.perturbed(first, list(self.weights.tensors)))
                yield PlainDecoder(self.model, sampler, self._limits, self.context)
                return
            if first and first.table is None:  # independent matrices have no factors to apply row by row
                matrices = [name for name, tensor in self.weights.tensors.items() if tensor.ndim == 2]
                stack.enter_context(self.weights.perturbed(first, matrices))
            self.network.population.load(members)
            self._cache.clear()  # what it holds was computed under other weights
            yield Scheduler(self.network, self._cache, sampler, self._limits)

    def apply(self, update: Update) -> None:
        self.weights.apply(update)

    def fingerprint(self) -> str:
        return self.weights.fingerprint()
