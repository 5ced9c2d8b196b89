"""Whether a run fits its device, and which settings would."""

import copy
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
import transformers

from esopt.config import Config
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.transformers.sizes import Sizes
from esopt.errors import EsoptError
from esopt.planning.costs import Costs, costs_of
from esopt.planning.machine import Machine
from esopt.planning.work import Work

GPUS = "gpus"  # in a piece of advice, the number of processes. It is no setting.


class Remedy(NamedTuple):
    changes: dict[str, Any]

    @property
    def gpus(self) -> int:
        return self.changes.get(GPUS, 1) * self.changes.get("vllm.tensor_parallel_size", 1)

    def __str__(self) -> str:
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in self.changes.items() if key != GPUS)
        return " ".join(filter(None, (settings, f"on {self.gpus} GPUs" * (self.gpus > 1))))


def sizes_of(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Sizes:
    """No weights are read."""
    if type(checkpoint.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise EsoptError(
            f"{checkpoint.name} is not a causal language model: its type is {checkpoint.config.model_type}."
        )
    with torch.device("meta"):
        config = copy.deepcopy(checkpoint.config)
        return Sizes.of(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or checkpoint.dtype))


def remedies(config: Config, checkpoint: Checkpoint, work: Work, machine: Machine) -> list[Remedy]:
    """For each number of GPUs, the first of the method's suggestions with which the run fits."""
    sizes = {"auto": sizes_of(checkpoint), "bfloat16": sizes_of(checkpoint, torch.bfloat16)}
    advice: list[dict[str, Any]] = [{}, *costs_of(config, sizes["auto"], work, machine).advice]
    advice += [{"model.dtype": "bfloat16"} | changes for changes in advice if checkpoint.dtype != torch.bfloat16]
    found: dict[int, Remedy] = {}
    for changes in advice:
        changed, processes = copy.deepcopy(config), changes.get(GPUS, machine.processes)
        for key in changes.keys() - {GPUS}:
            *sections, name = key.split(".")
            section = reduce(getattr, sections, changed)
            (section if isinstance(section, dict) else vars(section))[name] = changes[key]
        own_sizes = sizes["bfloat16" if "model.dtype" in changes else "auto"]
        if costs_of(changed, own_sizes, work, replace(machine, processes=processes)).least_bytes <= machine.usable:
            found.setdefault(Remedy(changes).gpus, Remedy(changes))
    return [found[gpus] for gpus in sorted(found)]


def why_too_large(costs: Costs, machine: Machine, found: list[Remedy]) -> str | None:
    if costs.least_bytes <= machine.usable:
        return None
    where = "GPU" if machine.device == "cuda" else "machine"
    advice = (
        f"It would fit with: {'; or '.join(map(str, found[:2]))}."
        if found
        else "It needs a smaller model, or more memory."
    )
    return (
        f"The run needs at least {costs.least_bytes / 1e9:.1f} GB, and the {where} has "
        f"{machine.usable / 1e9:.1f} GB for it. {advice}"
    )


def context_of_model(checkpoint: Checkpoint) -> int:
    return getattr(checkpoint.config.get_text_config(), "max_position_embeddings", 2**20)


def refusal(config: Config, checkpoint: Checkpoint) -> str | None:
    """Why the run cannot fit this machine, even if its episodes are as short as can be."""
    machine, work = Machine.of(checkpoint.device.type, config.batch.memory_gb), Work(1, 1, 1, 0, 0, 2, 2, 1, 2)
    costs = costs_of(config, sizes_of(checkpoint), work, machine)
    fits = costs.least_bytes <= machine.usable
    return None if fits else why_too_large(costs, machine, remedies(config, checkpoint, work, machine))
