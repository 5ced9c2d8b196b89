"""Conciseness against drift: the reward of sampled replies, and their KL divergence from the base model."""

import copy
from pathlib import Path

import esopt
from experiments.divergence import measure
from experiments.grid import Row
from experiments.settings import UNFILTERED, as_arguments
from experiments.training import train


def train_and_measure(folder: Path, samples: int, *arguments: str) -> list[Row]:
    """A cell's work: a run's rows, with `measure` of each generation that was evaluated."""
    rows = train(folder, *arguments)
    # The estimate of KL is unbiased only for replies from the model's own distribution.
    config = esopt.configure(f"run_dir={folder}", "workers=1", *as_arguments(UNFILTERED))
    with esopt.playing(config, 0) as (rollout, policy):
        base = copy.deepcopy(policy.model)
        questions = rollout.task.held_out_problems(config.eval.split, None)
        for row in rows:
            if row["reward"] != "":
                policy.advance(row["generation"])
                [episodes] = rollout.play([None], questions * samples, esopt.derive_seed(config.seed, "divergence"))
                row |= measure(policy.model, base, episodes)
    return rows
