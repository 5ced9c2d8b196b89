"""What a generation costs. A method's settings name a function like `evolution_costs`."""

import math
from dataclasses import dataclass, replace
from importlib import import_module

from esopt.config import Config
from esopt.engines.transformers.engine import MEMBERS_PER_BATCH
from esopt.engines.transformers.sizes import Sizes
from esopt.es.strategy import TABLE_FRACTION
from esopt.planning.engine import playing_costs
from esopt.planning.machine import Machine
from esopt.planning.work import Work

# From results/efficiency, for a GPU and a CPU. The times of inference are multiplied by the first two.
PREFILL_FACTOR = {"low_rank": (1.04, 1.05), "shared": (1.07, 1.3), "independent": (1.0, 1.0)}
DECODE_FACTOR = {"low_rank": (1.15, 1.05), "shared": (1.6, 2.0), "independent": (1.0, 1.0)}
UPDATE_SECONDS, PERTURBING_SECONDS = (0.23e-9, 3e-9), (0.1e-9, 7e-9)  # for each parameter, and for each member's


@dataclass(frozen=True)
class Costs:
    """In bytes, but for the seconds. The first four are on one device."""

    weights: float
    optimizer: float  # its state, and whatever else training keeps for each parameter
    rest: float  # cache and activations
    least_rest: float  # with the smallest batches
    host: float  # beside the libraries
    disk: float  # that the finished run takes
    seconds: float
    passing_disk: float = 0  # more, while it trains
    advice: tuple[dict[str, object], ...] = ()  # changes to the settings that would save memory, in order of preference

    @property
    def least_bytes(self) -> float:
        return self.weights + self.optimizer + self.least_rest


def costs_of(config: Config, sizes: Sizes, work: Work, machine: Machine) -> Costs:
    """On a CPU, the host's memory is the device's."""
    module, _, name = config.costs.rpartition(":")
    costs = getattr(import_module(module), name)(config, sizes, work, machine)
    if machine.device == "cuda":
        return replace(costs, host=costs.host + machine.runtime)
    # What would be on the host goes to disk if need be, so it cannot keep a run from fitting.
    rests = {"rest": costs.rest + machine.runtime, "least_rest": costs.least_rest + machine.runtime - costs.host}
    return replace(costs, optimizer=costs.optimizer + costs.host, host=0, **rests)


def evolution_costs(config: Config, sizes: Sizes, work: Work, machine: Machine) -> Costs:
    es, on_cpu, shards = config.es, machine.device == "cpu", config.vllm.get("tensor_parallel_size", 1)
    on_vllm, weights = config.engine == "vllm", sizes.weight_bytes / shards
    batched = es.noise == "low_rank" or (es.noise == "shared" and sizes.is_packed and not on_vllm)
    members = math.ceil(es.population / config.workers)
    together = min(members, MEMBERS_PER_BATCH) if batched else 1
    noise = together * es.rank * sizes.factor_bytes * batched + weights / TABLE_FRACTION * (es.noise == "shared")
    playing = playing_costs(sizes, work, machine, config.batch, together, es.batch, weights + noise)
    kind = es.noise if batched else "independent"
    seconds = (
        playing.prefill_seconds * PREFILL_FACTOR[kind][on_cpu] + playing.decode_seconds * DECODE_FACTOR[kind][on_cpu]
    )
    seconds = seconds * members / together / shards
    seconds += sizes.parameters * (UPDATE_SECONDS[on_cpu] + members * PERTURBING_SECONDS[on_cpu] * (not batched))
    rest = noise + playing.bytes
    if on_vllm and not on_cpu and not config.batch.cache_gb:  # it takes its share of the card at the start
        rest = max(
            config.vllm.get("gpu_memory_utilization", 0.85) * machine.memory - weights, noise + playing.least_bytes
        )
    copies = (not batched or on_vllm or config.workers > 1) + bool(es.anchor) + (sizes.itemsize == 2)
    return Costs(
        weights,
        optimizer=0,
        rest=rest,
        least_rest=noise + playing.least_bytes,
        host=copies * sizes.weight_bytes,
        disk=es.generations * (2000 + 100 * es.population + 5 * work.distinct * abs(config.log.episodes)),
        seconds=seconds,
        advice=tuple({"engine": "vllm", "vllm.tensor_parallel_size": count} for count in (2, 4, 8) if not on_cpu),
    )
