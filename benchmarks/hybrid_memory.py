"""python -m benchmarks.hybrid_memory: the measured memory of Sudoku turns on a tiny model with recurrent layers.

The engine runs once with its defaults, and once filling a large cache. Each has a fresh process. The engine trades
time for absolute bytes, so that price is scaled to this model's states, with which it chooses rows as for Qwen3.5-4B.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import psutil
import torch
import transformers

import esopt
from esopt.engines.transformers import limits
from esopt.engines.transformers.sizes import H100, Sizes
from esopt.rollout.meter import Meter
from experiments.command import ROOT
from experiments.efficiency import models
from experiments.efficiency.scripts import ScriptedTask, sudoku
from experiments.results import provenance

MEMBERS, PROBLEMS = 8, 32


def measure(cache_gb: float | None) -> dict[str, Any]:
    torch.manual_seed(0)
    config, (_, tokenizer) = models.shape("tiny"), models.load("tiny", "cpu", fixed_lengths=True)
    config.update({"linear_key_head_dim": 320, "linear_value_head_dim": 320, "head_dim": 32})
    config.update({"linear_num_key_heads": 1, "linear_num_value_heads": 1})
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    large = Sizes.of(models.load("4B", "meta", fixed_lengths=True)[0])
    limits.PRICE_OF_TIME *= Sizes.of(model).state_bytes / large.state_bytes
    engine = esopt.TransformersEngine(model, esopt.Chat(tokenizer), esopt.BatchConfig(cache_gb=cache_gb))
    engine._limits.step_tokens = large.step_seconds(H100) / large.token_seconds(H100)
    task, before = ScriptedTask([partial(sudoku, turns=1)], PROBLEMS), psutil.Process().memory_info().rss
    members = esopt.ES(esopt.ESConfig(population=MEMBERS, sigma=0.01), engine.parameter_count).ask()
    with task.environments() as environments, Meter(engine) as meter:
        rollout = esopt.Rollout(engine, task, environments, esopt.SamplingConfig(temperature=0))
        played = rollout.play(members, task.training_problems(0, 0, PROBLEMS), 0)
    replies = esopt.digest([episode.turns[0].tokens for row in played for episode in row])
    added = meter.peaks["peak_memory_bytes"] - before
    return {"cache_gb": cache_gb, "added_bytes": added, "replies": replies}


if __name__ == "__main__":
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = [row | provenance("cpu") for row in pool.map(measure, (None, 8))]
    esopt.write_rows(ROOT / "results/efficiency/hybrid_memory.csv", rows)
    print(*rows, sep="\n")
