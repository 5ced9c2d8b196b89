"""python -m benchmarks.tool_agent [key=value ...]: SmolLM2 learns to look up a count with a tool, and to report it.

Each seed is one run of `task=tools`. With any keys of `esopt train`, such as eval.split=validation, there is one run,
and its scores are only printed.
"""

import json
import random
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import esopt

SEEDS = (1, 2, 3)
# The steps were tried with seed 0, on validation problems. A call and its answer take at most 34 tokens.
SETTINGS = (
    "task.tools=benchmarks.tool_agent:stock task.reward=benchmarks.tool_agent:REWARDS task.reward_weights=[1,0.5] "
    "task.horizon=2 task.processes=1 sampling.max_episode_tokens=34 sampling.temperature=0 eval.every=0 "
    "es.population=12 es.batch=3 es.generations=6 es.parameters=matrices es.sigma=5e-3 es.sigma_end=5e-3 es.alpha=8e-3"
)
COLOURS = "red blue green black white yellow pink brown grey purple orange golden"
THINGS = "hats cups pens socks lamps bags chairs plates boxes shirts ropes coats bowls kites rugs vases"
QUESTIONS = ("How many {} are in stock?", "Do we have enough {}? Give the count.", "Check our supply of {}.")


def stock(item: str) -> int:
    """Count an item in the warehouse.

    Args:
        item: The item's name.
    """
    return 100 + esopt.derive_seed(item) % 900


def correct(completions: list[Any], answer: list[int], **kwargs: Any) -> list[bool]:
    """The last reply gives the count, which only the tool can tell, and no other number."""
    return [re.findall(r"\d+", c[-1]["content"]) == [str(count)] for c, count in zip(completions, answer, strict=True)]


def looked_up(completions: list[Any], answer: list[int], **kwargs: Any) -> list[float]:
    results = [
        [message["content"] for message in completion if message["role"] == "tool"] for completion in completions
    ]
    return [float(str(count) in found) for found, count in zip(results, answer, strict=True)]


REWARDS = [correct, looked_up]


def write_data(folder: Path) -> list[str]:
    """No item is in two splits. One worked example comes before each question."""
    items = [f"{colour} {thing}" for colour in COLOURS.split() for thing in THINGS.split()]
    generator = random.Random(0)
    generator.shuffle(items)
    example = [
        {"role": "user", "content": QUESTIONS[0].format("nails")},
        {"role": "assistant", "tool_calls": [{"name": "stock", "arguments": {"item": "nails"}}]},
        {"role": "tool", "content": "52"},
        {"role": "assistant", "content": "52"},
    ]
    splits = {"eval": items[:64], "validation": items[64:96], "train": items[96:]}
    for split, own in splits.items():
        asked = [{"role": "user", "content": generator.choice(QUESTIONS).format(item)} for item in own]
        rows = [{"prompt": [*example, last], "answer": stock(item)} for last, item in zip(asked, own, strict=True)]
        (folder / f"{split}.json").write_text(json.dumps(rows))
    return [f"task.{split}={folder / split}.json" for split in splits]


def train(*arguments: str) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        given = ["task=tools", *write_data(Path(scratch)), f"run_dir={scratch}/run", *SETTINGS.split()]
        config, started = esopt.configure(*given, *arguments), time.process_time()
        summary = esopt.train(config)
    row = {"model": config.model.name, "seed": config.seed, "generations": config.es.generations}
    row |= {"split": config.eval.split, "episodes": summary.after.episodes}
    row |= {"success_before": summary.before.success, "success_after": summary.after.success}
    row |= {"reward_before": summary.before.reward, "reward_after": summary.after.reward}
    print(row := row | {"cpu_seconds": round(time.process_time() - started)}, flush=True)
    return row


if __name__ == "__main__":
    import torch

    from experiments.command import ROOT
    from experiments.results import provenance

    if sys.argv[1:]:
        train(*sys.argv[1:])
    else:
        origin = provenance("cuda" if torch.cuda.is_available() else "cpu")
        rows = []
        for seed in SEEDS:
            rows.append(train(f"seed={seed}") | origin)
            esopt.write_rows(ROOT / "results/tools/learning.csv", rows)
