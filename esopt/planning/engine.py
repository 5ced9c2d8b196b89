"""The memory and time of playing episodes, by the rules that the engine itself follows."""

import math
from typing import NamedTuple

from esopt.config import BatchConfig
from esopt.engines.transformers.limits import Limits, host_room
from esopt.engines.transformers.sizes import Sizes
from esopt.planning.machine import Machine
from esopt.planning.work import Work
from esopt.rollout.rollout import PATIENCE

WORKSPACE_BYTES = 200_000_000  # on a GPU: cuBLAS's, the graphs' and the sampler's


class Playing(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    bytes: float  # at the peak, beside the weights
    least_bytes: float  # with one episode at a time

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decode_seconds


def playing_costs(
    sizes: Sizes, work: Work, machine: Machine, batch: BatchConfig, members: int, problems: float, taken: float
) -> Playing:
    """Of `members` that share a batch, each on so many problems. `taken` is what else is on the device."""
    room = machine.usable - taken if machine.device == "cuda" else host_room(taken, batch)
    limits, episodes = Limits.within(room, sizes, batch, machine.device), members * problems
    shared = work.shared if sizes.is_packed else 0
    prefill = work.prefill + work.shared - shared
    keeps_state = work.kept > work.context / 8
    row_bytes = (work.context - shared) * sizes.token_bytes + (1 + keeps_state) * sizes.state_bytes
    growth = (prefill + work.reply) * sizes.token_bytes + (1 + keeps_state) * sizes.state_bytes
    rows = min(limits.useful_rows(prefill, work.reply, growth) if sizes.is_packed else limits.rows, episodes)
    rows = max(min(rows, limits.cache_bytes / row_bytes), 1)

    # While some episodes are with their environments, others start.
    resting = min(rows * 1.5 * PATIENCE / work.reply, min(episodes, 2 * batch.rows) - rows) * (work.turns > 1)
    resting_bytes = (row_bytes - sizes.state_bytes) * (keeps_state or not sizes.state_bytes)
    openings = min(members, (rows + resting) / problems + 1) * (
        shared * sizes.token_bytes + sizes.state_bytes * bool(shared)
    )
    late = (work.longest - work.context) * sizes.token_bytes * keeps_state  # contexts grow in step
    cache = min(
        rows * (row_bytes + late) + resting * (resting_bytes + late) + openings, max(limits.cache_bytes, row_bytes)
    )
    pass_tokens = min(rows * prefill, limits.prefill_tokens if sizes.is_packed else math.inf)
    workspace = WORKSPACE_BYTES * (machine.device == "cuda")
    least = work.longest * sizes.token_bytes + 3 * sizes.state_bytes + 256 * sizes.activation_bytes + workspace

    rates, turns = machine.rates(sizes.itemsize), episodes * work.turns
    decoded = turns * (work.reply - 1)
    steps = max(decoded / rows, work.slowest - work.turns, 1)
    passes = max(turns * prefill / limits.prefill_tokens, work.turns)
    return Playing(
        (turns * prefill + members * shared) * sizes.token_seconds(rates) + passes * sizes.layers * rates.layer_seconds,
        steps * sizes.step_seconds(rates, decoded / steps, work.context - work.reply / 2),
        max(cache + pass_tokens * sizes.activation_bytes + workspace, least),
        least,
    )
