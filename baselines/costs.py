"""What a generation of a gradient method costs, for `esopt plan`. It imports no TRL."""

import math

from esopt import Costs, Machine, Sizes, Work, playing_costs

from .branching import LONGEST_ON_DEVICE
from .settings import GradientSettings

LIBRARY_BYTES = 150_000_000  # TRL and what it imports
SAVED_BYTES = 12  # of a parameter in the optimiser's saved state: its master and two moments
# A layer keeps this many times its forward pass's peak for the backward pass, and needs more while that runs.
KEPT_BY_A_LAYER, BACKWARD_OF_A_LAYER = 1.9, 6
BACKWARD_IN_STRETCHES = 3  # likewise for a long row, of which only attention takes all tokens at once
RETOKENISED = 0.1  # the share of sampled replies whose text tokenises otherwise, so that a new row begins
EFFICIENCY = {"cuda": 0.3, "cpu": 0.75}  # of transformers' layers, beside the engine's prefill


def training_bytes(config: GradientSettings, itemsize: int, processes: int) -> float:
    """For each parameter, in one process's memory and beside the model."""
    copies = bool(config.rl.kl) + config.networks - 1
    optimizer = 8 if itemsize == 4 else 12  # two moments, and a master unless the weights are float32
    gradient = 4  # of one network at a time
    return copies * itemsize + (gradient + config.networks * optimizer) / processes


def forward_passes(config: GradientSettings) -> int:
    """The paper's count: one for the base model, and three to train a network."""
    return bool(config.rl.kl) + 3 * config.networks * config.rl.epochs


def gradient_costs(config: GradientSettings, sizes: Sizes, work: Work, machine: Machine) -> Costs:
    rl, on_cpu = config.rl, machine.device == "cpu"
    state = sizes.parameters * training_bytes(config, sizes.itemsize, machine.processes)
    episodes = math.ceil(config.episodes_a_problem * rl.batch / machine.processes)
    playing = playing_costs(sizes, work, machine, config.batch, 1, episodes, sizes.weight_bytes + state)

    trained = work.distinct + RETOKENISED * (work.turns * work.context - work.distinct)  # tokens of an episode
    tokens = episodes * trained
    in_a_step = min(tokens, rl.minibatch * trained / work.turns / machine.processes)
    # Checkpointing saves little on a CPU, where the heap keeps what it frees.
    layers = sizes.layers * KEPT_BY_A_LAYER * (0.75 if rl.gradient_checkpointing else 1)
    if rl.gradient_checkpointing and not on_cpu:
        layers = BACKWARD_OF_A_LAYER + sizes.layers * sizes.hidden * sizes.itemsize / sizes.activation_bytes
    head_gradient = sizes.hidden * sizes.vocabulary * (sizes.itemsize + 4)
    backward = max(min(in_a_step, rl.micro_batch_tokens), work.longest) * layers * sizes.activation_bytes
    if work.longest > rl.micro_batch_tokens and sizes.is_packed and rl.gradient_checkpointing and not on_cpu:
        inputs = sizes.layers * sizes.hidden * sizes.itemsize * min(work.longest, LONGEST_ON_DEVICE)
        backward = (
            inputs + (work.longest * BACKWARD_IN_STRETCHES + rl.micro_batch_tokens * layers) * sizes.activation_bytes
        )
    backward += head_gradient + LIBRARY_BYTES * on_cpu

    later_steps = (
        rl.epochs > 1 or episodes * machine.processes * work.turns > rl.minibatch
    )  # they need the old policy's pass
    passes = forward_passes(config) + later_steps + config.networks - 1
    passes += config.networks * rl.epochs * rl.gradient_checkpointing
    training = tokens * passes * sizes.token_seconds(machine.rates(sizes.itemsize)) / EFFICIENCY[machine.device]

    evaluated = (rl.generations - 1) // config.eval.every if config.eval.every and rl.keep == "evaluated" else 0
    saved_state = sizes.parameters * SAVED_BYTES * config.networks
    disk = (1 + evaluated) * sizes.weight_bytes + saved_state * rl.keep_optimizer
    most_disk = evaluated * sizes.weight_bytes + 2 * (saved_state + sizes.weight_bytes)  # one is written, then one goes
    smaller: dict[str, object] = {"rl.gradient_checkpointing": True} if not rl.gradient_checkpointing else {}
    smaller |= {"rl.micro_batch_tokens": 1024} if rl.micro_batch_tokens > 1024 else {}
    counts = [{}, *({"gpus": count} for count in (2, 4, 8, 16, 32) if not on_cpu)]
    return Costs(
        sizes.weight_bytes,
        optimizer=state,
        rest=max(backward, playing.bytes),
        least_rest=max(backward, playing.least_bytes),
        host=0,
        disk=disk,
        passing_disk=most_disk - disk,
        seconds=playing.seconds + training,
        advice=tuple(changes | count for count in counts for changes in ({}, smaller, smaller | {"rl.kl": 0})),
    )
