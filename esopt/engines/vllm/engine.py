"""Generates with vLLM: low-rank members together as adapters, and others one at a time in the weights."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from esopt.config import Config, SamplingConfig
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.drafts import Finisher, end_tokens
from esopt.engines.protocol import Decoder, LocalEngine
from esopt.engines.vllm.start import start_vllm
from esopt.errors import EsoptError
from esopt.es.memory import Address
from esopt.es.selection import describe, in_any_layer, select
from esopt.es.update import Member, Parameters, Update

TRIAL_TOKENS = range(40, 104)


class VllmEngine(LocalEngine):
    def __init__(self, checkpoint: Checkpoint, config: Config, spill_dir: Path) -> None:
        self.chat, self.base = checkpoint.chat, checkpoint.description
        self.llm = start_vllm(checkpoint, config)
        settings = self.llm.vllm_config
        self.context: int = settings.model_config.max_model_len
        self.rows: int = settings.scheduler_config.max_num_seqs
        self._ranks_are_elsewhere = checkpoint.device.type == "cuda" and settings.parallel_config.world_size > 1
        self._served: Member | None = None
        self._served_is_current = False
        self._salts = map(str, count())
        name = str(checkpoint.adapter or checkpoint.folder)
        model = replace(config.model, name=name, dtype=checkpoint.dtype_name, device="cpu")
        opened = self._call("open", model, spill_dir, config.batch.kernels)
        if obstacle := next((obstacle for *_, obstacle in opened if obstacle), None):
            self.close()
            raise EsoptError(f"engine=vllm cannot change the weights of {checkpoint.name}: {obstacle}.")
        self.parameter_count, self._end_tokens = opened[0][0], end_tokens(opened[0][1], self.chat)
        self._shapes, self._adapter_settings = self._call("shapes")[0], settings.lora_config

    def capacity(self, member: Member | None) -> int:
        if member is None:
            return sys.maxsize
        return 1 if self.obstacle_to_batching(member) else self._adapter_settings.max_loras

    def batchable(self) -> Parameters:
        return describe(self._reachable, self._shapes)

    def obstacle_to_batching(self, member: Member) -> str | None:
        if not member.rank:
            return "vLLM batches members only with es.noise=low_rank"
        if not self._adapter_settings or member.rank > self._adapter_settings.max_lora_rank:
            return "vLLM has no LoRA adapters for this model, dtype and rank"
        if others := [name for name in self._covered(member) if name not in self._reachable]:
            return f"no LoRA adapter reaches {others[0]}. A new run with es.parameters=auto leaves out such tensors"
        return None

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        from esopt.engines.vllm.adapters import adapters_of
        from esopt.engines.vllm.decoder import VllmDecoder

        first = members[0]
        if len(members) > self.capacity(first) or len({member and member.kind for member in members}) > 1:
            raise ValueError(f"A decoder holds at most {self.capacity(first)} of these members, of one generation.")
        with ExitStack() as stack:
            adapters = []
            if first and not self.obstacle_to_batching(first):
                adapters = stack.enter_context(adapters_of(self.llm, list(filter(None, members)), self._covered(first)))
            self._serve(None if adapters else first)
            # The salt is part of every cached block's key, so no decoder can be served what another computed.
            finisher = Finisher(sampling, self.chat, self._end_tokens)
            decoder = VllmDecoder(self.llm, finisher, next(self._salts), adapters)
            stack.callback(decoder.abandon)
            yield decoder

    def trainable(self, parameters: Parameters) -> Parameters:
        select(parameters, self._shapes)
        return parameters

    def predict(self, tokens: Sequence[int]) -> Any:
        from esopt.engines.vllm.decoder import predictions

        self._serve(None)
        return predictions(self.llm, tokens, next(self._salts))

    def apply(self, update: Update) -> None:
        address = self.publish()  # so that every rank reads the master that rank 0 is about to write
        self.follow(address)
        self._call("apply", update)

    def fingerprint(self) -> str:
        return self._call("fingerprint")[0]

    def checksum(self) -> str:
        self._serve(None)
        return "".join(self._call("checksum"))

    def publish(self) -> Address:
        return self._call("publish")[0]

    def follow(self, address: Address) -> None:
        self._served_is_current = False
        self._call("follow", address)

    def peaks(self) -> dict[str, int]:
        return {"peak_memory_bytes": max(self._call("peak"))} if self._ranks_are_elsewhere else {}

    def close(self) -> None:
        self.llm.engine_core.shutdown()

    def _covered(self, member: Member) -> dict[str, Any]:
        names = select(member.parameters, self._shapes)
        return {name: self._shapes[name] for name in names if not member.focus or name in member.focus.bases}

    @cached_property
    def _reachable(self) -> set[str]:
        """The matrices on which an adapter acts as its noise would in the weights.

        vLLM passes over parts of an adapter without a word, so each kind of matrix is tried both ways.
        """
        from esopt.engines.vllm.adapters import adapters_of
        from esopt.engines.vllm.decoder import log_likelihoods

        def read(member: Member | None, adapter: Any = None) -> np.ndarray:
            self._serve(member)
            return log_likelihoods(self.llm, TRIAL_TOKENS[: self.context - 1], next(self._salts), adapter)

        if not self._adapter_settings:
            return set()
        matrices = [name for name in select("matrices", self._shapes) if len(self._shapes[name]) == 2]
        base, reached = read(None), set[str]()
        for pattern, example in {in_any_layer(name): name for name in matrices}.items():
            member = Member(0, self._call("spread", example)[0] / 4, parameters=(pattern,), rank=1)
            with adapters_of(self.llm, [member], self._covered(member)) as [adapter]:
                if not all(self._call("accepts", adapter)):
                    continue
                adapted, held = read(None, adapter), read(member)
            if np.linalg.norm(adapted - held) < np.linalg.norm(base - held) / 2:
                reached.update(self._covered(member))
        return reached

    def _serve(self, member: Member | None) -> None:
        """A member stays until the next is asked for. Each is made from the master, so nothing is ever undone."""
        if not (self._served_is_current and member == self._served):
            self._served_is_current = False
            self._call("serve", member)
            self._served, self._served_is_current = member, True

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self.llm.collective_rpc(f"esopt_{method}", args=arguments)
