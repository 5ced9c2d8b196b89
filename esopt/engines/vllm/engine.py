"""Generates with vLLM, one member at a time."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from esopt.config import Config, SamplingConfig
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.drafts import Finisher, end_tokens
from esopt.engines.protocol import Decoder, LocalEngine
from esopt.errors import EsoptError
from esopt.es.memory import Address
from esopt.es.selection import select
from esopt.es.update import Member, Parameters, Update

ENVIRONMENT = {  # unless the user has set them
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine spans one machine, so nothing need listen beyond it
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # torch has looked for GPUs already, which a fork does not survive
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


class VllmEngine(LocalEngine):
    def __init__(self, checkpoint: Checkpoint, config: Config, spill_dir: Path) -> None:
        self.chat, self.base = checkpoint.chat, checkpoint.description
        self.llm = _start(checkpoint, config)
        settings = self.llm.vllm_config
        self.context: int = settings.model_config.max_model_len
        self.rows: int = settings.scheduler_config.max_num_seqs
        self._ranks_are_elsewhere = checkpoint.device.type == "cuda" and settings.parallel_config.world_size > 1
        self._served: Member | None = None
        self._served_is_current = True
        self._salts = count()
        model = replace(config.model, name=str(checkpoint.folder), dtype=checkpoint.dtype_name, device="cpu")
        opened = self._call("open", model, spill_dir, config.batch.kernels)
        if obstacle := next((obstacle for *_, obstacle in opened if obstacle), None):
            self.close()
            raise EsoptError(f"engine=vllm cannot change the weights of {checkpoint.name}: {obstacle}.")
        self.parameter_count, self._end_tokens = opened[0][0], end_tokens(opened[0][1], self.chat)

    def capacity(self, member: Member | None) -> int:
        return 1 if member else sys.maxsize

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        from esopt.engines.vllm.decoder import VllmDecoder

        if len(set(members)) > 1:
            raise ValueError("A decoder on vLLM holds one member.")
        self._serve(members[0])
        # The salt is part of every cached block's key, so no decoder can be served what another computed.
        decoder = VllmDecoder(self.llm, Finisher(sampling, self.chat, self._end_tokens), str(next(self._salts)))
        try:
            yield decoder
        finally:
            decoder.abandon()

    def trainable(self, parameters: Parameters) -> Parameters:
        select(parameters, self._call("shapes")[0])
        return parameters

    def predict(self, tokens: Sequence[int]) -> Any:
        from esopt.engines.vllm.decoder import predictions

        self._serve(None)
        return predictions(self.llm, tokens, str(next(self._salts)))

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

    def _serve(self, member: Member | None) -> None:
        """A member stays until the next is asked for. Each is made from the master, so nothing is ever undone."""
        if not (self._served_is_current and member == self._served):
            self._served_is_current = False
            self._call("serve", member)
            self._served, self._served_is_current = member, True

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self.llm.collective_rpc(f"esopt_{method}", args=arguments)


def _start(checkpoint: Checkpoint, config: Config) -> Any:
    if not find_spec("vllm"):
        raise EsoptError("engine=vllm needs vLLM. In the esopt checkout, run: pip install '.[vllm]'")
    os.environ.update(ENVIRONMENT | os.environ)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # steps then follow our calls, and not the clock
    from vllm import EngineArgs, LLMEngine
    from vllm.platforms import current_platform

    if current_platform.device_type != checkpoint.device.type:
        built_for = current_platform.device_type or "no device of this machine"
        raise EsoptError(f"The model is to run on the {checkpoint.device.type}, and this vLLM is for {built_for}.")
    usual = {
        "max_num_seqs": config.batch.rows,
        "max_model_len": config.sampling.max_context,
        "kv_cache_memory_bytes": config.batch.cache_gb and int(config.batch.cache_gb * 1e9),
        "gpu_memory_utilization": 0.85,  # leaves room for the noise table and one tensor on its way in
        "enable_prefix_caching": True,
        "language_model_only": True,
        "disable_log_stats": True,
        "max_logprobs": 1024,  # for `predict`
    }
    fixed = {
        "model": str(checkpoint.folder),
        "dtype": checkpoint.dtype_name,
        "worker_extension_cls": "esopt.engines.vllm.extension.Extension",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        # With any other value, some weights would be out of reach or in another form.
        "quantization": None,
        "load_format": "auto",
        "speculative_config": None,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
    }
    if taken := config.vllm.keys() & fixed.keys():
        raise EsoptError(f"vllm.{min(taken)} cannot be set: training needs every weight, as the checkpoint has it.")
    if unknown := config.vllm.keys() - {field.name for field in fields(EngineArgs)}:
        raise EsoptError(f"vllm.{min(unknown)} is not an argument of vLLM's engine.")
    arguments = {key: value for key, value in usual.items() if value is not None} | config.vllm | fixed
    try:
        return LLMEngine.from_engine_args(EngineArgs(**arguments))
    except (ValueError, RuntimeError) as error:
        raise EsoptError(f"vLLM did not start. Its arguments are set as vllm.NAME=value.\n{error}") from error
