"""Starts vLLM's engine with the arguments that training needs."""

import logging
import os
from dataclasses import fields
from importlib.util import find_spec
from typing import Any, get_args

from esopt.config import Config
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.transformers.engine import MEMBERS_PER_BATCH
from esopt.errors import EsoptError

log = logging.getLogger(__name__)

LEAST_VISIBLE_SIGMA = 2**-9  # half the gap below 1 in bfloat16
ENVIRONMENT = {  # unless the user has set them
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine spans one machine, so nothing need listen beyond it
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # torch has looked for GPUs already, which a fork does not survive
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


def start_vllm(checkpoint: Checkpoint, config: Config) -> Any:
    if not find_spec("vllm"):
        raise EsoptError("engine=vllm needs vLLM. In the esopt checkout, run: pip install '.[vllm]'")
    os.environ.update(ENVIRONMENT | os.environ)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # steps then follow our calls, and not the clock
    from vllm import EngineArgs, LLMEngine
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    if current_platform.device_type != checkpoint.device.type:
        built_for = current_platform.device_type or "no device of this machine"
        raise EsoptError(f"The model is to run on the {checkpoint.device.type}, and this vLLM is for {built_for}.")
    _warn_of_differences(checkpoint, config)
    usual = {
        "max_num_seqs": config.batch.rows,
        "max_model_len": config.sampling.max_context or -1,  # -1: the most that fits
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
        raise EsoptError(f"vllm.{min(taken)} cannot be set: training must be able to change every weight.")
    if unknown := config.vllm.keys() - {field.name for field in fields(EngineArgs)}:
        raise EsoptError(f"vllm.{min(unknown)} is not an argument of vLLM's engine.")
    arguments = {key: value for key, value in usual.items() if value is not None} | config.vllm | fixed
    try:
        arguments = _adapter_arguments(checkpoint, config, arguments) | arguments
        # vLLM's defaults for offline work take several times as many tokens in a step.
        return LLMEngine.from_engine_args(EngineArgs(**arguments), UsageContext.LLM_CLASS)
    except (ValueError, RuntimeError) as error:
        raise EsoptError(f"vLLM did not start. Its arguments are set as vllm.NAME=value.\n{error}") from error


def _warn_of_differences(checkpoint: Checkpoint, config: Config) -> None:
    """With these settings, which the paper's presets have, the run is another experiment than on transformers."""
    if config.sampling.presence_penalty:
        log.warning("On vLLM, sampling.presence_penalty covers only the reply. The paper's also covers the prompt.")
    es = config.es
    perturbs_norms = es.parameters == "all" or (es.parameters == "auto" and es.noise != "low_rank")
    if perturbs_norms and checkpoint.dtype_name == "bfloat16" and es.sigma < LEAST_VISIBLE_SIGMA:
        log.warning(f"With es.sigma={es.sigma:g} in bfloat16, most noise on vLLM's norm weights is lost to rounding.")


def _adapter_arguments(checkpoint: Checkpoint, config: Config, arguments: dict[str, Any]) -> dict[str, Any]:
    """None unless the members are adapters, and vLLM can give this model some."""
    from vllm import EngineArgs
    from vllm.config.lora import MaxLoRARanks
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.model_executor.models import supports_lora

    has_kernels = checkpoint.device.type == "cpu" or checkpoint.dtype_name == "bfloat16"
    if not (config.es.noise == "low_rank" and has_kernels):
        return {}
    if not supports_lora(get_model_cls(EngineArgs(**arguments).create_model_config())):
        return {}
    return {
        "enable_lora": True,
        "max_loras": min(config.es.population, MEMBERS_PER_BATCH, config.batch.rows),
        "max_lora_rank": min(rank for rank in get_args(MaxLoRARanks) if rank >= config.es.rank),
        "lora_split_k_reduction": "kernel",  # adds in a fixed order, so that a resumed run equals an unbroken one
    }
